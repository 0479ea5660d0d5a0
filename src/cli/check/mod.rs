//! `samebits check`. This process never calls a driver: each step runs in a child with a deadline, so a
//! crash or a hang ends only that step.

#[cfg(feature = "cuda")]
mod cublaslt;
#[cfg(feature = "cuda")]
mod probe;
mod process;
mod report;
mod steps;
mod trials;
mod worker;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use samebits_core::{Error, Result, ensure};
use samebits_engine::file;
use serde_json::json;

use self::process::{End, Process};
use self::report::{Backend, Report, Tests};
use self::steps::{Finding, Step};
use self::worker::{Opening, Task};
use super::bench::Size;
use super::{Status, terminal};

const TIME_TO_OPEN: Duration = Duration::from_secs(60);
/// The report keeps the end of what the tests print.
const TEST_LINES: usize = 300;

#[derive(Args)]
pub(super) struct Options {
    /// A backend to check; may be repeated [default: cuda and wgpu, where they are found]
    #[arg(long = "backend", value_name = "B")]
    backends: Vec<String>,
    /// Where the report goes
    #[arg(long, value_name = "FILE", default_value = "samebits-check.json")]
    report: PathBuf,
    #[command(flatten)]
    size: Size,
    /// Stop after this long, and report what is done
    #[arg(long, value_name = "SECONDS", default_value_t = 510)]
    time_limit: u32,
    /// Run only this step; may be repeated
    #[arg(long, value_name = "STEP")]
    only: Vec<Step>,
    /// A command to run as the step `tests`, such as pytest
    #[arg(last = true, value_name = "TESTS")]
    tests: Vec<OsString>,
    #[command(flatten)]
    task: Task,
}

/// The steps in order, each with the index of its backend.
fn plan(options: &Options, backends: &[Backend]) -> Vec<(Step, Option<usize>)> {
    let mut plan = Vec::new();
    for &step in Step::value_variants() {
        match step {
            _ if !options.only.is_empty() && !options.only.contains(&step) => {}
            Step::Tests => plan.extend((!options.tests.is_empty()).then_some((step, None))),
            _ => {
                let applies = |&index: &usize| step.applies_to(&backends[index].name);
                plan.extend((0..backends.len()).filter(applies).map(|index| (step, Some(index))));
            }
        }
    }
    plan
}

/// The start of the report.
fn open(named: &[String]) -> Result<Report> {
    let mut report = Report {
        version: report::VERSION,
        samebits: env!("CARGO_PKG_VERSION"),
        arithmetic: samebits_engine::ARITHMETIC,
        threads: rayon::current_num_threads(),
        identical: true,
        ..Report::default()
    };
    let defaults = ["cuda", "wgpu"].map(String::from);
    for name in if named.is_empty() { &defaults } else { named } {
        match Task::opening(name).answer(Instant::now() + TIME_TO_OPEN) {
            Ok(Opening::Opened(backend)) => report.backends.push(backend),
            // The worker has worded the error, and this kind adds nothing to it.
            Ok(Opening::BadOption(why)) => return Err(Error::Malformed(why)),
            Ok(Opening::Absent(why)) if named.is_empty() => {
                log::warn!("skipping {name}: {why}");
                report.skipped.insert(name.clone(), why);
            }
            Ok(Opening::Absent(why)) | Err(why) => drop(report.unopened.insert(name.clone(), why)),
        }
    }
    if report.backends.is_empty() {
        let causes =
            Vec::from_iter(report.unopened.iter().map(|(name, why)| format!("{name}: {why}")));
        ensure!(
            !causes.is_empty(),
            Unavailable,
            "there is neither a CUDA card nor a wgpu adapter to check"
        );
        return Err(Error::Malformed(format!("no backend opens. {}", causes.join(". "))));
    }
    Ok(report)
}

