//! The few calls of `libcublasLt.so` that an FP8 product with tensor scales needs.
//!
//! # Safety
//!
//! Every pointer that an entry point takes must be what the cuBLASLt API says it is, or null.
#![allow(non_snake_case)]

mod hopper;
mod objects;
mod product;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::driver::{self, Context, Handle, Out, complain};
use crate::footprint::Touch;
use crate::machine::Counts;
use objects::{Object, find};
use product::Product;

/// `cublasStatus_t`
#[derive(Clone, Copy)]
enum Status {
    NotInitialized = 1,
    InvalidValue = 7,
    ExecutionFailed = 13,
    InternalError = 14,
    NotSupported = 15,
}

type Outcome<T = ()> = Result<T, Status>;

impl Status {
    fn because(self, reason: impl Display) -> Self {
        complain(format_args!("cuBLASLt: {reason}"));
        self
    }

    fn unless(self, holds: bool, rule: impl Display) -> Outcome {
        if holds { Ok(()) } else { Err(self.because(rule)) }
    }
}

/// The body of an entry point. No panic leaves it.
fn entry(body: impl FnOnce() -> Outcome) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Status::InternalError));
    outcome.map_or_else(|status| status as u32, |()| 0)
}

fn give<T>(out: Out<T>, value: T) -> Outcome {
    out.ok_or_else(|| Status::InvalidValue.because("a result pointer is null"))?.write(value);
    Ok(())
}

/// `cublasLtMatmulAlgo_t`
type Algorithm = [u64; 8];

/// The one algorithm. Its bytes tell it from one that no heuristic returned.
const PLAIN_SUM: Algorithm = [u64::from_le_bytes(*b"emulated"); 8];
const WORKSPACE_ALIGNMENT: u64 = 256;

/// `cublasLtMatmulHeuristicResult_t`
#[derive(Default)]
#[repr(C)]
struct Heuristic {
    algorithm: Algorithm,
    workspace_bytes: usize,
    status: u32,
    waves: f32,
    reserved: [i32; 4],
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    library: Handle,
    description: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    preference: Handle,
    wanted: i32,
    results: Out<Heuristic>,
    count: Out<i32>,
) -> u32 {
    entry(|| {
        find(preference, "preference", |object| {
            matches!(object, Object::Preference).then_some(())
        })?;
        Status::InvalidValue.unless(wanted > 0, "requestedAlgoCount must be above zero")?;
        Product::new(library, description, [a, b, c, d])?;
        give(results, Heuristic { algorithm: PLAIN_SUM, waves: 1.0, ..Heuristic::default() })?;
        give(count, 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    library: Handle,
    description: Handle,
    alpha: Option<&f32>,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: Option<&f32>,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&Algorithm>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> u32 {
    entry(|| {
        let product = Product::new(library, description, [a_layout, b_layout, c_layout, d_layout])?;
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else {
            return Err(Status::InvalidValue.because("alpha or beta is null"));
        };
        let is_known = algorithm.is_none_or(|algorithm| *algorithm == PLAIN_SUM);
        Status::InvalidValue.unless(is_known, "the algorithm did not come from the heuristic")?;
        if workspace_bytes > 0 {
            let is_aligned = workspace.is_multiple_of(WORKSPACE_ALIGNMENT);
            Status::InvalidValue
                .unless(is_aligned, "the workspace must be aligned to 256 bytes")?;
        }
        let run = |context: &Context| {
            let footprint = product.run(context, alpha, beta, [a, b, c, d])?;
            if workspace_bytes == 0 {
                return Ok(footprint);
            }
            driver::span(context, workspace, workspace_bytes)
                .map_err(|_| Status::ExecutionFailed)?;
            Ok(footprint.with(Touch::Write, workspace, workspace_bytes as u64))
        };
        driver::run_uncaptured(stream, "cublasLtMatmul", run)
            .map_err(|_| Status::ExecutionFailed.because("the stream cannot be used"))??;
        driver::log("cublasLtMatmul", Counts::default()).map_err(|_| Status::InternalError)
    })
}
