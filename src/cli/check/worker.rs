//! The child that does one task. It is this program with the same options, and it speaks in lines of
//! JSON, of which the last has an `answer` or an `error`.

use std::process::Command;
use std::time::Instant;

use clap::Args;
use samebits_core::{Error, Result, ensure};
use serde_json::{Value, json};

use super::process::{End, Process};
use super::steps::Step;
use super::{Options, trials};
use crate::Device;
use crate::cli::{Status, terminal};

#[derive(Args, Default)]
pub(super) struct Task {
    /// Open the backends, and describe them
    #[arg(long, hide = true)]
    worker_opens: bool,
    #[arg(long, hide = true, requires = "worker_backend")]
    worker_step: Option<Step>,
    #[arg(long, hide = true)]
    worker_backend: Option<String>,
    /// The trial to go on from, after a crash
    #[arg(long, hide = true)]
    pub worker_from: Option<usize>,
}

impl Task {
    pub fn opening() -> Self {
        Self { worker_opens: true, ..Self::default() }
    }

    pub fn step(step: Step, backend: &str) -> Self {
        Self { worker_step: Some(step), worker_backend: Some(backend.into()), ..Self::default() }
    }

    pub fn is_given(&self) -> bool {
        self.worker_opens || self.worker_step.is_some()
    }

    pub fn start(&self) -> Result<Worker, End> {
        let flags = [
            self.worker_opens.then(|| "--worker-opens".into()),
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
    // They are dropped after the answer is sent, since that waits for their work.
    let (task, mut devices) = (&options.task, Vec::new());
    let answer = match task.worker_step.zip(task.worker_backend.as_ref()) {
        None => open(&options.backends, &mut devices),
        Some((step, name)) => Device::open(name).and_then(|device| {
            devices.push(device.clone());
            match step {
                Step::Kernels => trials::hold(&device, task.worker_from),
                _ => step.run(&device, options.size.on(&device)).map(|found| found.to_answer()),
            }
        }),
    };
    send(&match answer {
        Ok(answer) => json!({ "answer": answer }),
        Err(error) => json!({ "error": error.to_string() }),
    })?;
    Ok(Status::Done)
}

/// The start of the report: the backends, and why each default one is missing.
fn open(names: &[String], devices: &mut Vec<Device>) -> Result<Value> {
    let mut skipped = json!({});
    for name in names {
        devices.push(Device::open(name)?);
    }
    for name in ["cuda", "wgpu"].into_iter().filter(|_| names.is_empty()) {
        match Device::open(name) {
            // A GPU that is there but does not open must not pass for one that was checked.
            Err(Error::Unavailable(why)) if !Device::names().iter().any(|found| found == name) => {
                log::warn!("skipping {name}: {why}");
                skipped[name] = json!(why);
            }
            opened => devices.push(opened?),
        }
    }
    ensure!(
        !devices.is_empty(),
        Unavailable,
        "there is neither a CUDA card nor a wgpu adapter to check"
    );
    let backends = devices.iter().map(Device::info).map(|info| {
        json!({ "name": info.name, "device": info.description, "software_adapter": info.software_adapter })
    });
    Ok(json!({ "backends": backends.collect::<Vec<_>>(), "skipped": skipped }))
}
