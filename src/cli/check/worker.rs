//! The child that does one task. It is this program with the same options, and it speaks in lines of JSON.

use std::time::Instant;

use clap::Args;
use samebits_core::{Error, Result};
use samebits_engine::Device;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::process::{End, Process};
use super::report::{Backend, Refusal};
use super::steps::Step;
use super::{Options, trials};
use crate::cli::{Status, again, terminal};

/// The last is an answer or an error.
#[derive(Serialize, Deserialize)]
pub(super) enum Message<T = Value> {
    /// This kernel's trial starts.
    Trial(String),
    /// It has ended.
    Refused(Vec<Refusal>),
    Answer(T),
    Error(String),
}

/// The answer to [`Task::opening`].
#[derive(Serialize, Deserialize)]
pub(super) enum Opening {
    Opened(Backend),
    Absent(String),
    BadOption(String),
}

#[derive(Args, Default)]
pub(super) struct Task {
    #[arg(long, hide = true, requires = "worker_backend")]
    worker_step: Option<Step>,
    /// Without a step, it is opened and described
    #[arg(long, hide = true)]
    worker_backend: Option<String>,
    /// The trial to go on from, after a crash
    #[arg(long, hide = true)]
    pub worker_from: Option<usize>,
}

impl Task {
    pub fn opening(backend: &str) -> Self {
        Self { worker_backend: Some(backend.into()), ..Self::default() }
    }

    pub fn step(step: Step, backend: &str) -> Self {
        Self { worker_step: Some(step), worker_backend: Some(backend.into()), ..Self::default() }
    }

    pub fn is_given(&self) -> bool {
        self.worker_backend.is_some()
    }

    pub fn start(&self) -> Result<Worker, End> {
        let flags = [
            self.worker_step.map(|step| format!("--worker-step={}", step.key())),
            self.worker_backend.as_ref().map(|name| format!("--worker-backend={name}")),
            self.worker_from.map(|from| format!("--worker-from={from}")),
        ];
        let mut command = again(flags.into_iter().flatten()).map_err(End::NotStarted)?;
        Process::start(&mut command).map(Worker)
    }

    /// Or else why there is none.
    pub fn answer<T: DeserializeOwned>(&self, deadline: Instant) -> Result<T, String> {
        let message = self.start().and_then(|mut worker| worker.next_message(deadline));
        match message.map_err(|end| end.to_string())? {
            Message::Answer(answer) => Ok(answer),
            Message::Error(error) => Err(error),
            _ => Err("its process held a trial instead".into()),
        }
    }
}

pub(super) struct Worker(Process);

impl Worker {
    /// What a driver prints is passed over.
    pub fn next_message<T: DeserializeOwned>(
        &mut self,
        deadline: Instant,
    ) -> Result<Message<T>, End> {
        loop {
            let line = self.0.next_line(deadline)?;
            if let Some(Ok(message)) = line.split_once(MARK).map(|(_, it)| serde_json::from_str(it))
            {
                return Ok(message);
            }
        }
    }
}

const MARK: &str = "samebits-worker ";

pub(super) fn send(message: &Message) -> Result<()> {
    terminal::print(format!("{MARK}{}", json!(message)))
}

pub(super) fn run(options: &Options) -> Result<Status> {
    // A worker that hangs must not outlive a check that was killed.
    std::thread::Builder::new().spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(Status::Interrupted as i32)
    })?;
    let (task, name) = (&options.task, options.task.worker_backend.as_deref().unwrap_or_default());
    // It is dropped after the answer is sent, since that waits for its work.
    let opened = Device::open(name);
    let answer = match (task.worker_step, &opened) {
        (None, Err(error @ Error::Option(_))) => Ok(json!(Opening::BadOption(error.to_string()))),
        (None, Err(Error::Unavailable(why))) if samebits_engine::device::is_absent(name) => {
            Ok(json!(Opening::Absent(why.clone())))
        }
        (_, Err(error)) => Err(error.clone()),
        (None, Ok(device)) => Ok(json!(Opening::Opened(Backend::new(device)))),
        (Some(Step::Kernels), Ok(device)) => {
            trials::hold(device, task.worker_from).map(|it| json!(it))
        }
        (Some(step), Ok(device)) => step.run(device, options.size.on(device)).map(|it| json!(it)),
    };
    send(&answer.map_or_else(|error| Message::Error(error.to_string()), Message::Answer))?;
    Ok(Status::Done)
}
