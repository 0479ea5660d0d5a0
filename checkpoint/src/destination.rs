//! An output that appears whole or not at all. It is built in a hidden folder beside its place.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use samebits_core::{Error, Result, ensure};
use samebits_engine::file::{FileKind, TensorFile};

use super::Source;
use super::companions::{Companions, is_setting, walk};
use super::config::{self, Config};
use super::shards::{self, Shards};

/// What file managers leave in any folder that they show.
const LITTER: [&str; 2] = [".DS_Store", "Thumbs.db"];

/// A place that has been checked and claimed. Dropping it removes what is unfinished.
#[derive(Debug)]
pub struct Destination {
    /// As the user gave it.
    pub(super) shown: PathBuf,
    path: PathBuf,
    staging: PathBuf,
    may_replace: bool,
    /// The source's files that go there as they are.
    pub(super) companions: Companions,
    /// Every file that a folder will have. A lone file has none.
    written: BTreeSet<PathBuf>,
    _lock: File,
}

fn remove(path: &Path) -> io::Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Without links, although its end need not exist.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolved(parent)?.join(name)),
        _ => Err(error),
    })
}

/// The mode bits that `path` has, or all where there is no such file or no such bits.
fn mode_of(path: &Path) -> u32 {
    #[cfg(unix)]
    if let Ok(status) = path.metadata() {
        return std::os::unix::fs::MetadataExt::mode(&status) & 0o777;
    }
    let _ = path;
    0o777
}

/// Makes a folder's entries outlast a power cut. Windows and some file systems cannot, and need not.
fn flush_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// A folder may be replaced only if it holds a model and nothing else. Tells whether it holds anything.
fn ensure_only_a_model(path: &Path, written: &BTreeSet<PathBuf>) -> Result<bool> {
    let is_in_use = std::env::current_dir()
        .and_then(fs::canonicalize)
        .is_ok_and(|working| working.starts_with(path));
    ensure!(!is_in_use, Io, "this holds the working folder, so --force does not replace it");
    let config = Config::read(path).unwrap_or_default();
    let mut own: BTreeSet<_> = written.clone();
    let shards = shards::find(path, config.text(config::WEIGHTS)).ok();
    // A safetensors file may be anything, unless a model's config or index lists it.
    let is_listed =
        |shards: &&Shards| shards.index.is_some() || config.text(config::WEIGHTS).is_some();
    if let Some(shards) = shards.as_ref().filter(is_listed).filter(|_| config.is_a_models()) {
        own.extend(shards.names.iter().chain(&shards.index).map(PathBuf::from));
    }
    let folders: BTreeSet<_> = own.iter().flat_map(|file| file.ancestors().skip(1)).collect();
    let is_a_model =
        shards.is_some() && (config.is_a_models() || !path.join(config::FILE).exists());
    let is_own = |entry: &PathBuf| {
        let is_usual = is_setting(entry) || shards::is_usual_name(&entry.to_string_lossy());
        is_a_model
            && (own.contains(entry) || (is_usual && config.is_a_models()))
            && !path.join(entry).is_dir()
    };
    let mut entries = walk(path, |inner| folders.contains(inner))?;
    entries.retain(|entry| !LITTER.iter().any(|name| entry.ends_with(name)));
    let others: Vec<_> = (entries.iter())
        .filter(|entry| !is_own(entry))
        .map(|entry| entry.display().to_string())
        .collect();
    ensure!(
        others.is_empty(),
        Io,
        "this exists and is not one model alone, so even --force does not replace it: it holds {}{}; choose another folder",
        others[..others.len().min(4)].join(", "),
        if others.len() > 4 { format!(" and {} more", others.len() - 4) } else { String::new() }
    );
    // A training state may have a shard's name.
    let files = entries.iter().map(|entry| path.join(entry));
    files
        .filter(|file| TensorFile::open(file).is_ok())
        .try_for_each(|file| FileKind::Weights.ensure_may_replace(&file))?;
    Ok(!entries.is_empty())
}

fn ensure_replaceable(path: &Path, written: &BTreeSet<PathBuf>, force: bool) -> Result<()> {
    let Ok(status) = path.symlink_metadata() else { return Ok(()) };
    let is_folder = !written.is_empty();
    ensure!(
        if is_folder { status.is_dir() } else { status.is_file() },
        Io,
        "this is not a {0}, and a {0} is to be written",
        if is_folder { "folder" } else { "file" }
    );
    if !is_folder {
        FileKind::Weights.ensure_may_replace(path)?;
    } else if !ensure_only_a_model(path, written)? {
        return Ok(());
    }
    ensure!(force, Io, "this exists already; --force replaces it");
    Ok(())
}

