//! An output that appears whole or not at all. It is built in a hidden folder beside its place.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use samebits_core::{Error, Result, ensure};

use super::{Source, config};

/// A place that has been checked and claimed. Dropping it removes what is unfinished.
#[derive(Debug)]
pub struct Destination {
    /// As the user gave it.
    pub(super) shown: PathBuf,
    path: PathBuf,
    staging: PathBuf,
    may_replace: bool,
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

fn ensure_replaceable(path: &Path, is_folder: bool, force: bool) -> Result<()> {
    let Ok(status) = path.symlink_metadata() else { return Ok(()) };
    let kind = |is_folder| if is_folder { "folder" } else { "file" };
    ensure!(
        if is_folder { status.is_dir() } else { status.is_file() },
        Io,
        "this is not a {0}, and a {0} is to be written",
        kind(is_folder)
    );
    if !is_folder {
        crate::file::FileKind::Weights.ensure_may_replace(path)?;
    } else {
        let entries =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let has_weights = entries
            .iter()
            .any(|entry| entry.extension().is_some_and(|ending| ending == "safetensors"));
        let owns_its_folders =
            path.join(config::FILE).is_file() || !entries.iter().any(|entry| entry.is_dir());
        let is_in_use = std::env::current_dir().is_ok_and(|working| working.starts_with(path));
        ensure!(!is_in_use, Io, "this holds the working folder, so --force does not replace it");
        ensure!(
            entries.is_empty() || (has_weights && owns_its_folders),
            Io,
            "this exists and is not one model, so even --force does not replace it"
        );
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
        ensure_replaceable(&path, source.is_folder, may_replace)?;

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
        let this = Self { shown: shown.into(), path, staging, may_replace, _lock: lock };
        // A run that was killed may have left either.
        this.restore_old()?;
        remove(&this.unfinished())?;
        Ok(this)
    }

    fn restore_old(&self) -> io::Result<()> {
        let old = self.staging.join("old");
        if old.exists() && !self.path.exists() { fs::rename(old, &self.path) } else { remove(&old) }
    }

    /// Where the output is written.
    pub(super) fn unfinished(&self) -> PathBuf {
        self.staging.join("new")
    }

    pub(super) fn finish(self) -> Result<()> {
        ensure_replaceable(&self.path, self.unfinished().is_dir(), self.may_replace)?;
        if self.path.is_dir() {
            fs::rename(&self.path, self.staging.join("old"))?;
        }
        Ok(fs::rename(self.unfinished(), &self.path)?)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next run.
        let _ = self.restore_old().and_then(|()| remove(&self.staging));
    }
}
