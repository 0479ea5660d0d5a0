//! Debug sessions: statistics, fake quantization and switches, chosen by a YAML file.

mod config;
mod inspect;
pub mod log;
mod names;
mod probe;
mod session;
mod tally;

pub(crate) use self::names::{Gemm, Subject};
pub(crate) use self::probe::{LayerName, Probe};
pub use self::session::{Session, SessionInternals, SessionOptions};
