//! `samebits bench`. Kernels and their baseline take turns, so that each ratio is from one run.

mod baselines;
mod checkpoint;
#[cfg(feature = "cuda")]
mod cublaslt;
#[cfg(feature = "wgpu")]
mod shaders;
pub(super) mod targets;
mod training;
mod workloads;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use clap::Args;
use samebits_core::{Result, ensure};
#[cfg(feature = "cuda")]
use samebits_engine::device::Internals;
use samebits_engine::{ARITHMETIC, Device};
use serde::Serialize;

use self::workloads::{Group, Job};
use super::{Backends, Status, terminal};

/// Each group runs for at least this many rounds, and then until its time is spent.
const ROUNDS: usize = 6;
const TIME_PER_JOB: Duration = Duration::from_millis(600);
/// On a GPU, a job is queued as often as fills this time, so that waiting for it is a small part.
const BURST_SECONDS: f64 = 5e-3;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    backends: Backends,
    #[command(flatten)]
    size: Size,
    /// Time only the kernels whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(super) struct Size {
    /// The side of each GEMM; other kernels get twice that [default: 2048; 4096 on cuda; less where software stands in for a GPU]
    #[arg(long = "size", value_name = "N", value_parser = clap::value_parser!(u16).range(32..=8192))]
    side: Option<u16>,
}

impl Size {
    pub(super) fn on(&self, device: &Device) -> usize {
        let default = match (family(device), device.info().software_adapter) {
            ("cuda", true) => 64,
            ("cuda", false) => 4096,
            ("reference", _) | (_, true) => 512,
            _ => 2048,
        };
        self.side.map_or(default, usize::from)
    }
}

/// Its backend's name.
fn family(device: &Device) -> &str {
    device.info().name.split(':').next().unwrap_or_default()
}

fn is_gpu(device: &Device) -> bool {
    matches!(family(device), "cuda" | "wgpu")
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    arithmetic: u32,
    threads: usize,
    backends: Vec<Backend<'a>>,
}

#[derive(Serialize)]
struct Backend<'a> {
    name: &'a str,
    device: &'a str,
    software_adapter: bool,
    kernels: &'a [Timing],
}

#[derive(Serialize)]
pub(super) struct Timing {
    kernel: String,
    shape: String,
    seconds: f64,
    baseline: String,
    baseline_seconds: f64,
    time_ratio: f64,
    speed_ratio: f64,
    /// The bytes that it must read and write in a second, over those of a copy.
    bandwidth_ratio: Option<f64>,
    /// Those that it launched.
    cuda_kernels: BTreeSet<&'static str>,
}

/// Runs a job once, and names the CUDA kernels that it launches.
fn launched_by(job: &mut Job, device: &Device) -> Result<BTreeSet<&'static str>> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = device.backend_as::<samebits_backends::cuda::Cuda>() {
        let before = cuda.launches();
        (job.run)()?;
        let new = cuda.launches().into_iter().filter(|count| !before.contains(count));
        return Ok(new.map(|(variant, _)| variant.entry).collect());
    }
    let _ = (job, device);
    Ok(BTreeSet::new())
}

