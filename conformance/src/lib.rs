//! The conformance suite: one list of cases, run on any backend and compared with the reference
//! byte for byte.
//!
//! This crate is internal. `samebits conform` runs it.

pub mod case;
mod cases;
pub mod data;
pub mod demo;
pub mod judge;
pub mod report;

use std::fmt;

use samebits_core::{Error, Random, Result};
use samebits_engine::Device;
use samebits_engine::device::Internals;
use samebits_engine::file::{Difference, Elements, Tensors};

pub use self::cases::{large_cases, random_case, suite};
use crate::case::Case;

/// A case of the suite. It is built when it is needed, from a seed that its name decides.
pub struct Entry {
    /// Unique, and fit for a file name.
    pub name: String,
    build: Box<dyn Fn(&mut Random) -> Case>,
}

impl Entry {
    /// The case.
    pub fn build(&self) -> Case {
        let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
        (self.build)(&mut Random::new(self.name.bytes().fold(0xCBF2_9CE4_8422_2325, fnv)))
    }
}

/// Not a power of two, so that offsets get tested too.
const GUARD_BYTES: usize = 24;

async fn run_between(guard_bytes: usize, case: &Case, device: &Device) -> Result<Tensors> {
    case.run(&device.guarded(guard_bytes)).await
}

/// Runs a case with guard bytes round every tensor, and with poison in every output.
pub async fn run_guarded(case: &Case, device: &Device) -> Result<Tensors> {
    run_between(GUARD_BYTES, case, device).await
}

/// The oracle's answer, which may be a fault that a kernel records. Any other error is the run's.
pub async fn expect(case: &Case, oracle: &Device) -> Result<Result<Tensors>> {
    match run_guarded(case, oracle).await {
        answer @ (Ok(_)
        | Err(
            Error::TargetOutOfRange { .. }
            | Error::IndexOutOfRange { .. }
            | Error::Log2ScaleOutOfRange(_),
        )) => Ok(answer),
        Err(error) => Err(error),
    }
}

/// Runs a case guarded, and compares the answer. Where alignment decides which paths the kernels take,
/// it runs both aligned and not.
pub async fn check(case: &Case, expected: &Result<Tensors>, device: &Device) -> Option<Failure> {
    let unaligned = async || compare(case, expected, &run_guarded(case, device).await);
    let Some(alignment) = device.info().vector_bytes else { return unaligned().await };
    let before = device.backend().aligned_launches();
    let found = run_between(GUARD_BYTES.next_multiple_of(alignment), case, device).await;
    let aligned = compare(case, expected, &found);
    let takes_one_path = before.is_some() && device.backend().aligned_launches() == before;
    // A second run could show only what a failed device does next.
    if takes_one_path || (found.is_err() && aligned.is_some()) {
        return aligned;
    }
    unaligned().await.or(aligned.map(|failure| Failure {
        cause: format!("{}, with tensors aligned to {alignment} bytes", failure.cause),
        ..failure
    }))
}

/// How a backend's answer to a case differs from the reference's.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Failure {
    /// The case's op.
    pub op: String,
    /// Its options, as `name=value`.
    pub options: Vec<String>,
    /// What differs.
    pub cause: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}): {}", self.op, self.options.join(", "), self.cause)
    }
}

/// Compares two answers to `case`. Some cases have an error as their right answer.
pub fn compare(
    case: &Case,
    expected: &Result<Tensors>,
    found: &Result<Tensors>,
) -> Option<Failure> {
    let describe = |answer: &Result<Tensors, Error>| match answer {
        Ok(_) => "a result".into(),
        Err(error) => format!("the error \"{error}\""),
    };
    let cause = match (expected, found) {
        _ if expected == found => return None,
        (Ok(expected), Ok(found)) => {
            let pairs = expected.iter().zip(found.values());
            let mut differences = pairs.filter_map(|((name, expected), found)| {
                let expected = Elements::from(expected).or_code(case.code(name));
                Some(format!("{name}: {}", Difference::between(expected, found.into())?))
            });
            differences.next().unwrap_or_else(|| "the outputs have other names".into())
        }
        _ => format!("expected {}, found {}", describe(expected), describe(found)),
    };
    let options = case.options.iter().map(|(name, value)| format!("{name}={value}")).collect();
    Some(Failure { op: case.op.clone(), options, cause })
}
