//! `samebits check`. This process never calls a driver: each step runs in a child with a deadline, so a
//! crash or a hang ends only that step.

#[cfg(feature = "cuda")]
mod cublaslt;
mod process;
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
use serde_json::{Value, json};

use self::process::{End, Process};
use self::steps::{Finding, Step};
use self::worker::Task;
use super::bench::Size;
use super::{Status, terminal};

/// Keys may be added under the same version.
const REPORT_VERSION: u32 = 1;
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
fn plan(options: &Options, backends: &[String]) -> Vec<(Step, Option<usize>)> {
    let mut plan = Vec::new();
    for &step in Step::value_variants() {
        match step {
            _ if !options.only.is_empty() && !options.only.contains(&step) => {}
            Step::Tests => plan.extend((!options.tests.is_empty()).then_some((step, None))),
            _ => {
                let applies = |&index: &usize| step.applies_to(&backends[index]);
                plan.extend((0..backends.len()).filter(applies).map(|index| (step, Some(index))));
            }
        }
    }
    plan
}

/// The start of the report, and each backend that should have opened and did not, with the cause.
fn open(named: &[String]) -> Result<(Value, Vec<(String, String)>)> {
    let (mut backends, mut skipped, mut unopened) = (Vec::new(), json!({}), Vec::new());
    let defaults = ["cuda", "wgpu"].map(String::from);
    for name in if named.is_empty() { &defaults } else { named } {
        match Task::opening(name).answer(Instant::now() + TIME_TO_OPEN) {
            Err(why) => unopened.push((name.clone(), why)),
            Ok(answer) => match (answer["bad_option"].as_str(), answer["absent"].as_str()) {
                // The worker has worded the error, and this kind adds nothing to it.
                (Some(why), _) => return Err(Error::Malformed(why.into())),
                (_, Some(why)) if named.is_empty() => {
                    log::warn!("skipping {name}: {why}");
                    skipped[name] = json!(why);
                }
                (_, Some(why)) => unopened.push((name.clone(), why.into())),
                _ => backends.push(answer),
            },
        }
    }
    if backends.is_empty() {
        ensure!(
            !unopened.is_empty(),
            Unavailable,
            "there is neither a CUDA card nor a wgpu adapter to check"
        );
        let causes = Vec::from_iter(unopened.iter().map(|(name, why)| format!("{name}: {why}")));
        return Err(Error::Malformed(format!("no backend opens. {}", causes.join(". "))));
    }
    Ok((json!({ "backends": backends, "skipped": skipped, "unopened": {} }), unopened))
}

pub(super) fn run(options: &Options) -> Result<Status> {
    if options.task.is_given() {
        return worker::run(options);
    }
    let start = Instant::now();
    let limit = start + Duration::from_secs(options.time_limit.into());
    let (mut report, unopened) = open(&options.backends)?;
    let backends = report["backends"].as_array().into_iter().flatten();
    let names = Vec::from_iter(backends.filter_map(|it| it["name"].as_str().map(String::from)));
    let plan = plan(options, &names);
    ensure!(
        !plan.is_empty() || !unopened.is_empty(),
        Option,
        "--only leaves no step that applies here"
    );

    report["version"] = json!(REPORT_VERSION);
    report["samebits"] = json!(env!("CARGO_PKG_VERSION"));
    report["arithmetic"] = json!(samebits_engine::ARITHMETIC);
    report["threads"] = json!(rayon::current_num_threads());
    report["identical"] = json!(true);
    report["complete"] = json!(false);
    if options.tests.is_empty() {
        report["skipped"]["tests"] = json!("no command was given");
    }
    if !options.only.is_empty() {
        report["only"] = options.only.iter().map(|step| step.key()).collect();
    }
    let save = |report: &mut Value| {
        report["seconds"] = json!(start.elapsed().as_secs_f64());
        let text = format!("{report:#}\n");
        file::replace(&options.report, file::FileKind::CheckReport, [text.as_bytes()])
    };

    for (index, name) in names.iter().enumerate() {
        let backend = &report["backends"][index];
        let kind = if backend["software_adapter"] == true { ", which is no real GPU" } else { "" };
        let device = backend["device"].as_str().unwrap_or_default();
        terminal::print(format!("{name} is {device}{kind}"))?;
    }
    let mut unfinished = Vec::new();
    for (name, why) in unopened {
        terminal::print(format!("{name}, opening: UNFINISHED: {why}"))?;
        report["unopened"][&name] = json!(why);
        unfinished.push(format!("{name}, opening"));
    }
    for (index, &(step, backend)) in plan.iter().enumerate() {
        let name = backend.map(|index| &*names[index]);
        let title = name.map_or(step.key(), |name| format!("{name}, {}", step.key()));
        report["unfinished"] = json!(unfinished.first().unwrap_or(&title));
        save(&mut report)?;

        // A step that hangs leaves time for the others.
        let (now, is_last) = (Instant::now(), index + 1 == plan.len());
        let left = limit.saturating_duration_since(now);
        let deadline = now + if is_last { left } else { left * 2 / 3 };
        let Finding { summary, mut details, differs, error } = match name {
            None => run_tests(&options.tests, deadline),
            Some(name) if step == Step::Kernels => trials::supervise(name, deadline),
            Some(name) => Finding::from_answer(Task::step(step, name).answer(deadline)),
        };
        if let Some(error) = &error {
            details["error"] = json!(error);
            unfinished.push(title.clone());
        }
        let summary = error.map_or(summary, |error| format!("UNFINISHED: {error}"));
        terminal::print(format!("{title}: {summary} ({:.0} s)", now.elapsed().as_secs_f64()))?;
        report["identical"] = json!(report["identical"] == true && !differs);
        report["step_seconds"][&title] = json!(now.elapsed().as_secs_f64());
        match backend {
            Some(index) => report["backends"][index][step.key()] = details,
            None => report[step.key()] = details,
        }
    }
    report["unfinished"] = json!(unfinished.first());
    report["complete"] = json!(unfinished.is_empty());
    save(&mut report)?;
    terminal::print(format!("report: {}", options.report.display()))?;
    let is_identical = report["identical"] == true;
    ensure!(
        unfinished.is_empty() || !is_identical,
        Device,
        "these steps did not finish: {}",
        unfinished.join("; ")
    );
    Ok(Status::of_comparison(is_identical))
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
    let command = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
    let last = output.last().map_or("", String::as_str);
    Finding {
        summary: format!("{}: {last}", if status == Some(0) { "passed" } else { "FAILED" }),
        details: json!({ "command": command, "passed": status == Some(0), "output": output }),
        differs: status == Some(1),
        error: (!matches!(status, Some(0 | 1))).then(|| end.to_string()),
    }
}