pub(super) fn run(options: &Options) -> Result<Status> {
    if options.task.is_given() {
        return worker::run(options);
    }
    let start = Instant::now();
    let limit = start + Duration::from_secs(options.time_limit.into());
    let mut report = open(&options.backends)?;
    let plan = plan(options, &report.backends);
    ensure!(
        !plan.is_empty() || !report.unopened.is_empty(),
        Option,
        "--only leaves no step that applies here"
    );

    if options.tests.is_empty() {
        report.skipped.insert(Step::Tests.key(), "no command was given".into());
    }
    report.only = options.only.iter().map(|step| step.key()).collect();
    let save = |report: &mut Report| {
        report.seconds = start.elapsed().as_secs_f64();
        let text = format!("{:#}\n", json!(report));
        file::replace(&options.report, file::FileKind::CheckReport, [text.as_bytes()])
    };

    for Backend { name, device, software_adapter, .. } in &report.backends {
        let kind = if *software_adapter { ", which is no real GPU" } else { "" };
        terminal::print(format!("{name} is {device}{kind}"))?;
    }
    let mut unfinished = Vec::new();
    for (name, why) in &report.unopened {
        terminal::print(format!("{name}, opening: UNFINISHED: {why}"))?;
        unfinished.push(format!("{name}, opening"));
    }
    for (index, &(step, backend)) in plan.iter().enumerate() {
        let name = backend.map(|index| report.backends[index].name.clone());
        let title = name.as_ref().map_or(step.key(), |name| format!("{name}, {}", step.key()));
        report.unfinished = Some(unfinished.first().unwrap_or(&title).clone());
        save(&mut report)?;

        // A step that hangs leaves time for the others.
        let (now, is_last) = (Instant::now(), index + 1 == plan.len());
        let left = limit.saturating_duration_since(now);
        let deadline = now + if is_last { left } else { left * 2 / 3 };
        let Finding { summary, lines, mut details, differs, error } = match &name {
            None => run_tests(&options.tests, deadline),
            Some(name) if step == Step::Kernels => trials::supervise(name, deadline),
            Some(name) => {
                Task::step(step, name).answer(deadline).unwrap_or_else(Finding::unfinished)
            }
        };
        if let Some(error) = &error {
            details["error"] = json!(error);
            unfinished.push(title.clone());
        }
        let summary = error.map_or(summary, |error| format!("UNFINISHED: {error}"));
        terminal::print(format!("{title}: {summary} ({:.0} s)", now.elapsed().as_secs_f64()))?;
        lines.iter().try_for_each(|line| terminal::print(format!("  {line}")))?;
        report.identical &= !differs;
        report.step_seconds.insert(title, now.elapsed().as_secs_f64());
        let steps = backend.map_or(&mut report.steps, |index| &mut report.backends[index].steps);
        steps.insert(step.key(), details);
    }
    (report.unfinished, report.complete) = (unfinished.first().cloned(), unfinished.is_empty());
    save(&mut report)?;
    terminal::print(format!("report: {}", options.report.display()))?;
    ensure!(
        report.complete || !report.identical,
        Device,
        "these steps did not finish: {}",
        unfinished.join("; ")
    );
    Ok(Status::of_comparison(report.identical))
}

/// As with pytest and with `samebits`, 1 means that a test failed, and a higher status that they did not
/// all run.
fn run_tests(words: &[OsString], deadline: Instant) -> Finding {
    let mut lines = Vec::new();
    let end = match Process::start(Command::new(&words[0]).args(&words[1..])) {
        Err(end) => end,
        Ok(mut process) => loop {
            match process.next_line(deadline) {
                Ok(line) => lines.push(line),
                Err(end) => break end,
            }
        },
    };
    let status = if let End::Exited(status) = end { status.code() } else { None };
    let output = &lines[lines.len().saturating_sub(TEST_LINES)..];
    let command = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into()));
    let last = output.last().map_or("", String::as_str);
    Finding {
        summary: format!("{}: {last}", if status == Some(0) { "passed" } else { "FAILED" }),
        lines: Vec::new(),
        details: json!(Tests { command, passed: status == Some(0), output }),
        differs: status == Some(1),
        error: (!matches!(status, Some(0 | 1))).then(|| end.to_string()),
    }
}
