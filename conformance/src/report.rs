//! The JSON report of a conformance run, which the command and the web page share.

use std::collections::BTreeMap;

use samebits_engine::device::Internals;
use samebits_engine::{ARITHMETIC, Device};
use serde::Serialize;

use super::Failure;

/// The cases that one device failed, by name.
pub type Failures = Vec<(String, Failure)>;

/// Each kernel's form, by its name.
pub type Forms = BTreeMap<String, String>;

/// The whole report.
#[derive(Serialize)]
pub struct Report<'a> {
    version: u32,
    samebits: &'a str,
    arithmetic: u32,
    cases: usize,
    backends: Vec<Backend<'a>>,
    identical: bool,
}

#[derive(Serialize)]
struct Backend<'a> {
    name: &'a str,
    device: &'a str,
    kernels: Forms,
    #[serde(flatten)]
    outcome: Outcome<'a>,
}

/// One device's counts and failures.
#[derive(Serialize)]
pub struct Outcome<'a> {
    passed: usize,
    failed: usize,
    failures: Vec<FailedCase<'a>>,
}

#[derive(Serialize)]
struct FailedCase<'a> {
    case: &'a str,
    #[serde(flatten)]
    failure: &'a Failure,
}

impl<'a> Outcome<'a> {
    /// Of a device that has run so many cases.
    pub fn new(failures: &'a Failures, cases: usize) -> Self {
        let listed = failures.iter().map(|(case, failure)| FailedCase { case, failure });
        Self { passed: cases - failures.len(), failed: failures.len(), failures: listed.collect() }
    }
}

impl<'a> Report<'a> {
    /// For devices that have each run so many cases.
    pub async fn new(outcomes: &[(&'a Device, &'a Failures)], cases: usize) -> Self {
        let mut backends = Vec::new();
        for &(device, failures) in outcomes {
            let (info, outcome) = (device.info(), Outcome::new(failures, cases));
            // A device that was lost on the way has its failures to show.
            let kernels =
                Forms::from_iter(device.backend().kernel_forms().await.unwrap_or_default());
            backends.push(Backend {
                name: &info.name,
                device: &info.description,
                kernels,
                outcome,
            });
        }
        let identical = outcomes.iter().all(|(_, failures)| failures.is_empty());
        let samebits = env!("CARGO_PKG_VERSION");
        Self { version: 1, samebits, arithmetic: ARITHMETIC, cases, backends, identical }
    }
}
