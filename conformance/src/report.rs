//! The JSON report of a conformance run, which the command and the web page share.

use samebits_engine::Device;
use samebits_engine::device::Internals;
use serde_json::{Map, Value, json};

use super::Failure;

/// The cases that one device failed, by name.
pub type Failures = Vec<(String, Failure)>;

/// Each kernel's form, by its name.
pub fn forms_as_json(forms: &[(String, String)]) -> Value {
    Value::Object(
        forms.iter().map(|(kernel, form)| (kernel.clone(), json!(form))).collect::<Map<_, _>>(),
    )
}

/// One device's counts and failures.
pub fn outcome_as_json(failures: &Failures, cases: usize) -> Value {
    let listed = failures.iter().map(|(name, Failure { op, options, cause })| {
        json!({ "case": name, "op": op, "options": options, "cause": cause })
    });
    json!({ "passed": cases - failures.len(), "failed": failures.len(), "failures": listed.collect::<Vec<_>>() })
}

/// The whole report, for devices that have each run so many cases.
pub async fn as_json(outcomes: &[(&Device, &Failures)], cases: usize) -> Value {
    let mut backends = Vec::new();
    for (device, failures) in outcomes {
        let mut backend = outcome_as_json(failures, cases);
        backend["name"] = json!(device.info().name);
        backend["device"] = json!(device.info().description);
        // A device that was lost on the way has its failures to show.
        backend["kernels"] =
            forms_as_json(&device.backend().kernel_forms().await.unwrap_or_default());
        backends.push(backend);
    }
    let identical = outcomes.iter().all(|(_, failures)| failures.is_empty());
    let release = env!("CARGO_PKG_VERSION");
    json!({ "version": 1, "samebits": release, "arithmetic": samebits_engine::ARITHMETIC, "cases": cases, "backends": backends, "identical": identical })
}
