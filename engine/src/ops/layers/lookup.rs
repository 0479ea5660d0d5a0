//! An embedding's lookup, and its gradient.

use samebits_core::op::product;
use samebits_core::{DType, Function, MAX_DIMENSION, Result, ensure};

use super::ensure_floats;
use crate::ops::terms::Terms;
use crate::{Device, Tensor, convert};

/// Row-major `tokens` of `shape` on the device. One that is outside the vocabulary is an error at once.
pub fn upload_tokens(
    device: &Device,
    tokens: &[u32],
    shape: &[usize],
    vocabulary: usize,
) -> Result<Tensor> {
    let count = tokens.len();
    ensure!(count == product(shape), Shape, "embedding: {count} tokens do not fill {shape:?}");
    ensure!(
        count <= MAX_DIMENSION,
        TooLarge,
        "embedding: {count} tokens; the limit is {MAX_DIMENSION}"
    );
    for (position, &token) in tokens.iter().enumerate() {
        ensure!(
            (token as usize) < vocabulary,
            Shape,
            "embedding: token {position} is {token}, outside the vocabulary of {vocabulary}"
        );
    }
    device.tensor(&Vec::from_iter(tokens.iter().copied().map(i64::from)), shape)
}

/// The rows of `table` that `tokens` name, in their shape and then the table's width.
pub fn lookup(table: &Tensor, tokens: &Tensor) -> Result<Tensor> {
    let [vocabulary, width] = table.as_matrix();
    ensure_floats("embedding", "the table", table, &[vocabulary, width])?;
    let rows = table.gather(0, tokens.reshape(&[tokens.len()])?).eval()?;
    // A gather moves bits unread, and a layer gives only the one NaN.
    Terms::of(Function::Identity, &rows).store(table.dtype(), &[tokens.shape(), &[width]].concat())
}

/// For each token of the vocabulary, the f32 sum of the rows of `dy` at which it stood, from +0 and in
/// their order.
pub fn lookup_gradient(tokens: &Tensor, vocabulary: usize, dy: &Tensor) -> Result<Tensor> {
    let [rows, width] = dy.as_matrix();
    // Repeated zeros, so that the copy which a scatter makes is the only one.
    let zeros = dy.device().tensor(&[0f32], &[])?.broadcast_to(&[vocabulary, width])?;
    let dy = dy.reshape(&[rows, width])?;
    let dy = if dy.dtype() == DType::F32 { dy } else { convert(&dy, DType::F32)? };
    zeros.scatter_add(0, tokens.reshape(&[rows])?, dy).eval()
}
