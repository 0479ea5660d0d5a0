//! The step that tries every kernel. A worker names each trial before it holds it. So if the worker dies,
//! that kernel is refused, and another worker goes on with the next.

use std::time::{Duration, Instant};

use samebits_backends::retrial;
use samebits_conformance::report::Forms;
use samebits_core::Result;
use samebits_engine::Device;
use samebits_engine::device::Internals;

use super::process::End;
use super::report::{Kernels, Refusal};
use super::steps::{Finding, Step};
use super::worker::{Message, Task, send};
use crate::cli::terminal;

const TIME_PER_TRIAL: Duration = Duration::from_secs(40);

fn for_report(retrial::Refusal { kernel, reason, inputs }: retrial::Refusal) -> Refusal {
    let inputs = inputs.into_iter().map(|(name, bits)| (name.into(), bits)).collect();
    Refusal { kernel, reason, inputs }
}

/// The worker's side. Its answer is the kernels' forms.
pub(super) fn hold(device: &Device, from: Option<usize>) -> Result<Forms> {
    #[cfg(feature = "cuda")]
    if let (Some(cuda), None) = (device.backend_as::<samebits_backends::cuda::Cuda>(), from) {
        cuda.compile_all();
    }
    for trial in retrial::all(device.backend()).into_iter().skip(from.unwrap_or(0)) {
        send(&Message::Trial(trial.kernel))?;
        send(&Message::Refused((trial.hold)()?.into_iter().map(for_report).collect()))?;
    }
    // Finding the forms would hold again the trial that ended an earlier worker.
    Ok(Forms::from_iter(if from.is_none() { device.kernel_forms()? } else { Vec::new() }))
}

#[derive(Default)]
struct Record {
    tried: usize,
    refused: Vec<Refusal>,
    /// The trial that has started and not ended.
    current: Option<String>,
}

impl Record {
    /// Follows a worker to its answer, or else says how it ended.
    fn follow(&mut self, task: &Task, deadline: Instant) -> Result<Forms, String> {
        let mut worker = task.start().map_err(|end| end.to_string())?;
        loop {
            let for_trial = self.current.as_ref().map(|_| Instant::now() + TIME_PER_TRIAL);
            let until = for_trial.map_or(deadline, |until| until.min(deadline));
            let message = worker.next_message(until).map_err(|end| match end {
                End::Late if until < deadline => format!("it hung for {TIME_PER_TRIAL:?}"),
                end => end.to_string(),
            })?;
            match message {
                Message::Trial(kernel) => self.current = Some(kernel),
                Message::Refused(refused) => self.end_trial(refused),
                Message::Answer(forms) => return Ok(forms),
                Message::Error(error) => return Err(error),
            }
        }
    }

    fn end_trial(&mut self, refused: Vec<Refusal>) {
        for Refusal { kernel, reason, .. } in &refused {
            // A failure to print shows when the step's own line is printed.
            let _ = terminal::print(format!("REFUSED {kernel}: {reason}"));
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
            Some(kernel) => {
                record.end_trial(vec![Refusal { kernel, reason: why, inputs: [].into() }])
            }
            // The compiler may have crashed, and the next worker compiles one kernel at a time.
            None if task.worker_from.is_none() && record.tried == 0 => {}
            None => break Err(why),
        }
        task.worker_from = Some(record.tried);
    };
    let Record { tried, refused, .. } = record;
    let summary = match refused.len() {
        0 => format!("all {tried} trials passed"),
        count => format!("{count} REFUSED in {tried} trials"),
    };
    let (differs, error) = (!refused.is_empty(), forms.clone().err());
    Finding {
        error,
        ..Finding::new(summary, Kernels { forms: forms.ok(), tried, refused }, differs)
    }
}
