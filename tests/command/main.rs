//! The tests that also run the `samebits` command.

#[path = "../common/mod.rs"]
mod common;

mod checkpoints;
#[cfg(feature = "wgpu")]
mod cli;
mod debug;
mod diff;
mod export;
#[cfg(unix)]
mod judge;
mod release;
mod training;
