//! The report of `samebits check`. Keys may be added under the same version.

use std::collections::BTreeMap;

use samebits_conformance::report::Forms;
use samebits_engine::Device;
use samebits_engine::file::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) const VERSION: u32 = 1;

#[derive(Default, Serialize)]
pub(super) struct Report {
    pub version: u32,
    pub samebits: &'static str,
    pub arithmetic: u32,
    pub threads: usize,
    pub identical: bool,
    pub complete: bool,
    pub unfinished: Option<String>,
    pub skipped: BTreeMap<String, String>,
    pub unopened: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub only: Vec<String>,
    pub backends: Vec<Backend>,
    /// The details of each step that has no backend.
    #[serde(flatten)]
    pub steps: BTreeMap<String, Value>,
    pub seconds: f64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub step_seconds: BTreeMap<String, f64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Backend {
    pub name: String,
    pub device: String,
    pub software_adapter: bool,
    /// The details of each step, as its worker sent them.
    #[serde(flatten)]
    pub steps: BTreeMap<String, Value>,
}

impl Backend {
    pub fn new(device: &Device) -> Self {
        let (info, steps) = (device.info().clone(), BTreeMap::new());
        let software_adapter = info.software_adapter;
        Self { name: info.name, device: info.description, software_adapter, steps }
    }
}

#[derive(Serialize)]
pub(super) struct Kernels {
    pub forms: Option<Forms>,
    pub tried: usize,
    pub refused: Vec<Refusal>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Refusal {
    pub kernel: String,
    pub reason: String,
    pub inputs: BTreeMap<String, Vec<u32>>,
}

#[derive(Serialize)]
pub(super) struct Training {
    pub steps: usize,
    pub settings: Metadata,
    pub digest: String,
    pub cpu_digest: String,
}

#[derive(Serialize)]
pub(super) struct Tests<'a> {
    pub command: Vec<String>,
    pub passed: bool,
    pub output: &'a [String],
}
