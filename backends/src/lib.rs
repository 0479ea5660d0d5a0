//! The fast backends of samebits: tuned CPU code, WGSL kernels on wgpu, and native CUDA kernels.
//!
//! This crate is internal. Depend on `samebits`, which re-exports the stable part.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod cache;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod float_mode;
pub mod fork;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod lasting;
pub mod retrial;
pub mod threads;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod trial;
#[cfg(feature = "wgpu")]
pub mod webgpu;

/// A buffer that holds `bytes`, for the inputs on which a GPU backend tries its own kernels.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn upload(
    backend: &dyn samebits_core::Backend,
    bytes: &[u8],
) -> samebits_core::Result<samebits_core::Buffer> {
    use samebits_core::op::{Op, Upload};
    let mut buffer = backend.allocate(bytes.len())?;
    let upload = Upload { bytes, out: buffer.output(samebits_core::DType::U8) };
    backend.upload(upload.checked(backend.id())?)?;
    Ok(buffer)
}
