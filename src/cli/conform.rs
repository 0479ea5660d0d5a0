//! `samebits conform`.

use std::path::{Path, PathBuf};

use clap::Args;
use pollster::block_on;
use samebits_conformance::case::save_results;
use samebits_conformance::report::{Failures, Report};
use samebits_conformance::{Entry, check, expect, suite};
use samebits_core::Result;
use samebits_engine::Device;
use samebits_engine::file::FileKind;

use super::{Backends, Status, terminal};

const EXPORT_FOLDERS: [&str; 2] = ["cases", "results"];

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    backends: Backends,
    /// Add many more random cases, and tensors of over 128 MiB
    #[arg(long)]
    full: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write each case to DIR/cases, and the reference's result to DIR/results
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let (devices, entries) = (options.backends.open(false)?, suite(options.full));
    options.export.iter().try_for_each(|folder| prepare_export(folder, &entries))?;
    let failures =
        failures(&entries, &Device::open("reference")?, &devices, options.export.as_deref())?;
    let identical = failures.iter().all(Vec::is_empty);
    let reports: Vec<_> = devices.iter().zip(&failures).collect();
    if options.json {
        terminal::print_json(&block_on(Report::new(&reports, entries.len())))
    } else {
        print_text(&reports, entries.len())
    }?;
    Ok(Status::of_comparison(identical))
}

/// For each device, the cases in which it differs from `oracle`.
pub(super) fn failures(
    entries: &[Entry],
    oracle: &Device,
    devices: &[Device],
    export_to: Option<&Path>,
) -> Result<Vec<Failures>> {
    let progress = terminal::progress(entries.len());
    let mut failures = vec![Failures::new(); devices.len()];
    for entry in entries {
        progress.set_message(entry.name.clone());
        let case = entry.build();
        let expected = block_on(expect(&case, oracle))?;
        if let (Ok(results), Some(folder)) = (&expected, export_to) {
            let [case_path, results_path] = exported(folder, &entry.name);
            case.save(&case_path)?;
            save_results(&results_path, results)?;
        }
        for (device, failures) in devices.iter().zip(&mut failures) {
            let failure = block_on(check(&case, &expected, device));
            failures.extend(failure.map(|failure| (entry.name.clone(), failure)));
        }
        progress.inc(1);
    }
    Ok(failures)
}

/// Where a case goes, and where its result goes.
fn exported(folder: &Path, name: &str) -> [PathBuf; 2] {
    EXPORT_FOLDERS.map(|inner| folder.join(inner).join(format!("{name}.safetensors")))
}

/// A file that is in the way is found before any is written.
fn prepare_export(folder: &Path, entries: &[Entry]) -> Result<()> {
    for [case, results] in entries.iter().map(|entry| exported(folder, &entry.name)) {
        FileKind::Case.ensure_may_replace(&case)?;
        FileKind::Results.ensure_may_replace(&results)?;
    }
    EXPORT_FOLDERS.iter().try_for_each(|inner| super::create_folder(&folder.join(inner)))
}

fn print_text(reports: &[(&Device, &Failures)], cases: usize) -> Result<()> {
    let mut rows = Vec::new();
    for (device, failures) in reports {
        let (info, failed) = (device.info(), failures.len());
        for (name, failure) in *failures {
            terminal::print(format!("reference against {}, {name}: {failure}", info.name))?;
        }
        rows.push([
            info.name.clone(),
            info.description.clone(),
            (cases - failed).to_string(),
            failed.to_string(),
        ]);
    }
    terminal::print_table(["backend", "device", "passed", "failed"], &[2, 3], &rows)
}
