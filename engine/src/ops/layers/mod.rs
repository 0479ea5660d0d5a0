//! The steps of a layer that are not products, each beside its gradient. They have no state.

pub mod activation;
pub mod dropout;
pub mod lookup;
pub mod norm;
pub mod rotary;
pub mod softmax;

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{Result, ensure};

use crate::Tensor;

/// Fails unless the tensor `name` of `op` is f32, bf16 or f16 of this shape.
pub fn ensure_floats(op: &str, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
    ensure_dtype(op, name, tensor.dtype(), FLOATS)?;
    ensure!(
        tensor.shape() == shape,
        Shape,
        "{op}: {name} is {:?}; expected {shape:?}",
        tensor.shape()
    );
    Ok(())
}

/// Fails unless `x` is f32, bf16 or f16 with `width` in its last dimension.
pub fn ensure_width(op: &str, x: &Tensor, width: usize) -> Result<()> {
    ensure_dtype(op, "the input", x.dtype(), FLOATS)?;
    ensure!(
        x.shape().last() == Some(&width),
        Shape,
        "{op}: the input is {:?}; expected [..., {width}]",
        x.shape()
    );
    Ok(())
}

/// `shape` with another last dimension.
pub fn with_width(shape: &[usize], width: usize) -> Vec<usize> {
    [&shape[..shape.len().saturating_sub(1)], &[width]].concat()
}
