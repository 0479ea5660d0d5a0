//! An embedding's lookup, and its gradient.

use samebits_core::op::SumRows;
use samebits_core::{DType, MAX_DIMENSION, Result, ensure, host};

use super::ensure_floats;
use crate::Tensor;
use crate::device::Internals;

fn sum_rows(
    x: &Tensor,
    starts: &[u32],
    sources: &[u32],
    from_negative_zero: bool,
    mut out: Tensor,
) -> Result<Tensor> {
    let (device, [_, cols]) = (x.device(), x.as_matrix());
    let op =
        SumRows { x: x.input(), cols, starts, sources, from_negative_zero, out: out.output()? };
    device.backend().sum_rows(device.check(op)?)?;
    Ok(out)
}

/// The rows of `table` that `tokens` name, as `shape` and then the table's width.
pub fn lookup(table: &Tensor, tokens: &[u32], shape: &[usize]) -> Result<Tensor> {
    let ([vocabulary, width], count) = (table.as_matrix(), tokens.len());
    ensure_floats("embedding", "the table", table, &[vocabulary, width])?;
    ensure!(
        count == samebits_core::op::product(shape),
        Shape,
        "embedding: {count} tokens do not fill {shape:?}"
    );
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
    let starts: Vec<_> = (0..=count as u32).collect();
    sum_rows(
        table,
        &starts,
        tokens,
        true,
        table.device().empty(table.dtype(), &[shape, &[width]].concat())?,
    )
}

/// For each token of the vocabulary, the f32 sum of the rows of `dy` at which it stood, from +0 and in
/// their order.
pub fn lookup_gradient(tokens: &[u32], vocabulary: usize, dy: &Tensor) -> Result<Tensor> {
    let out = dy.device().empty(DType::F32, &[vocabulary, dy.as_matrix()[1]])?;
    let mut positions: Vec<_> = (0..tokens.len() as u32).collect();
    positions.sort_by_key(|&position| tokens[position as usize]);
    let mut starts = host::zeroed::<u32>(vocabulary + 1)?;
    tokens.iter().for_each(|&token| starts[token as usize + 1] += 1);
    (0..vocabulary).for_each(|token| starts[token + 1] += starts[token]);
    sum_rows(dy, &starts, &positions, false, out)
}
