//! A graph that works along the rows of its result, as one call. A backend may then take a few rows
//! through all its tasks while they are in the cache.

use samebits_core::op::{self, MAX_EARLIER_PASSES};
use samebits_core::{DType, MAX_INPUTS, Result};

use super::kernel::Kernel;
use super::plan::Task;
use super::{Node, Op, Reducer, Stored};
use crate::device::Internals;
use crate::tensor::{Axis, Layout, as_box, merged};
use crate::{Device, Tensor};

/// A task that has a kernel.
struct Pass<'a> {
    task: &'a Task,
    /// The node whose values are stored or combined.
    terms: usize,
    reducer: Option<Reducer>,
    /// The pass that gives each input, if any.
    earlier: [Option<usize>; MAX_INPUTS],
}

/// `None` unless each task but the last gives f32, for each row of the result or for each of its elements.
fn passes_of<'a>(nodes: &[Node], tasks: &'a [Task]) -> Option<Vec<Pass<'a>>> {
    let Node { shape: whole, dtype, .. } = nodes.last()?;
    let (_, leading) = whole.split_last().filter(|_| !whole.contains(&0) && !dtype.is_integer())?;
    let narrow = [leading, &[1]].concat();
    let (mut passes, mut givers) = (Vec::new(), vec![None; nodes.len()]);
    for task in tasks {
        let Node { op, operands, shape, dtype } = &nodes[task.node];
        let (terms, reducer) = match op {
            Op::Reshape if [whole, &narrow].contains(&shape) && task.node + 1 < nodes.len() => {
                givers[task.node] = Some(givers[operands[0]]?);
                continue;
            }
            Op::Reduce(reducer, axes)
                if *axes == [leading.len()] && nodes[operands[0]].shape == *whole =>
            {
                (operands[0], Some(*reducer))
            }
            Op::Convert | Op::Pointwise(_) | Op::Select if [whole, &narrow].contains(&shape) => {
                (task.node, None)
            }
            _ => return None,
        };
        let mut earlier = [None; MAX_INPUTS];
        let tensors =
            task.chain.leaves.iter().filter(|&&leaf| !matches!(nodes[leaf].op, Op::Scalar(_)));
        for (earlier, &leaf) in earlier.iter_mut().zip(tensors) {
            let Node { op, shape, dtype, .. } = &nodes[leaf];
            let is_aligned = *op == Op::Input || [whole, &narrow].contains(&shape);
            (is_aligned && *dtype != DType::I64).then_some(())?;
            *earlier = givers[leaf];
        }
        (*dtype == DType::F32 || task.node + 1 == nodes.len()).then_some(())?;
        givers[task.node] = Some(passes.len());
        passes.push(Pass { task, terms, reducer, earlier });
    }
    let (last, earlier) = passes.split_last()?;
    let has_totals = last.reducer.is_none() && earlier.iter().any(|pass| pass.reducer.is_some());
    (has_totals && earlier.len() <= MAX_EARLIER_PASSES).then_some(passes)
}

/// The result, unless the graph is of another kind. `given` has its inputs.
pub(super) fn together(
    device: &Device,
    nodes: &[Node],
    tasks: &[Task],
    given: &Stored,
) -> Result<Option<Tensor>> {
    let Some(passes) = passes_of(nodes, tasks) else { return Ok(None) };
    let (whole, stand_in) = (&nodes[nodes.len() - 1].shape, device.empty(DType::F32, &[])?);
    let stored = Vec::from_iter(given.iter().map(|it| it.clone().or(Some(stand_in.clone()))));
    let mut kernels = Vec::new();
    let mut layouts = vec![Layout::dense(whole)];
    for pass in &passes {
        let mut kernel = Kernel::new(device, nodes, &pass.task.chain, &stored);
        kernel.broadcast(whole)?;
        layouts.extend(kernel.inputs.iter().map(|input| input.layout().clone()));
        let combine = pass.reducer.map(Reducer::combine);
        kernels.push((kernel.program(pass.terms, false, combine), kernel));
    }
    let last = whole.len() - 1;
    let mut sides = merged(&layouts, 0..last);
    if sides.len() > 3 || layouts.iter().any(|layout| layout.strides[last] > 1) {
        return Ok(None);
    }
    sides.push(Axis {
        len: whole[last],
        strides: layouts.iter().map(|it| it.strides[last]).collect(),
    });
    let (shape, places) = as_box(&sides, &layouts);

    let results = passes.iter().map(|pass| &nodes[pass.task.node]);
    let mut results =
        results.map(|node| device.empty(node.dtype, &node.shape)).collect::<Result<Vec<_>>>()?;
    let (mut places, mut all) = (&places[1..], Vec::new());
    for ((pass, (program, kernel)), out) in passes.iter().zip(&kernels).zip(&mut results) {
        let cols = nodes[pass.terms].shape[last];
        let mut terms = kernel.terms(program, [shape[0], shape[1], shape[2], cols], places);
        places = &places[kernel.inputs.len()..];
        for (input, _) in terms.inputs.iter_mut().zip(pass.earlier).filter(|(_, it)| it.is_some()) {
            *input = None;
        }
        let divisor = if pass.reducer == Some(Reducer::Mean) { cols as f32 } else { 1.0 };
        all.push(op::Pass { terms, earlier: pass.earlier, divisor, out: out.output()? });
    }
    device.backend().passes(device.check(op::Passes(all))?)?;
    Ok(results.pop())
}
