//! What is kept on disk between processes: compiled kernels, and the verdicts of their trials. A file
//! is named by a hash of all that went into it, and holds a version, a checksum and the contents. One
//! that is damaged or of another version counts as missing.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

const HEADER: &[u8] = b"samebits kernel, format 1\n";

/// A backend's folder.
#[derive(Clone)]
pub(crate) struct Cache {
    /// None where there is no disk or no home, and then nothing is kept.
    pub folder: Option<PathBuf>,
    variable: &'static str,
}

impl Cache {
    /// The folder that this environment variable names, or else one in the user's cache.
    pub fn named_by(variable: &'static str) -> Self {
        let named = std::env::var_os(variable).filter(|folder| !folder.is_empty());
        let usual =
            || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("samebits/kernels"));
        Self { folder: named.map(PathBuf::from).or_else(usual), variable }
    }

    /// The file for what is made from these `inputs`.
    pub fn entry<'a>(&self, name: &str, inputs: impl IntoIterator<Item = &'a str>) -> Entry {
        let add = |hash: Sha256, input| hash.chain_update(input).chain_update([0]);
        let hash = inputs.into_iter().fold(Sha256::new(), add).finalize();
        let key: String = hash[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.folder.as_ref().map(|folder| folder.join(format!("{name}-{key}")));
        Entry { path, variable: self.variable }
    }
}

pub(crate) struct Entry {
    path: Option<PathBuf>,
    variable: &'static str,
}

impl Entry {
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = std::fs::read(self.path.as_ref()?).ok()?;
        let (checksum, contents) =
            file.strip_prefix(HEADER)?.split_at_checked(Sha256::output_size())?;
        (Sha256::digest(contents)[..] == *checksum).then(|| contents.to_vec())
    }

    pub fn remove(&self) {
        // Most often there is none.
        let _ = self.path.as_ref().map(std::fs::remove_file);
    }

    /// A failure costs only time, so it is a warning.
    pub fn write(&self, contents: &[u8]) {
        let Some((path, folder)) = self.path.as_ref().and_then(|path| Some((path, path.parent()?)))
        else {
            return;
        };
        if let Err(error) = write_whole(folder, path, contents) {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!(
                    "compiled kernels cannot be kept in {} ({error}); {} names another folder",
                    folder.display(),
                    self.variable
                )
            });
        }
    }
}

/// Other processes see the whole file or none.
fn write_whole(folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[HEADER, &Sha256::digest(contents), contents].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_of_the_release_is_found_and_read() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/release/kernels");
        let cache = Cache { folder: Some(folder.into()), variable: "" };
        assert_eq!(cache.entry("cast", ["13.0", "source"]).read().unwrap(), b"machine code");
    }
}
