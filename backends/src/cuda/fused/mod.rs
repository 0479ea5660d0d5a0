//! Launches the kernels that do the work of several. Where one has failed its trial, those run instead.

mod copies;
mod many;
mod passes;

use samebits_core::op::{Adam, Checked, QuantizeCopies, Rescale};
use samebits_core::{Fused, Result};

use super::Cuda;

impl Fused for Cuda {
    fn quantize_copies(&self, op: Checked<QuantizeCopies<'_>>) -> Result<bool> {
        self.launch_quantize_copies(op.get())
    }

    fn rescale(&self, op: Checked<Rescale<'_>>) -> Result<bool> {
        self.launch_rescale(op.get())
    }

    fn adam(&self, op: Checked<Adam<'_>>) -> Result<bool> {
        self.launch_adam(op.get())
    }
}