impl Destination {
    /// With `force`, what is there is replaced once the output is whole.
    pub fn claim(path: &Path, source: &Source, force: bool) -> Result<Self> {
        Self::claim_unnamed(path, source, force).map_err(|error| error.in_file(path))
    }

    fn claim_unnamed(shown: &Path, source: &Source, may_replace: bool) -> Result<Self> {
        let (path, own) = (resolved(&std::path::absolute(shown)?)?, source.path.canonicalize()?);
        let mut shards =
            source.files.iter().filter_map(|(name, _)| own.join(name).canonicalize().ok());
        let overlaps = path.starts_with(&own)
            || own.starts_with(&path)
            || shards.any(|shard| shard.starts_with(&path));
        ensure!(
            !overlaps,
            Io,
            "this is the source, lies in it or holds it, and the source is never changed"
        );
        ensure!(
            source.is_folder || !shown.to_string_lossy().ends_with(std::path::is_separator),
            Io,
            "this names a folder, and a file is to be written"
        );
        let companions = source.companions()?;
        let rewritten = source.rewritten_files().filter(|_| source.is_folder).map(PathBuf::from);
        let written = rewritten.chain(companions.copied.iter().cloned()).collect();
        ensure_replaceable(&path, &written, may_replace)?;

        let name =
            [".".as_ref(), path.file_name().unwrap_or_default(), ".samebits-partial".as_ref()]
                .into_iter()
                .collect::<OsString>();
        let staging = path.with_file_name(name);
        fs::create_dir_all(&staging)
            .map_err(|error| Error::Io(format!("cannot be created: {error}")))?;
        let lock = File::create(staging.join("lock"))?;
        ensure!(
            !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)),
            Io,
            "another samebits is writing this"
        );
        let this = Self {
            shown: shown.into(),
            path,
            staging,
            may_replace,
            companions,
            written,
            _lock: lock,
        };
        // A run that was killed may have left either.
        this.restore_old()?;
        remove(&this.unfinished())?;
        Ok(this)
    }

    fn restore_old(&self) -> io::Result<()> {
        let old = self.staging.join("old");
        if old.exists() && !self.path.exists() { fs::rename(old, &self.path) } else { remove(&old) }
    }

    fn unfinished(&self) -> PathBuf {
        self.staging.join("new")
    }

    /// The file `name` of the output, or with no name the lone file. Neither it nor its folders are open to
    /// anyone to whom the source's or the replaced ones are closed.
    pub(super) fn create(&self, source: &Source, name: &Path) -> Result<File> {
        let within = |root: &Path, inner: &Path| {
            root.components().chain(inner.components()).collect::<PathBuf>()
        };
        let mode = |inner: &Path| {
            mode_of(&within(&source.path, inner)) & mode_of(&within(&self.path, inner))
        };
        let (mut folder, mut file) = (fs::DirBuilder::new(), File::options());
        for inner in Vec::from_iter(name.ancestors().skip(1)).into_iter().rev() {
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut folder, mode(inner) | 0o700);
            folder.recursive(true).create(within(&self.unfinished(), inner))?;
        }
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut file, mode(name) & 0o666);
        #[cfg(not(unix))]
        let _ = mode;
        Ok(file.write(true).create_new(true).open(within(&self.unfinished(), name))?)
    }

    /// Each file must have been flushed.
    pub(super) fn finish(self) -> Result<()> {
        let folders: BTreeSet<_> =
            self.written.iter().flat_map(|file| file.ancestors().skip(1)).collect();
        folders.into_iter().for_each(|inner| flush_folder(&self.unfinished().join(inner)));
        ensure_replaceable(&self.path, &self.written, self.may_replace)?;
        if self.path.is_dir() {
            fs::rename(&self.path, self.staging.join("old"))?;
        }
        fs::rename(self.unfinished(), &self.path)?;
        self.path.parent().into_iter().for_each(flush_folder);
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next run.
        let _ = self.restore_old().and_then(|()| remove(&self.staging));
    }
}
