//! Appends to one rank's logs.

use std::fs::{DirEntry, File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use samebits_core::host::process_id;
use samebits_core::{Error, Result};

use super::{Entry, FOLDER, Key, Line, VERSION};
use crate::ARITHMETIC;

/// It has a numbered log folder for each earlier run.
const EARLIER: &str = "earlier_logs";
const SEPARATOR: &str = " \t\t\t\t ";

#[derive(Debug)]
struct LogFile {
    path: PathBuf,
    file: File,
}

impl LogFile {
    /// Leaves what it holds.
    fn open(path: PathBuf) -> Result<Self> {
        let open = || {
            std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
            File::options().read(true).append(true).create(true).open(&path)
        };
        Ok(Self { file: open().map_err(|error| Error::from(error).in_file(&path))?, path })
    }

    fn add(&mut self, text: &str) -> Result<()> {
        self.file.write_all(text.as_bytes()).map_err(|error| Error::from(error).in_file(&self.path))
    }

    /// Ends a line that was cut off.
    fn end_line(&mut self) -> Result<()> {
        let mut last = [b'\n'];
        if has_text(&self.path) {
            let read =
                self.file.seek(SeekFrom::End(-1)).and_then(|_| self.file.read_exact(&mut last));
            read.map_err(|error| Error::from(error).in_file(&self.path))?;
        }
        self.add(if last == [b'\n'] { "" } else { "\n" })
    }
}

fn has_text(path: &Path) -> bool {
    path.metadata().is_ok_and(|status| status.is_file() && status.len() > 0)
}

/// Moves one rank's logs to the newest folder of earlier logs, or to a new one if it has been there. So
/// the ranks of one run meet in one folder.
fn move_aside(folder: &Path, names: &[PathBuf]) -> std::io::Result<()> {
    let earlier = folder.join(EARLIER);
    let number = |entry: DirEntry| entry.file_name().to_str()?.parse::<u32>().ok();
    let entries = std::fs::read_dir(&earlier).into_iter().flatten().flatten();
    let newest = u64::from(entries.filter_map(number).max().unwrap_or(1));
    let is_taken = |place: &PathBuf| names.iter().any(|name| place.join(name).exists());
    let mut places = (newest..).map(|number| earlier.join(number.to_string()));
    let place = places.find(|place| !is_taken(place)).unwrap_or_default();
    names.iter().filter(|name| has_text(&folder.join(name))).try_for_each(|name| {
        std::fs::create_dir_all(place.join(name).with_file_name(""))?;
        std::fs::rename(folder.join(name), place.join(name))
    })
}

#[derive(Debug)]
pub(in crate::debug) struct Writer {
    messages: LogFile,
    statistics: LogFile,
    json: LogFile,
    _lock: Lock,
}

/// The right to one rank's logs.
#[derive(Debug)]
struct Lock {
    log: LogFile,
    process: u32,
}

/// A forked child shares the lock. So closing the file would not free it, and the child must not.
impl Drop for Lock {
    fn drop(&mut self) {
        if self.process == process_id() {
            let _ = self.log.file.unlock();
        }
    }
}

fn now() -> impl std::fmt::Display {
    chrono::Local::now().format("%Y-%m-%d %H:%M:%S,%3f")
}

impl Writer {
    /// With `resumed_at`, it adds to the logs, and marks what they have from that step on as abandoned.
    /// Without, or if they are known to be those of another `run`, it moves them aside.
    pub fn open(folder: &Path, rank: usize, resumed_at: Option<u64>, run: &str) -> Result<Self> {
        let log = LogFile::open(folder.join(FOLDER).join(format!(".rank-{rank}.lock")))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = log.file.try_lock() {
            return Err(Error::Io(format!(
                "another debug session is writing rank {rank}'s logs here; end it first"
            ))
            .in_file(folder));
        }
        let mut held = Lock { log, process: process_id() };
        let lock = &mut held.log;
        let text = |kind| Path::new(kind).join(format!("nvdlfw_inspect_globalrank-{rank}.log"));
        let names = [
            text("nvdlfw_inspect_logs"),
            text("nvdlfw_inspect_statistics_logs"),
            Path::new(FOLDER).join(format!("rank-{rank}.jsonl")),
        ];
        // The lock's last line names the run that wrote last, and is empty if that had no name.
        let mut runs = String::new();
        lock.file
            .read_to_string(&mut runs)
            .map_err(|error| Error::from(error).in_file(&lock.path))?;
        let last = runs.lines().last().unwrap_or_default();
        if resumed_at.is_none() || !(run.is_empty() || last.is_empty() || last == run) {
            move_aside(folder, &names).map_err(|error| {
                Error::Io(format!("the logs here cannot be moved to {EARLIER}: {error}"))
                    .in_file(folder)
            })?;
        }
        if last != run {
            lock.add(&format!("{run}\n"))?;
        }
        let [messages, statistics, json] = names.map(|name| {
            let mut file = LogFile::open(folder.join(name))?;
            file.end_line().map(|()| file)
        });
        let mut writer =
            Self { messages: messages?, statistics: statistics?, json: json?, _lock: held };
        if resumed_at.is_some() {
            writer.json.add(&as_text(Line { resumed_at, ..Line::default() })?)?;
        }
        Ok(writer)
    }

    /// A message that cannot be written is not worth stopping for: the next statistic will say why.
    pub fn message(&mut self, level: &str, text: &str) {
        let _ = self.messages.add(&format!("{} - {level} - {}\n", now(), one_line(text)));
    }

    /// One step's entries, with one write to each file.
    pub fn write(&mut self, entries: impl Iterator<Item = Entry>) -> Result<()> {
        let (mut text, mut lines, mut time) = (String::new(), String::new(), None);
        for entry in entries {
            let Entry { step, key: Key { layer, tensor, stat }, value } = &entry;
            let time = time.get_or_insert_with(|| now().to_string());
            text += &format!(
                "{time} - INFO - {}_{tensor}_{stat}{SEPARATOR}iteration={step:06}{SEPARATOR}value={value:.4}\n",
                one_line(layer)
            );
            let (entry, arithmetic) = (Some(entry), Some(ARITHMETIC));
            lines += &as_text(Line { entry, arithmetic, ..Line::default() })?;
        }
        self.json.add(&lines)?;
        self.statistics.add(&text)
    }
}

fn as_text(line: Line) -> std::io::Result<String> {
    Ok(serde_json::to_string(&Line { version: Some(VERSION), ..line })? + "\n")
}

fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
