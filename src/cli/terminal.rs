//! Results go to standard output; progress, warnings and errors to standard error.
//!
//! Any text may hold a name from a user's file, so all of it is written through [`as_text`].

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use samebits_core::{Error, Result};
use serde::Serialize;
use serde_json::json;

use super::Status;

/// A row with a longer cell is not aligned, so that it widens no other.
const WIDEST_COLUMN: usize = 160;

static READER_HAS_GONE: AtomicBool = AtomicBool::new(false);

/// Control characters, line separators, and the marks that reverse the direction of text.
fn is_obeyed(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61C}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Spells out what a terminal would obey. The spelling is JSON's, so a line of JSON keeps its value.
fn as_text(line: &str) -> String {
    let mut text = String::with_capacity(line.len());
    for letter in line.chars() {
        match letter {
            '\n' | '\r' | '\t' => text.extend(letter.escape_default()),
            _ if is_obeyed(letter) => text += &format!("\\u{:04x}", u32::from(letter)),
            _ => text.push(letter),
        }
    }
    text
}

/// Prints one line of a result, with any blank lines before and after it. A line break within it is
/// spelled out. A reader that has gone, as `head` does, is not an error.
pub(super) fn print(line: impl Display) -> Result<()> {
    let line = line.to_string();
    let (before, rest) = line.split_at(line.len() - line.trim_start_matches('\n').len());
    let (text, after) = rest.split_at(rest.trim_end_matches('\n').len());
    writeln!(io::stdout(), "{before}{}{after}", as_text(text)).or_else(|error| {
        if error.kind() != io::ErrorKind::BrokenPipe {
            return Err(Error::from(error).in_file("standard output"));
        }
        READER_HAS_GONE.store(true, Ordering::Relaxed);
        Ok(())
    })
}

pub(super) fn reader_has_gone() -> bool {
    READER_HAS_GONE.load(Ordering::Relaxed)
}

/// With its keys in order.
pub(super) fn print_json(value: &impl Serialize) -> Result<()> {
    format!("{:#}", json!(value)).lines().try_for_each(print)
}

/// Prints columns, of which those in `numeric` are aligned to the right.
pub(super) fn print_table<const N: usize>(
    header: [&str; N],
    numeric: &[usize],
    rows: &[[String; N]],
) -> Result<()> {
    let rows = rows.iter().map(|row| row.each_ref().map(|cell| as_text(cell)));
    let rows: Vec<_> = [header.map(as_text)].into_iter().chain(rows).collect();
    // The last column pushes none aside.
    let fits = |row: &&[String; N]| row[..N - 1].iter().all(|cell| cell.len() <= WIDEST_COLUMN);
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.iter().filter(fits));
    for column in table.column_iter_mut() {
        if numeric.contains(&column.set_padding((0, 2)).index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let mut aligned = table.lines();
    rows.iter().try_for_each(|row| {
        let line = if fits(&row) { aligned.next() } else { None };
        print(line.unwrap_or_else(|| row.join("  ")).trim_end())
    })
}

pub(super) fn milliseconds(seconds: f64) -> String {
    format!("{:.*} ms", if seconds < 1e-3 { 3 } else { 1 }, seconds * 1e3)
}

fn to_standard_error(line: &str) {
    // If standard error is closed, there is nowhere left to say so.
    let _ = writeln!(io::stderr(), "{}", as_text(line));
}

pub(super) fn report(error: &Error) -> Status {
    let message = format!("error: {error}");
    match error {
        // A driver's or a compiler's own lines.
        Error::Device(_) => message.lines().for_each(to_standard_error),
        _ => to_standard_error(&message),
    }
    Status::BadInput
}

/// A mistake in the arguments, which may quote a file's name.
pub(super) fn report_usage(error: &clap::Error) -> Status {
    error.render().to_string().lines().for_each(to_standard_error);
    Status::BadInput
}

/// A bar that shows on a terminal only, and leaves nothing behind.
pub(super) fn progress(steps: usize) -> ProgressBar {
    bar(steps, "{bar:30} {pos}/{len} {wide_msg}")
}

pub(super) fn progress_in_bytes(bytes: usize) -> ProgressBar {
    bar(bytes, "{bar:30} {bytes}/{total_bytes} {eta}")
}

fn bar(steps: usize, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

/// For a process that has a logger of its own.
pub fn warn(warning: &str) {
    to_standard_error(&format!("warning: {warning}"));
}

/// Shows our own warnings. Those of wgpu are about drivers that were looked for and not needed.
pub(super) fn show_warnings() {
    struct Warnings;
    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.target().starts_with("samebits")
        }

        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                warn(&record.args().to_string());
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
