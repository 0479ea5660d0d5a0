//! The child that does one task. It is this program with the same options, and it speaks in lines of
//! JSON, of which the last has an `answer` or an `error`.

use std::process::Command;
use std::time::Instant;

use clap::Args;
use samebits_core::{Error, Result};
use samebits_engine::Device;
use serde_json::{Value, json};

use super::process::{End, Process};
use super::steps::Step;
use super::{Options, trials};
use crate::cli::{Status, terminal};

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
        let mut command = Command::new(std::env::current_exe().map_err(End::NotStarted)?);
        command.arg("check").args(flags.into_iter().flatten()).args(std::env::args_os().skip(2));
        Process::start(&mut command).map(Worker)
    }

    /// Or else why there is none.
    pub fn answer(&self, deadline: Instant) -> Result<Value, String> {
        let message = self.start().and_then(|mut worker| worker.next_message(deadline));
        let mut message = message.map_err(|end| end.to_string())?;
        match message["error"].as_str() {
            Some(error) => Err(error.into()),
            None => Ok(message["answer"].take()),
        }
    }
}

pub(super) struct Worker(Process);

impl Worker {
    /// What a driver prints is passed over.
    pub fn next_message(&mut self, deadline: Instant) -> Result<Value, End> {
        loop {
            let line = self.0.next_line(deadline)?;
            if let Some(message) = line.split_once(MARK).and_then(|(_, json)| json.parse().ok()) {
                return Ok(message);
            }
        }
    }
}

const MARK: &str = "samebits-worker ";

pub(super) fn send(message: &Value) -> Result<()> {
    terminal::print(format!("{MARK}{message}"))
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
        (None, Err(error @ Error::Option(_))) => Ok(json!({ "bad_option": error.to_string() })),
        (None, Err(Error::Unavailable(why))) if samebits_engine::device::is_absent(name) => {
            Ok(json!({ "absent": why }))
        }
        (_, Err(error)) => Err(error.clone()),
        (None, Ok(device)) => {
            let info = device.info();
            Ok(
                json!({ "name": info.name, "device": info.description, "software_adapter": info.software_adapter }),
            )
        }
        (Some(Step::Kernels), Ok(device)) => trials::hold(device, task.worker_from),
        (Some(step), Ok(device)) => {
            step.run(device, options.size.on(device)).map(|found| found.to_answer())
        }
    };
    send(&match answer {
        Ok(answer) => json!({ "answer": answer }),
        Err(error) => json!({ "error": error.to_string() }),
    })?;
    Ok(Status::Done)
}
