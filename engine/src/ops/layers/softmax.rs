//! A masked softmax, as an op by itself.

use samebits_core::op::ensure_dtype;
use samebits_core::{DType, Format, Function, Result, ensure};

use crate::ops::copy::Strided;
use crate::ops::deferred::Deferred;
use crate::ops::terms::Terms;
use crate::{Device, Tensor, convert};

/// f32 counts positions exactly up to here.
const MAX_POSITIONS: usize = 1 << 24;

/// Not zero where a query may not see a key: [1 or batch, positions, positions]. `padding` is bytes,
/// [batch, positions], which are not zero at padding.
pub fn mask(
    device: &Device,
    [batch, positions]: [usize; 2],
    causal: bool,
    padding: Option<&Tensor>,
) -> Result<Option<Tensor>> {
    if let Some(padding) = padding {
        ensure_dtype("attention", "the padding mask", padding.dtype(), &[DType::U8, DType::Bool])?;
        let shape = padding.shape();
        ensure!(
            shape == [batch, positions],
            Shape,
            "attention: the padding mask is {shape:?}; expected [batch, sequence], which is [{batch}, {positions}]"
        );
    } else if !causal {
        return Ok(None);
    }
    ensure!(
        positions <= MAX_POSITIONS,
        TooLarge,
        "a masked sequence of {positions}; the limit is {MAX_POSITIONS}"
    );
    // In this format, only the byte 0 is zero.
    let pads = padding
        .map(|bytes| convert(&bytes.reinterpret(Format::E4m3Fnuz)?, DType::F32))
        .transpose()?;
    let indices = causal
        .then(|| {
            device
                .tensor(&(0..positions).map(|index| index as f32).collect::<Vec<_>>(), &[positions])
        })
        .transpose()?;
    let items = if padding.is_some() { batch } else { 1 };
    let at = |strides| Strided { offset: 0, strides };
    let terms = Terms::over(device, Function::Mask, [1, items, positions, positions])
        .laid(&indices, at([0, 0, 1, 0]))
        .per_column(&indices)
        .per_row(&pads)
        .laid(&pads, at([0, positions, 0, 1]));
    terms.store(DType::F32, &[items, positions, positions]).map(Some)
}

/// The softmax of `scale` · `scores`, whose shape is [batch, heads, queries, keys].
pub fn softmax(
    scores: &Tensor,
    shape: [usize; 4],
    mask: Option<&Tensor>,
    scale: f32,
    out: DType,
) -> Result<Tensor> {
    let [_, _, queries, keys] = shape;
    let item_stride = if mask.is_some_and(|mask| mask.shape()[0] > 1) { queries * keys } else { 0 };
    let masked = |function| {
        let at = Strided { offset: 0, strides: [item_stride, 0, keys, 1] };
        Terms::over(scores.device(), function, shape).each(scores).laid(mask, at).constants([scale])
    };
    let of_rows = [masked(Function::MaxScore), masked(Function::SumOfExps).of_pass(0)];
    let last = masked(Function::Softmax).of_pass(0).of_pass(1);
    Deferred::new(&of_rows, last, (out, scores.shape()))?.stored()
}

/// The gradient of the scores, from the probabilities and theirs.
pub fn softmax_gradient(p: &Tensor, dp: &Tensor, scale: f32) -> Result<Tensor> {
    let last = Terms::of(Function::SoftmaxGradient, p).each(dp).of_pass(0).constants([scale]);
    Deferred::new(&[Terms::of(Function::Dot, p).each(dp)], last, (p.dtype(), p.shape()))?.stored()
}
