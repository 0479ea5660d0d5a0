//! The file of `--save`. What could keep the state from it is found before the first step.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use samebits_core::{DType, Error, Result, ensure};
use samebits_engine::digest::Digest;
use samebits_engine::file::{self, FileKind};
use samebits_engine::train::SavedRun;

/// A locked file beside the state, which tells other runs that its name is taken.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Nothing, if another run has it.
    fn take(state: &Path) -> io::Result<Option<Self>> {
        // The state's own name may be as long as a name can be.
        let (name, mut digest) = (state.file_name().unwrap_or_default(), Digest::default());
        digest.add(DType::U8, &[name.len()], name.as_encoded_bytes());
        let path = state.with_file_name(format!(".samebits-{}.lock", &digest.hex()[..16]));
        let file = File::create(&path)?;
        // A file system without locks is no reason to refuse: each save looks at the state again.
        let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        Ok((!is_taken).then(|| Self { path, _file: file }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // One that stays is not locked, and hinders nobody.
        let _ = std::fs::remove_file(&self.path);
    }
}

pub(super) struct SaveFile<'a> {
    path: &'a Path,
    force: bool,
    /// The digest of the state that this run resumed, or saved last.
    own: Option<String>,
    /// A file without a name, which keeps room on the disk until the next save.
    room: Option<File>,
    _lock: Option<Lock>,
}

impl<'a> SaveFile<'a> {
    pub fn claim(path: &'a Path, resumed: Option<&SavedRun>, force: bool) -> Result<Self> {
        let claim = || {
            file::ensure_writable(path, FileKind::State)?;
            let lock = Lock::take(&file::link_target(path)?)?;
            ensure!(
                lock.is_some() || force,
                Io,
                "another run is saving here; give --save another name"
            );
            let this =
                Self { path, force, own: resumed.map(SavedRun::digest), room: None, _lock: lock };
            match this.step_of_another_run() {
                Some(step) => Err(Error::Io(format!(
                    "this holds a run at step {step}; --resume goes on from it, and --force replaces it"
                ))),
                None => Ok(this),
            }
        };
        claim().map_err(|error: Error| error.in_file(path))
    }

    /// If the file holds a state that is not to be replaced.
    fn step_of_another_run(&self) -> Option<String> {
        let [step, digest] = SavedRun::step_and_digest_in(self.path)?;
        (!self.force && self.own.as_ref() != Some(&digest)).then_some(step)
    }

    /// Takes so much of the disk, which logs and other programs then cannot fill.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        let fill = || {
            let mut room =
                tempfile::tempfile_in(file::link_target(self.path)?.with_file_name("."))?;
            // Setting its length would take no room, and a disk may leave zeros out.
            io::copy(&mut io::repeat(0xA5).take(bytes), &mut room)?;
            room.sync_all().map(|()| room)
        };
        let describe = |error: io::Error| {
            Error::Io(format!("{error}; the state needs up to {bytes} bytes")).in_file(self.path)
        };
        self.room = Some(fill().map_err(describe)?);
        Ok(())
    }

    /// If the file cannot be replaced, the state goes beside it or to the working folder, and that is an error.
    pub fn save(&mut self, state: &SavedRun) -> Result<()> {
        self.room = None;
        let digest = state.digest();
        let is_ours = FileKind::State.ensure_may_replace(self.path).is_ok()
            && self.step_of_another_run().is_none();
        let failure = match is_ours.then(|| state.save(self.path)) {
            Some(Ok(())) => {
                self.own = Some(digest);
                return Ok(());
            }
            Some(Err(error)) => error,
            None => Error::Io("something else has written this during the run".into())
                .in_file(self.path),
        };
        let name = format!("state-{}.safetensors", &digest[..16]);
        let places = [self.path.with_file_name(&name), name.into()];
        Err(match places.iter().find(|place| state.save(place).is_ok()) {
            Some(place) => {
                Error::Io(format!("{failure}, so the state is saved as {}", place.display()))
            }
            None => failure,
        })
    }
}
