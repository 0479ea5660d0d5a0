//! `samebits report`.

mod chart;
mod page;
mod ranking;

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use samebits_core::Result;
use samebits_engine::debug::log::{Key, Log, Logged, read_folder};
use samebits_engine::file::{self, FileKind};

use self::chart::Series;
use super::{Status, terminal};

#[derive(Args)]
pub(super) struct Options {
    /// The folder that a debug session wrote its logs to
    log_dir: PathBuf,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

/// A log's numbers. Digests have none.
fn series(log: &Log) -> impl Iterator<Item = (&Key, Series)> {
    let mut series = vec![Series::default(); log.keys.len()];
    for (&step, values) in &log.steps {
        for (key, value) in values {
            if let Logged::Number(number) = value {
                series[*key].0.push((step, *number));
            }
        }
    }
    log.keys.iter().zip(series).filter(|(_, series)| !series.0.is_empty())
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let (logs, output) = (read_folder(&options.log_dir)?, &options.output);
    let all = logs.iter().flat_map(|(rank, log)| {
        let suffix = if logs.len() > 1 { format!(" (rank {rank})") } else { String::new() };
        series(log).map(move |(key, series)| {
            (Key { layer: format!("{}{suffix}", key.layer), ..key.clone() }, series)
        })
    });
    let title = options
        .log_dir
        .canonicalize()?
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let numbers = BTreeSet::from_iter(logs.values().flat_map(|log| log.arithmetic.values()));
    let arithmetic = Vec::from_iter(numbers.iter().map(ToString::to_string)).join(" and ");
    let page = page::render(&title, &arithmetic, all.collect());
    file::replace(output, FileKind::Page, [page.as_bytes()])?;
    terminal::print(output.display()).map(|()| Status::Done)
}