/// The best time of each job, after one round that warms caches, pages and pipelines.
fn measure(Group { shape, mut jobs }: Group, device: &Device) -> Result<Vec<Timing>> {
    let mut best = vec![f64::INFINITY; jobs.len()];
    let deadline = Instant::now() + TIME_PER_JOB * jobs.len() as u32;
    for round in (0..).take_while(|&round| round <= ROUNDS || Instant::now() < deadline) {
        for (job, best) in jobs.iter_mut().zip(&mut best) {
            let repeats =
                if is_gpu(device) { (BURST_SECONDS / *best).clamp(1.0, 100.0) as u32 } else { 1 };
            let start = Instant::now();
            (0..repeats).try_for_each(|_| (job.run)())?;
            device.synchronize()?;
            if round > 0 {
                *best = best.min(start.elapsed().as_secs_f64() / f64::from(repeats));
            }
        }
    }
    let fastest = |index: usize| {
        let ways = (0..jobs.len()).filter(|&way| jobs[way].name == jobs[index].name);
        ways.map(|way| best[way]).fold(f64::INFINITY, f64::min)
    };
    let best: Vec<_> = (0..jobs.len()).map(fastest).collect();
    let launched =
        jobs.iter_mut().map(|job| launched_by(job, device)).collect::<Result<Vec<_>>>()?;
    let bandwidth = |index: usize| Some(jobs[index].bytes? as f64 / best[index]);
    let timing = |index: usize| Timing {
        kernel: jobs[index].name.clone(),
        shape: shape.clone(),
        seconds: best[index],
        baseline: jobs[0].name.clone(),
        baseline_seconds: best[0],
        time_ratio: best[index] / best[0],
        speed_ratio: best[0] / best[index],
        bandwidth_ratio: bandwidth(index).zip(bandwidth(0)).map(|(own, copy)| own / copy),
        cuda_kernels: launched[index].clone(),
    };
    Ok((1..jobs.len())
        .filter(|&index| jobs[index].name != jobs[index - 1].name)
        .map(timing)
        .collect())
}

/// Times the kernels whose name contains `only`.
pub(super) fn timings(device: &Device, size: usize, only: &str) -> Result<Vec<Timing>> {
    let progress =
        terminal::progress(workloads::GROUPS.len()).with_message(device.info().name.clone());
    let mut timings = Vec::new();
    for group in progress.wrap_iter(workloads::GROUPS.iter()) {
        let Some(mut group) = group(device, size)? else { continue };
        let baseline = group.jobs[0].name.clone();
        group.jobs.retain(|job| job.name == baseline || job.name.contains(only));
        if group.jobs.iter().any(|job| job.name != baseline) {
            timings.extend(measure(group, device)?);
        }
    }
    ensure!(!timings.is_empty(), Option, "no kernel's name contains {only:?}");
    Ok(timings)
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let mut reports = Vec::new();
    for device in options.backends.open(false)? {
        let timings = timings(&device, options.size.on(&device), &options.only)?;
        reports.push((device, timings));
    }
    if options.json { print_json(&reports) } else { print_text(&reports) }?;
    Ok(Status::Done)
}

fn print_json(reports: &[(Device, Vec<Timing>)]) -> Result<()> {
    let backends = Vec::from_iter(reports.iter().map(|(device, kernels)| Backend {
        name: &device.info().name,
        device: &device.info().description,
        software_adapter: device.info().software_adapter,
        kernels,
    }));
    let threads = rayon::current_num_threads();
    terminal::print_json(&Report { version: 1, arithmetic: ARITHMETIC, threads, backends })
}

fn print_text(reports: &[(Device, Vec<Timing>)]) -> Result<()> {
    for (device, timings) in reports {
        let row = |timing: &Timing| {
            [
                timing.kernel.clone()
                    + if timing.cuda_kernels.contains("gemm_emulate") {
                        " (emulating kernel)"
                    } else {
                        ""
                    },
                timing.shape.clone(),
                terminal::milliseconds(timing.seconds),
                timing.baseline.clone(),
                terminal::milliseconds(timing.baseline_seconds),
                format!("{:.2}", timing.time_ratio),
                format!("{:.2}", timing.speed_ratio),
                timing.bandwidth_ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}")),
            ]
        };
        terminal::print(format!("{device:?}\n"))?;
        let header = [
            "kernel",
            "shape",
            "time",
            "baseline",
            "its time",
            "time ratio",
            "speed ratio",
            "bandwidth ratio",
        ];
        terminal::print_table(
            header,
            &[2, 4, 5, 6, 7],
            &timings.iter().map(row).collect::<Vec<_>>(),
        )?;
        terminal::print("")?;
    }
    terminal::print(format!(
        "memcpy and the gemm crate ran on the host; threads: {}.",
        rayon::current_num_threads()
    ))
}
