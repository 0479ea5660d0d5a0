//! The C interface of `libcuda.so`.
//!
//! Work is done during the call that queues it, on the caller's thread. Streams and events only say
//! what it is ordered after, which is checked. Handles are numbers that are never reused, which makes
//! a stale one an error.
//!
//! # Safety
//!
//! Every pointer that an entry point takes must be what the CUDA driver API says it is. Null is
//! refused where the driver refuses it.
#![allow(non_snake_case)]

mod capture;
mod context;
mod device;
mod graph;
mod launch;
mod memory;
mod module;
mod order;
mod status;
mod stream;
mod tensor_map;
mod timeline;
mod transfer;
mod work;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

pub use context::{Context, current, new_handle};
pub use launch::log;
pub use memory::{Span, span};
pub use work::run_uncaptured;

use crate::config::Config;
use status::{Outcome, Status};

pub type Handle = usize;

pub struct Driver {
    pub config: Config,
    /// The primary context of each device.
    contexts: Vec<Context>,
}

static DRIVER: OnceLock<Outcome<Driver>> = OnceLock::new();

pub fn driver() -> Outcome<&'static Driver> {
    DRIVER.get().and_then(|driver| driver.as_ref().ok()).ok_or(Status::NotInitialized)
}

/// Writes one whole line, so that threads do not interleave.
pub fn complain(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("emulated CUDA: {message}\n").as_bytes());
}

/// Refuses a call that breaks a documented rule, and says which.
fn ensure(holds: bool, rule: impl std::fmt::Display) -> Outcome {
    if holds { Ok(()) } else { Err(Status::InvalidValue.because(rule)) }
}

/// The body of an entry point. No panic leaves it.
fn entry(body: impl FnOnce() -> Outcome) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Status::Unknown));
    outcome.map_or_else(|status| status as u32, |()| 0)
}

/// Where an entry point writes a result. C's null pointer is `None`.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn give<T>(out: Out<T>, value: T) -> Outcome {
    out.ok_or_else(|| Status::InvalidValue.because("a result pointer is null"))?.write(value);
    Ok(())
}

fn configuration() -> Outcome<Config> {
    Config::from_environment().map_err(|reason| Status::InvalidValue.because(reason))
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    let start = || {
        let config = configuration()?;
        let contexts: Vec<_> =
            config.chips.iter().map(|chip| Context::new(chip, &config)).collect();
        if contexts.is_empty() { Err(Status::NoDevice) } else { Ok(Driver { config, contexts }) }
    };
    entry(|| {
        ensure(flags == 0, "cuInit takes no flags")?;
        DRIVER.get_or_init(start).as_ref().map(drop).map_err(|&status| status)
    })
}

/// Works before `cuInit`, as the real one does.
#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> u32 {
    entry(|| match driver() {
        Ok(driver) => give(version, driver.config.driver_version),
        Err(_) => give(version, configuration()?.driver_version),
    })
}

/// NVRTC asks for the driver's private cache through this, and crashes if the symbol is missing.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(table: Out<usize>, _id: *const u8) -> u32 {
    entry(|| give(table, 0).and(Err(Status::NotSupported)))
}
