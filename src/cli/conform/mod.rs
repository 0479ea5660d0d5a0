//! `samebits conform`.

mod export;
mod filter;

use std::path::PathBuf;

use clap::Args;
use pollster::block_on;
use samebits_conformance::report::{Failures, Report};
use samebits_conformance::{Entry, check, expect, suite};
use samebits_core::Result;
use samebits_engine::Device;

use self::export::Export;
use self::filter::Filter;
use super::{Backends, Status, terminal};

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
    /// Write each case to DIR/cases, the reference's result to DIR/results, and a list to DIR/cases.json
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    #[command(flatten)]
    filter: Filter,
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let devices = options.backends.open(false)?;
    let entries = options.filter.apply(suite(options.full))?;
    let export = options.export.as_ref().map(|folder| Export::prepare(folder, &entries));
    let mut export = export.transpose()?;
    let failures = failures(&entries, &Device::open("reference")?, &devices, export.as_mut())?;
    export.map_or(Ok(()), Export::finish)?;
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
    mut export: Option<&mut Export>,
) -> Result<Vec<Failures>> {
    let progress = terminal::progress(entries.len());
    let mut failures = vec![Failures::new(); devices.len()];
    for entry in entries {
        progress.set_message(entry.name.clone());
        let case = entry.build();
        let expected = block_on(expect(&case, oracle))?;
        if let (Ok(results), Some(export)) = (&expected, &mut export) {
            export.add(&entry.name, &case, results)?;
        }
        for (device, failures) in devices.iter().zip(&mut failures) {
            let failure = block_on(check(&case, &expected, device));
            failures.extend(failure.map(|failure| (entry.name.clone(), failure)));
        }
        progress.inc(1);
    }
    Ok(failures)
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
