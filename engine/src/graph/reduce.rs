//! Reductions over any axes.

use samebits_core::op::{self, Per, product};
use samebits_core::{DType, Function, MAX_DIMENSION, Result, ensure};

use super::kernel::Kernel;
use super::{Node, Reducer};
use crate::Tensor;
use crate::device::Internals;
use crate::ops::terms::Terms;
use crate::tensor::{Axis, Layout, as_box, merged};

/// The axes that stay and then the reduced ones, and how many elements become one.
fn arranged(shape: &[usize], axes: &[usize]) -> Result<(Vec<usize>, usize)> {
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    let count = product(&Vec::from_iter(axes.iter().map(|&axis| shape[axis])));
    ensure!(
        count <= MAX_DIMENSION,
        TooLarge,
        "a reduction of {count} elements to one; the limit is {MAX_DIMENSION}"
    );
    Ok((kept.chain(axes.iter().copied()).collect(), count))
}

/// Combines the values of the node `terms` in pairs, in row-major order.
pub(super) fn floats(
    mut kernel: Kernel<'_>,
    terms: usize,
    reducer: Reducer,
    axes: &[usize],
    result: &[usize],
) -> Result<Tensor> {
    let (device, Node { shape, dtype, .. }) = (kernel.device, &kernel.nodes[terms]);
    let (order, count) = arranged(shape, axes)?;
    let of_rows = |rows: Tensor| {
        let terms =
            Terms::of(if reducer == Reducer::Max { Function::Max } else { Function::Sum }, &rows);
        if reducer == Reducer::Mean { terms.averaged() } else { terms }
            .total(Per::Row)?
            .reshape(result)
    };
    let matrix = [product(result), count];
    if shape.contains(&0) {
        return of_rows(device.empty(*dtype, &matrix)?);
    }
    kernel.broadcast(shape)?;
    kernel.inputs.iter_mut().try_for_each(|input| input.permute(&order).map(|it| *input = it))?;
    // The first layout only gives the shape, since there may be no inputs.
    let nowhere = Layout { strides: vec![0; shape.len()], ..Layout::dense(shape).permuted(&order) };
    let layouts = kernel.layouts(nowhere);
    let (mut sides, reduced) =
        (merged(&layouts, 0..result.len()), merged(&layouts, result.len()..shape.len()));
    if sides.len() > 3 || reduced.len() > 1 {
        // No box has the terms of a result in one line, so they are stored that way first.
        let stored =
            kernel.stored(&kernel.program(terms, false, None), *dtype, &layouts[0].shape)?;
        return of_rows(stored.reshape(&matrix)?);
    }
    let strides = reduced.last().map_or(vec![0; layouts.len()], |axis| axis.strides.clone());
    sides.push(Axis { len: count, strides });
    // Kernels are fastest where the last side runs along memory.
    let runs_along = |side: &Axis| side.strides.iter().all(|&stride| stride <= 1);
    let is_per_column =
        matches!(&sides[..], [kept, reduced] if runs_along(kept) && !runs_along(reduced));
    if is_per_column {
        sides.reverse();
    }

    let mut out = device.empty(DType::F32, result)?;
    let (program, (sides, places)) =
        (kernel.program(terms, false, Some(reducer.combine())), as_box(&sides, &layouts));
    let op = op::Fold {
        terms: kernel.terms(&program, sides, &places[1..]),
        per: if is_per_column { Per::Column } else { Per::Row },
        divisor: if reducer == Reducer::Mean { count as f32 } else { 1.0 },
        out: out.output()?,
    };
    device.backend().fold(device.check(op)?)?;
    Ok(out)
}

/// No order can change the result, so the two halves are combined until one element is left.
pub(super) fn integers(
    x: &Tensor,
    reducer: Reducer,
    axes: &[usize],
    result: &[usize],
) -> Result<Tensor> {
    let (order, count) = arranged(x.shape(), axes)?;
    if x.is_empty() {
        return x.device().zeros(x.dtype(), result);
    }
    let mut rows = x.permute(&order)?.reshape(&[product(result), count])?;
    while let &[_, width @ (2..)] = rows.shape() {
        let half = width / 2;
        let (left, right) = (rows.narrow(1, 0, half)?, rows.narrow(1, half, half)?);
        let joined = if reducer == Reducer::Max { left.maximum(right) } else { left + right };
        let odd = (width % 2 == 1).then(|| rows.narrow(1, width - 1, 1)).transpose()?;
        rows = Tensor::concatenate(&Vec::from_iter([joined.eval()?].into_iter().chain(odd)), 1)?;
    }
    rows.reshape(result)
}
