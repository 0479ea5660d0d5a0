//! Every call into the engine: without the GIL, and with its errors and warnings as Python's.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use samebits_backends::cuda::on_behalf_of;
use samebits_backends::float_mode;
use samebits_backends::fork::PerProcess;
use samebits_core::host::lock;
use samebits_engine::{Error, Result};

use crate::{caller, command};

thread_local! {
    /// Those of the call that this thread is in, if it is in one.
    static WARNINGS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}
/// Those of the engine's own threads. They are about the process, so the next call to end tells them.
static UNCLAIMED: PerProcess<Mutex<Vec<String>>> = PerProcess::unused();
/// Until then, a call need not ask which process it is in.
static HAS_HAD_UNCLAIMED: AtomicBool = AtomicBool::new(false);

pub fn collect_warnings() {
    struct Collector;
    impl log::Log for Collector {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.target().starts_with("samebits")
        }

        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                let warning = record.args().to_string();
                WARNINGS.with_borrow_mut(|warnings| match warnings {
                    Some(warnings) => warnings.push(warning),
                    None if command::is_running() => samebits::cli::warn(&warning),
                    None => {
                        HAS_HAD_UNCLAIMED.store(true, Ordering::Relaxed);
                        lock(UNCLAIMED.get()).push(warning);
                    }
                });
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Collector).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

fn kind_of(error: &Error) -> &'static str {
    match error {
        Error::File { cause, .. } => kind_of(cause),
        Error::Type(_) => "BadType",
        Error::OutOfMemory(_) => "OutOfMemory",
        Error::Io(_) => "FileError",
        Error::Unavailable(_) | Error::DeviceLost(_) | Error::Device(_) => "Error",
        _ => "BadValue",
    }
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let made = py
        .import("samebits._errors")
        .and_then(|errors| errors.call_method1(kind_of(error), (error.to_string(),)));
    made.map_or_else(std::convert::identity, PyErr::from_value)
}

pub fn run<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    run_for(py, usize::MAX, work)
}

/// For work on so many bytes of the host. A little is not worth letting go of the GIL.
pub fn run_for<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let callers = caller::callers(py)?;
    // A recipe's function may call the engine from inside a call.
    let outer = WARNINGS.replace(Some(Vec::new()));
    let work = || match callers {
        Some(callers) => on_behalf_of(callers, || float_mode::with_default(work)),
        None => float_mode::with_default(work),
    };
    let outcome = if bytes < 64 << 10 { work() } else { py.detach(work) };
    let mut warnings = WARNINGS.replace(outer).unwrap_or_default();
    caller::raised()?;
    if HAS_HAD_UNCLAIMED.load(Ordering::Relaxed) {
        warnings.append(&mut lock(UNCLAIMED.get()));
    }
    for warning in warnings {
        py.import("samebits._errors")?.call_method1("warn", (warning,))?;
    }
    outcome.map_err(|error| exception(py, &error))
}
