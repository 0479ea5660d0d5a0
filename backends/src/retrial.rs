//! Holds the trials of a GPU's kernels on demand and one at a time, for `samebits check`.

use samebits_core::{Backend, Result};

/// Why a kernel is not used, for one class of input or for any.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// Which it is.
    pub kernel: String,
    /// What it got wrong.
    pub reason: String,
    /// For a tensor-core kernel, the bits of all that went into the first wrong result, by their names in
    /// a case file.
    pub inputs: Vec<(&'static str, Vec<u32>)>,
}

impl Refusal {
    /// One without inputs.
    pub fn new(kernel: &impl ToString, reason: String) -> Self {
        Self { kernel: kernel.to_string(), reason, inputs: Vec::new() }
    }
}

/// The trial of one kernel.
pub struct Retrial<'a> {
    /// The kernel's name.
    pub kernel: String,
    /// Holds it, even if an earlier process has seen a pass. That pass is forgotten first.
    pub hold: Box<dyn Fn() -> Result<Vec<Refusal>> + 'a>,
}

/// All that `backend` has, always in the same order.
pub fn all(backend: &dyn Backend) -> Vec<Retrial<'_>> {
    let _backend: &dyn std::any::Any = backend;
    #[cfg(feature = "cuda")]
    if let Some(cuda) = _backend.downcast_ref::<crate::cuda::Cuda>() {
        return cuda.retrials();
    }
    #[cfg(feature = "wgpu")]
    if let Some(gpu) = _backend.downcast_ref::<crate::webgpu::WebGpu>() {
        return gpu.retrials();
    }
    Vec::new()
}
