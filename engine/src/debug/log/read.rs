//! Reads the JSON lines of a log folder.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use samebits_core::{Error, Result, ensure};

use super::{Entry, FOLDER, Key, Line, Logged, VERSION};

/// One rank's log.
#[derive(Debug, Default)]
pub struct Log {
    /// In the order of their first entries.
    pub keys: Vec<Key>,
    /// Each step's values in the order in which they were taken, with the index of each one's key.
    pub steps: BTreeMap<u64, Vec<(usize, Logged)>>,
    /// The [`ARITHMETIC`](crate::ARITHMETIC) of each step.
    pub arithmetic: BTreeMap<u64, u32>,
}

fn read_file(path: &Path) -> Result<Log> {
    let (mut log, mut unreadable) = (Log::default(), Vec::new());
    let mut places = HashMap::new();
    for (index, line) in BufReader::new(File::open(path)?).split(b'\n').enumerate() {
        let line = line?;
        let line = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&line).trim_ascii();
        let parsed: Line = serde_json::from_slice(line).unwrap_or_default();
        let version = parsed.version.unwrap_or(VERSION);
        ensure!(
            version == VERSION,
            Malformed,
            "line {} has version {version}, and this samebits reads version {VERSION}",
            index + 1
        );
        if let Some(step) = parsed.resumed_at {
            log.steps.split_off(&step);
            log.arithmetic.split_off(&step);
            continue;
        }
        let Some(Entry { step, key, value }) = parsed.entry else {
            unreadable.extend((!line.is_empty()).then_some(index + 1));
            continue;
        };
        let place = places.entry(key).or_insert_with_key(|key| {
            log.keys.push(key.clone());
            log.keys.len() - 1
        });
        log.arithmetic.insert(step, parsed.arithmetic.unwrap_or(1));
        log.steps.entry(step).or_default().push((*place, value));
    }
    if let [first, ..] = unreadable[..] {
        let others = if unreadable.len() > 1 {
            format!(" and {} more", unreadable.len() - 1)
        } else {
            String::new()
        };
        log::warn!("{}: skipping line {first}{others}: cut off or damaged", path.display());
    }
    Ok(log)
}

/// The log of each rank. At least one has an entry.
pub fn read_folder(folder: &Path) -> Result<BTreeMap<usize, Log>> {
    let read = || {
        ensure!(std::fs::metadata(folder)?.is_dir(), Io, "this is a file; expected a log folder");
        let inner = Some(folder.join(FOLDER)).filter(|inner| inner.is_dir());
        let mut logs = BTreeMap::new();
        for file in std::fs::read_dir(inner.as_deref().unwrap_or(folder))? {
            let path = file?.path();
            if let Some(rank) = rank_of(&path) {
                logs.insert(rank, read_file(&path).map_err(|error| error.in_file(path))?);
            }
        }
        ensure!(
            !logs.is_empty(),
            Malformed,
            "this is not a log folder: it has no {FOLDER}/rank-N.jsonl"
        );
        ensure!(
            logs.values().any(|log| !log.keys.is_empty()),
            Malformed,
            "the logs here are empty: no statistic was taken"
        );
        Ok(logs)
    };
    read().map_err(|error: Error| error.in_file(folder))
}

fn rank_of(file: &Path) -> Option<usize> {
    file.file_name()?.to_str()?.strip_prefix("rank-")?.strip_suffix(".jsonl")?.parse().ok()
}

/// Whether a folder looks like one for [`read_folder`], which may still find its logs damaged.
pub fn has_logs(folder: &Path) -> bool {
    let mut files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    folder.join(FOLDER).is_dir() || files.any(|file| rank_of(&file.path()).is_some())
}
