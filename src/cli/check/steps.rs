//! What `samebits check` does on each device. Bits come before speed.

use clap::ValueEnum;
use samebits_conformance::report::Outcome;
use samebits_conformance::{Entry, large_cases, suite};
use samebits_core::{Accumulate, Error, Result};
use samebits_engine::Device;
use samebits_engine::train::{Config, Text, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::report::Training;
use crate::cli::{bench, conform};

const TRAINING_STEPS: usize = 100;

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Step {
    Kernels,
    Conformance,
    Probe,
    Cublaslt,
    Training,
    LargeCases,
    Tests,
    Targets,
    Bench,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Finding {
    pub summary: String,
    /// What is printed below the summary.
    pub lines: Vec<String>,
    pub details: Value,
    /// Whether a result had other bits than it should.
    pub differs: bool,
    /// Why the step did not finish.
    pub error: Option<String>,
}

impl Finding {
    pub fn new(summary: String, details: impl Serialize, differs: bool) -> Self {
        Self { summary, details: json!(details), differs, ..Self::default() }
    }

    pub fn unfinished(why: String) -> Self {
        Self { error: Some(why), ..Self::default() }
    }
}

impl Step {
    /// Its name in `--only` and in the report.
    pub fn key(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub fn applies_to(self, backend: &str) -> bool {
        match self {
            Self::Probe | Self::Cublaslt => backend.starts_with("cuda"),
            Self::Targets => backend.starts_with("cuda") || backend.starts_with("wgpu"),
            _ => true,
        }
    }

    /// `size` is that of the large cases and the benchmarks.
    pub fn run(self, device: &Device, size: usize) -> Result<Finding> {
        match self {
            Self::Conformance => conformance(device, &suite(false), "reference"),
            #[cfg(feature = "cuda")]
            Self::Cublaslt => super::cublaslt::compare(device, size),
            #[cfg(feature = "cuda")]
            Self::Probe => super::probe::compare(device),
            Self::Training => training(device, size),
            Self::LargeCases => {
                let chip = device.info().native_profile.unwrap_or(Accumulate::Hopper);
                conformance(device, &large_cases(size, chip), "cpu")
            }
            Self::Targets => targets(device, size),
            Self::Bench => benchmarks(device, size),
            _ => Err(Error::Option(format!("{} does not run on a device", self.key()))),
        }
    }
}

fn conformance(device: &Device, cases: &[Entry], oracle: &str) -> Result<Finding> {
    let devices = std::slice::from_ref(device);
    let failures = conform::failures(cases, &Device::open(oracle)?, devices, None)?.concat();
    let summary = match failures.len() {
        0 => format!("all {} cases match {oracle}", cases.len()),
        count => format!("{count} of {} cases DIFFER from {oracle}", cases.len()),
    };
    Ok(Finding::new(summary, Outcome::new(&failures, cases.len()), !failures.is_empty()))
}

/// Under the card's own profile, so that its tensor cores take part.
fn training(device: &Device, size: usize) -> Result<Finding> {
    let hidden = (size / 32).next_multiple_of(8).min(128);
    let settings = [
        ("accumulate", device.info().native_profile.unwrap_or(Accumulate::F32).to_string()),
        ("hidden", hidden.to_string()),
        ("layers", hidden.div_ceil(64).to_string()),
        ("sequence", hidden.min(64).to_string()),
        ("batch", hidden.div_ceil(16).to_string()),
    ];
    let config = Config::parse(&settings.map(|(name, value)| (name.into(), value)).into())?;
    let digest_on = |device: &Device| {
        let mut trainer = Trainer::new(device, config.clone(), Text::generated())?;
        (0..TRAINING_STEPS).try_for_each(|_| trainer.step().map(drop))?;
        Result::<_>::Ok(trainer.snapshot()?.digest())
    };
    let (digest, cpu_digest) = (digest_on(device)?, digest_on(&Device::open("cpu")?)?);
    let differs = digest != cpu_digest;
    let outcome = if differs { "DIFFERS from" } else { "matches" };
    Ok(Finding::new(
        format!("the digest after {TRAINING_STEPS} steps {outcome} cpu's"),
        Training { steps: TRAINING_STEPS, settings: config.settings(), digest, cpu_digest },
        differs,
    ))
}

/// A miss is no failure: the aims are for an H100.
fn targets(device: &Device, size: usize) -> Result<Finding> {
    let rows = bench::targets::rows(device, size)?;
    let met = Vec::from_iter(rows.iter().filter_map(|row| row.is_met()));
    let summary =
        format!("{} of {} aims met", met.iter().filter(|&&is_met| is_met).count(), met.len());
    let lines = rows.iter().map(ToString::to_string).collect();
    Ok(Finding { lines, ..Finding::new(summary, rows, false) })
}

fn benchmarks(device: &Device, size: usize) -> Result<Finding> {
    let timings = bench::timings(device, size, "")?;
    Ok(Finding::new(format!("{} kernels timed", timings.len()), timings, false))
}
