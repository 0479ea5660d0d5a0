//! The `samebits` command, in Python's process.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;

use samebits_backends::float_mode;

/// As Rust's runtime ends a program. Python would give 1, which says that a comparison differs.
const PANICKED: u8 = 101;

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

pub fn is_running() -> bool {
    IS_RUNNING.load(Ordering::Relaxed)
}

/// Gives the exit status. `program` with its `first` arguments starts the command in another process.
#[pyfunction]
pub fn run_command(
    py: Python<'_>,
    program: OsString,
    first: Vec<OsString>,
    mut arguments: Vec<OsString>,
) -> u8 {
    IS_RUNNING.store(true, Ordering::Relaxed);
    arguments.insert(0, "samebits".into());
    let run = || float_mode::with_default(|| samebits::cli::run(Some((program, first)), arguments));
    py.detach(|| std::panic::catch_unwind(run).unwrap_or(PANICKED))
}
