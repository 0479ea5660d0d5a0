//! `samebits diff`.

mod logs;
mod models;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use clap::Args;
use samebits_checkpoint::{Distance, is_model_folder};
use samebits_core::Result;
use samebits_engine::file::TensorFile;
use samebits_engine::file::{Difference, Elements};
use samebits_engine::train::SavedRun;

use super::{Status, terminal};

#[derive(Args)]
pub(super) struct Options {
    /// A safetensors file, a model folder, or a folder of debug logs
    a: PathBuf,
    /// Another; metadata is not compared
    b: PathBuf,
}

fn with_errors(finding: impl Display, distance: Option<Distance>) -> String {
    distance.map_or_else(|| finding.to_string(), |distance| format!("{finding}; {distance}"))
}

/// Names the cause of a difference, if that is the runs' numbers.
fn print_cause([a, b]: [u32; 2]) -> Result<()> {
    if a == b {
        return Ok(());
    }
    terminal::print(format!(
        "the cause: arithmetic {a} against arithmetic {b}; only runs under one number have the same bits"
    ))
}

fn verdict(different: usize, all: usize) -> String {
    let tensors = format!("{all} tensor{}", if all == 1 { "" } else { "s" });
    match different {
        0 => format!("identical: {tensors}"),
        count => format!("different: {count} of {tensors}"),
    }
}

pub(super) fn run(options: &Options) -> Result<Status> {
    if is_model_folder(&options.a) || is_model_folder(&options.b) {
        return models::run([&options.a, &options.b]);
    }
    if options.a.is_dir() {
        return logs::run([&options.a, &options.b]);
    }
    let (a, b) = (TensorFile::open(&options.a)?, TensorFile::open(&options.b)?);
    let names: BTreeSet<_> = a.entries.keys().chain(b.entries.keys()).collect();
    let mut findings = Vec::new();
    for name in &names {
        let finding = match (a.entries.get(*name), b.entries.get(*name)) {
            (Some(left), Some(right)) => {
                let bytes = (a.bytes(left)?, b.bytes(right)?);
                let (left, right) =
                    (Elements::stored(left, &bytes.0), Elements::stored(right, &bytes.1));
                Difference::between(left.clone(), right.clone())
                    .map(|found| with_errors(found, Distance::between(&left, &right)))
            }
            (left, _) => Some(format!(
                "only in {}",
                if left.is_some() { &options.a } else { &options.b }.display()
            )),
        };
        findings.extend(finding.map(|finding| format!("{name}: {finding}")));
    }
    findings.iter().try_for_each(terminal::print)?;
    if let [Some(a), Some(b)] = [&a, &b].map(|file| SavedRun::arithmetic_in(&file.metadata))
        && !findings.is_empty()
    {
        print_cause([a, b])?;
    }
    terminal::print(verdict(findings.len(), names.len()))?;
    Ok(Status::of_comparison(findings.is_empty()))
}
