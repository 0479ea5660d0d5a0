//! The baselines of `wgpu`: ordinary shaders on the same adapter, each in several shapes.

use samebits_backends::webgpu::{CopyShape, PlainTiling, WebGpu};
use samebits_core::{DType, Error, Result};
use samebits_engine::device::Internals;
use samebits_engine::sharing::{elements, unshared, unwritten};
use samebits_engine::{Device, Tensor};

use super::workloads::Job;

fn backend(device: &Device) -> Result<&WebGpu> {
    device.backend_as().ok_or_else(|| Error::WrongDevice("a shader needs a wgpu device".into()))
}

/// Into a buffer that exists.
pub(super) fn copies(x: &Tensor) -> Result<Vec<Job>> {
    let job = |shape| {
        let (x, mut out) = (x.clone(), unwritten(x.device(), x.dtype(), x.shape())?);
        let copy =
            move || backend(x.device())?.plain_copy(shape, elements(&x)?, unshared(&mut out)?);
        Ok(Job::new("copy shader", copy))
    };
    CopyShape::ALL.into_iter().map(job).collect()
}

/// A · Bᵀ without the shield, and then with it. Transposing the operands is not timed.
pub(super) fn f32_gemms(a: &Tensor, b: &Tensor) -> Result<Vec<Job>> {
    let (a, b, mut jobs) = (a.transpose()?.contiguous()?, b.transpose()?.contiguous()?, Vec::new());
    for (name, shielded) in [("f32 shader", false), ("gemm f32 shader, shielded", true)] {
        for tiling in PlainTiling::ALL {
            let (a, b) = (a.clone(), b.clone());
            jobs.push(Job::new(name, move || {
                let mut d = unwritten(a.device(), DType::F32, a.shape())?;
                backend(a.device())?.plain_gemm(
                    tiling,
                    shielded,
                    [elements(&a)?, elements(&b)?],
                    unshared(&mut d)?,
                )
            }));
        }
    }
    Ok(jobs)
}
