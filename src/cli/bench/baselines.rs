//! What the kernels are timed against: the host's best, on as many threads as `cpu` has, the
//! CUDA driver's own copy, and plain shaders.

use std::hint::black_box;

use rayon::prelude::*;
use samebits_core::{Result, host};
use samebits_engine::Tensor;
use samebits_engine::sharing::{overwrite, unwritten};

use super::family;
use super::workloads::Job;

/// Copies `x`, whose bytes are also on the host, into memory that is already mapped.
pub(super) fn copy(x: &Tensor, on_host: Vec<u8>) -> Result<Vec<Job>> {
    let bytes = on_host.len();
    let jobs = match family(x.device()) {
        "cuda" => vec![device_copy(x.clone())?],
        #[cfg(feature = "wgpu")]
        "wgpu" => super::shaders::copies(x)?,
        _ => vec![memcpy(on_host)?],
    };
    Ok(jobs.into_iter().map(|job| job.moving(2 * bytes)).collect())
}

/// The backend hands a dense box to the driver.
fn device_copy(x: Tensor) -> Result<Job> {
    let mut out = unwritten(x.device(), x.dtype(), x.shape())?;
    Ok(Job::new("device copy", move || overwrite(&mut out, &x)))
}

/// One `memcpy` a thread.
fn memcpy(source: Vec<u8>) -> Result<Job> {
    let mut destination = host::zeroed::<u8>(source.len())?;
    let share = source.len().div_ceil(rayon::current_num_threads());
    Ok(Job::new("memcpy", move || {
        let shares = destination.par_chunks_mut(share).zip(source.par_chunks(share));
        shares.for_each(|(to, from)| black_box(to).copy_from_slice(from));
        Ok(())
    }))
}

/// A · Bᵀ for square row-major matrices, by the `gemm` crate.
pub(super) fn f32_gemm(a: Vec<f32>, b: Vec<f32>, side: usize) -> Result<Job> {
    let mut d = host::zeroed::<f32>(side * side)?;
    assert!(a.len() == d.len() && b.len() == d.len());
    let parallelism = match rayon::current_num_threads() {
        1 => gemm::Parallelism::None,
        threads => gemm::Parallelism::Rayon(threads),
    };
    Ok(Job::new("gemm crate, f32", move || {
        let (d, a, b, row) = (black_box(d.as_mut_ptr()), a.as_ptr(), b.as_ptr(), side as isize);
        // SAFETY: the three vectors are distinct, and each holds the side² elements that these
        // strides reach.
        unsafe {
            gemm::gemm(
                side,
                side,
                side,
                d,
                1,
                row,
                false,
                a,
                1,
                row,
                b,
                row,
                1,
                0.0,
                1.0,
                false,
                false,
                false,
                parallelism,
            );
        }
        Ok(())
    }))
}
