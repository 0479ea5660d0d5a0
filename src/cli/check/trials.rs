//! The step that tries every kernel. A worker names each trial before it holds it. So if the worker dies,
//! that kernel is refused, and another worker goes on with the next.

use std::time::{Duration, Instant};

use samebits_backends::retrial::{self, Refusal};
use samebits_conformance::report::forms_as_json;
use samebits_core::Result;
use samebits_engine::Device;
use samebits_engine::device::Internals;
use serde_json::{Value, json};

use super::process::End;
use super::steps::{Finding, Step};
use super::worker::{Task, send};
use crate::cli::terminal;

const TIME_PER_TRIAL: Duration = Duration::from_secs(40);

fn as_json(refusal: Refusal) -> Value {
    let inputs: Value = refusal.inputs.into_iter().collect();
    json!({ "kernel": refusal.kernel, "reason": refusal.reason, "inputs": inputs })
}

/// The worker's side. Its answer is the kernels' forms.
pub(super) fn hold(device: &Device, from: Option<usize>) -> Result<Value> {
    #[cfg(feature = "cuda")]
    if let (Some(cuda), None) = (device.backend_as::<samebits_backends::cuda::Cuda>(), from) {
        cuda.compile_all();
    }
    for trial in retrial::all(device.backend()).into_iter().skip(from.unwrap_or(0)) {
        send(&json!({ "trial": trial.kernel }))?;
        send(&json!({ "refused": Vec::from_iter((trial.hold)()?.into_iter().map(as_json)) }))?;
    }
    // Finding the forms would hold again the trial that ended an earlier worker.
    Ok(forms_as_json(&if from.is_none() { device.kernel_forms()? } else { Vec::new() }))
}

#[derive(Default)]
struct Record {
    tried: usize,
    refused: Vec<Value>,
    /// The trial that has started and not ended.
    current: Option<String>,
}

impl Record {
    /// Follows a worker to its answer, or else says how it ended.
    fn follow(&mut self, task: &Task, deadline: Instant) -> Result<Value, String> {
        let mut worker = task.start().map_err(|end| end.to_string())?;
        loop {
            let for_trial = self.current.as_ref().map(|_| Instant::now() + TIME_PER_TRIAL);
            let until = for_trial.map_or(deadline, |until| until.min(deadline));
            let mut message = worker.next_message(until).map_err(|end| match end {
                End::Late if until < deadline => format!("it hung for {TIME_PER_TRIAL:?}"),
                end => end.to_string(),
            })?;
            if let Some(kernel) = message["trial"].as_str() {
                self.current = Some(kernel.into());
            } else if let Some(refused) = message["refused"].as_array() {
                self.end_trial(refused.clone());
            } else if let Some(error) = message["error"].as_str() {
                return Err(error.into());
            } else {
                return Ok(message["answer"].take());
            }
        }
    }

    fn end_trial(&mut self, refused: Vec<Value>) {
        for refusal in &refused {
            let [kernel, reason] = ["kernel", "reason"].map(|key| refusal[key].as_str());
            // A failure to print shows when the step's own line is printed.
            let _ = terminal::print(format!(
                "REFUSED {}: {}",
                kernel.unwrap_or_default(),
                reason.unwrap_or_default()
            ));
        }
        self.refused.extend(refused);
        (self.tried, self.current) = (self.tried + 1, None);
    }
}

pub(super) fn supervise(backend: &str, deadline: Instant) -> Finding {
    let (mut record, mut task) = (Record::default(), Task::step(Step::Kernels, backend));
    let forms = loop {
        let why = match record.follow(&task, deadline) {
            Err(why) if Instant::now() < deadline => why,
            outcome => break outcome,
        };
        match record.current.take() {
            Some(kernel) => record.end_trial(vec![as_json(Refusal::new(&kernel, why))]),
            // The compiler may have crashed, and the next worker compiles one kernel at a time.
            None if task.worker_from.is_none() && record.tried == 0 => {}
            None => break Err(why),
        }
        task.worker_from = Some(record.tried);
    };
    let Record { tried, refused, .. } = record;
    Finding {
        summary: match refused.len() {
            0 => format!("all {tried} trials passed"),
            count => format!("{count} REFUSED in {tried} trials"),
        },
        differs: !refused.is_empty(),
        details: json!({ "forms": forms.as_ref().ok(), "tried": tried, "refused": refused }),
        error: forms.err(),
    }
}
