//! `samebits demo`.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use pollster::block_on;
use samebits_checkpoint::Source;
use samebits_conformance::demo::{DEFAULT_SHAPE, Step, TOKENS};
use samebits_core::Result;
use samebits_engine::Device;
use serde::Serialize;

use super::{Backends, Status, terminal};

/// Past this many weights the scalar reference is slow, so it runs only if it is named.
const LARGEST_FOR_REFERENCE: usize = 1 << 23;

#[derive(Args)]
pub(super) struct Options {
    /// A safetensors file or a model folder, whose largest matrix becomes the output layer
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    #[command(flatten)]
    backends: Backends,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    weight: String,
    shape: &'a [usize],
    backends: Vec<Run>,
    identical: bool,
}

#[derive(Serialize)]
struct Run {
    name: String,
    device: String,
    seconds: f64,
    loss: f32,
    error: f64,
    digest: String,
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let (step, weight) = match &options.weights {
        Some(folder) if folder.is_dir() => {
            Step::from_file(&Source::open(folder, None)?.file_of_largest_matrix())?
        }
        Some(path) => Step::from_file(path)?,
        None => (Step::generated(DEFAULT_SHAPE), "a generated weight".into()),
    };
    let devices =
        options.backends.open(step.shape().iter().product::<usize>() <= LARGEST_FOR_REFERENCE)?;
    let runs = run_on_each(&step, devices).map_err(|error| match &options.weights {
        Some(path) => error.in_file(path),
        None => error,
    })?;
    let identical = runs.iter().all(|run| run.digest == runs[0].digest);
    if options.json {
        let shape = step.shape();
        terminal::print_json(&Report { version: 1, weight, shape, backends: runs, identical })?;
    } else {
        terminal::print(format!(
            "One MXFP8 step: {TOKENS} tokens through {weight} {:?}\n",
            step.shape()
        ))?;
        print_runs(&runs, identical)?;
    }
    Ok(Status::of_comparison(identical))
}

fn run_on_each(step: &Step, devices: Vec<Device>) -> Result<Vec<Run>> {
    let progress = terminal::progress(devices.len());
    let exact = block_on(step.in_f32(&Device::open("cpu")?))?;
    let run_on = |device: Device| {
        progress.set_message(device.info().name.clone());
        // Shaders compile on first use, which is not the step's time.
        block_on(Step::generated([32, 32]).in_fp8(&device))?;
        let start = Instant::now();
        let outputs = block_on(step.in_fp8(&device))?;
        let seconds = start.elapsed().as_secs_f64();
        progress.inc(1);
        Ok(Run {
            name: device.info().name.clone(),
            device: device.info().description.clone(),
            seconds,
            loss: outputs.loss,
            error: outputs.error_against(&exact),
            digest: outputs.digest(),
        })
    };
    devices.into_iter().map(run_on).collect()
}

fn print_runs(runs: &[Run], identical: bool) -> Result<()> {
    let row = |run: &Run| {
        [
            run.name.clone(),
            run.device.clone(),
            terminal::milliseconds(run.seconds),
            format!("{:.6}", run.loss),
            format!("{:.2}%", 100.0 * run.error),
            run.digest[..16].into(),
        ]
    };
    let header = ["backend", "device", "time", "loss", "error vs f32", "digest"];
    terminal::print_table(header, &[2, 3, 4], &runs.iter().map(row).collect::<Vec<_>>())?;
    match (runs.len(), identical) {
        (1, _) => Ok(()),
        (_, true) => terminal::print("\nThe same bits on every backend."),
        (_, false) => terminal::print("\nThe digests DIFFER. `samebits conform` shows where."),
    }
}
