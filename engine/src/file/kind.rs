//! The kinds of file that samebits writes. An output replaces only a file of its own kind.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use samebits_core::{Error, Result};
use serde_json::Value;

use super::{Metadata, TensorFile};

/// The `format` in the metadata of a training state.
pub const STATE_FORMAT: &str = "samebits training state";
/// The `format` of a list of exported cases.
pub const CASE_LIST_FORMAT: &str = "samebits cases";
/// How the title of every report page ends.
pub const PAGE_TITLE_END: &str = ": FP8 statistics</title>";
/// Of a file that holds no tensors, no more than this is read to tell its kind.
const MOST_TEXT_BYTES: u64 = 16 << 20;

/// The key in a file's metadata that says what the bytes of this tensor stand for.
pub fn format_key(tensor: &str) -> String {
    format!("format_{tensor}")
}

/// What a file holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    /// An op and its inputs.
    Case,
    /// What a case gave.
    Results,
    /// The list that comes with exported cases.
    CaseList,
    /// A training run.
    State,
    /// Any other safetensors file.
    Weights,
    /// A page from `samebits report`.
    Page,
    /// A report from `samebits check`.
    CheckReport,
}

impl FileKind {
    /// Of a safetensors file.
    pub fn of_metadata(metadata: &Metadata) -> Self {
        let others = metadata.keys().filter(|key| !key.starts_with(&format_key("")));
        if metadata.get("format").is_some_and(|format| format == STATE_FORMAT) {
            Self::State
        } else if metadata.contains_key("op") {
            Self::Case
        } else if others.eq(["version"]) {
            Self::Results
        } else {
            Self::Weights
        }
    }

    /// It goes by the contents, since a name may have any ending.
    fn of_file(path: &Path) -> Result<Option<Self>> {
        if let Ok(file) = TensorFile::open(path) {
            return Ok(Some(Self::of_metadata(&file.metadata)));
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(MOST_TEXT_BYTES).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        if text.starts_with("<!doctype html>") && text.contains(PAGE_TITLE_END) {
            return Ok(Some(Self::Page));
        }
        let json: Value = serde_json::from_str(&text).unwrap_or_default();
        if json["format"] == CASE_LIST_FORMAT {
            return Ok(Some(Self::CaseList));
        }
        let is_report = ["samebits", "complete"].iter().all(|key| json.get(key).is_some());
        Ok(is_report.then_some(Self::CheckReport))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Case => "a case file",
            Self::Results => "a result file",
            Self::CaseList => "a list of cases",
            Self::State => "a training state",
            Self::Weights => "a file of weights",
            Self::Page => "a page of `samebits report`",
            Self::CheckReport => "a report of `samebits check`",
        }
    }

    /// Fails if `path` holds anything but a file of this kind, or an empty one.
    pub fn ensure_may_replace(self, path: &Path) -> Result<()> {
        let found = match path.metadata() {
            // Renaming over a device or a pipe would replace it.
            Ok(status) if !status.is_file() => "a folder or a device, and ".into(),
            Ok(status) if status.len() > 0 => {
                match Self::of_file(path).map_err(|error| error.in_file(path))? {
                    Some(found) if found == self => return Ok(()),
                    Some(found) => format!("{}, and ", found.name()),
                    None => String::new(),
                }
            }
            _ => return Ok(()),
        };
        let wanted = self.name();
        let why =
            format!("this is {found}not {wanted}, so it is not replaced; choose another name");
        Err(Error::Io(why).in_file(path))
    }
}
