//! `samebits check`. The report is rewritten at every step, so a hang or a crash in a driver leaves
//! what was learned before it.

mod steps;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use clap::Args;
use samebits_core::{Error, Result, ensure};
use serde_json::{Value, json};

use self::steps::Event;
use super::bench::Size;
use super::{Status, terminal};
use crate::{Device, file};

const REPORT_VERSION: u32 = 1;

#[derive(Args)]
pub(super) struct Options {
    /// A backend to check; may be repeated [default: cuda and wgpu, where they are found]
    #[arg(long = "backend", value_name = "B")]
    backends: Vec<String>,
    /// Where the report goes
    #[arg(long, value_name = "FILE", default_value = "samebits-check.json")]
    report: PathBuf,
    #[command(flatten)]
    size: Size,
    /// Stop after this long, and report what is done
    #[arg(long, value_name = "SECONDS", default_value_t = 450)]
    time_limit: u32,
}

/// The devices, and why each default one is missing.
fn open(names: &[String]) -> Result<(Vec<Device>, Value)> {
    let mut skipped = json!({});
    if !names.is_empty() {
        return Ok((names.iter().map(|name| Device::open(name)).collect::<Result<_>>()?, skipped));
    }
    let mut devices = Vec::new();
    for name in ["cuda", "wgpu"] {
        match Device::open(name) {
            // A GPU that is there but does not open must not pass for one that was checked.
            Err(Error::Unavailable(why)) if !Device::names().iter().any(|found| found == name) => {
                log::warn!("skipping {name}: {why}");
                skipped[name] = json!(why);
            }
            opened => devices.push(opened?),
        }
    }
    ensure!(
        !devices.is_empty(),
        Unavailable,
        "there is neither a CUDA card nor a wgpu adapter to check"
    );
    Ok((devices, skipped))
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let start = Instant::now();
    let (devices, skipped) = open(&options.backends)?;
    let backends = devices.iter().map(Device::info).map(|info| {
        json!({ "name": info.name, "device": info.description, "software_adapter": info.software_adapter })
    });
    let mut report = json!({
        "version": REPORT_VERSION,
        "samebits": env!("CARGO_PKG_VERSION"),
        "threads": rayon::current_num_threads(),
        "backends": backends.collect::<Vec<_>>(),
        "skipped": skipped,
        "identical": true,
        "complete": false,
    });
    let save = |report: &mut Value| {
        report["seconds"] = json!(start.elapsed().as_secs_f64());
        file::replace(
            &options.report,
            file::FileKind::CheckReport,
            [format!("{report:#}\n").as_bytes()],
        )
    };
    save(&mut report)?;

    let (sender, events) = mpsc::channel();
    let sized: Vec<_> =
        devices.iter().map(|device| (device.clone(), options.size.on(device))).collect();
    let worker = std::thread::Builder::new().spawn(move || steps::run_all(&sized, &sender))?;
    let (limit, mut running, mut errors) =
        (Duration::from_secs(options.time_limit.into()), String::new(), 0);
    loop {
        match events.recv_timeout(limit.saturating_sub(start.elapsed())) {
            Ok(Event::Started(device, step)) => {
                running = format!("{}, {step}", devices[device].info().name);
                report["unfinished"] = json!(running);
            }
            Ok(Event::Finished(device, step, Ok(finding))) => {
                terminal::print(format!("{running}: {}", finding.summary))?;
                report["backends"][device][step] = finding.details;
                if finding.differs {
                    report["identical"] = json!(false);
                }
            }
            Ok(Event::Finished(device, step, Err(error))) => {
                terminal::print(format!("{running}: FAILED: {error}"))?;
                report["backends"][device][step] = json!({ "error": error.to_string() });
                errors += 1;
            }
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                save(&mut report)?;
                // Dropping a device would wait for the work that has not ended.
                std::mem::forget(devices);
                let (seconds, path) = (options.time_limit, options.report.display());
                return Err(Error::Device(format!(
                    "the check did not end in {seconds} s; {path} has what was done"
                )));
            }
        }
        save(&mut report)?;
    }
    ensure!(worker.join().is_ok(), Device, "the check broke off during {running}");
    report["unfinished"] = Value::Null;
    report["complete"] = json!(errors == 0);
    save(&mut report)?;
    terminal::print(format!("report: {}", options.report.display()))?;
    let is_identical = report["identical"] == true;
    ensure!(errors == 0 || !is_identical, Device, "{errors} steps of the check failed");
    Ok(Status::of_comparison(is_identical))
}
