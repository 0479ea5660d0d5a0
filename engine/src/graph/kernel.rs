//! A chain of elementwise nodes as one fused formula.

use std::collections::BTreeMap;

use samebits_core::formula::{PARAMETERS, Program, Signature};
use samebits_core::op::{self, Laid};
use samebits_core::{Combine, DType, Formula, MAX_INPUTS, Result};

use super::plan::Chain;
use super::value::Value;
use super::{Node, Op, Stored, result_of};
use crate::device::Internals;
use crate::ops::copy::Strided;
use crate::tensor::{Layout, boxes};
use crate::{Device, Tensor};

pub(super) struct Kernel<'a> {
    pub device: &'a Device,
    pub nodes: &'a [Node],
    chain: &'a Chain,
    /// The tensors among the leaves, in their order. One of `I64` is two, of its low and high words.
    pub inputs: Vec<Tensor>,
    /// The scalars among them, likewise.
    parameters: [u32; PARAMETERS],
}

impl<'a> Kernel<'a> {
    pub fn new(device: &'a Device, nodes: &'a [Node], chain: &'a Chain, stored: &Stored) -> Self {
        let (mut inputs, mut words) = (Vec::new(), Vec::new());
        for &leaf in &chain.leaves {
            match (&nodes[leaf].op, nodes[leaf].dtype) {
                (&Op::Scalar(bits), DType::I64) => words.extend([bits as u32, (bits >> 32) as u32]),
                (&Op::Scalar(bits), _) => words.push(bits as u32),
                (_, DType::I64) => inputs.extend([0, 1].map(|it| result_of(stored, leaf).word(it))),
                _ => inputs.push(result_of(stored, leaf).clone()),
            }
        }
        let parameters = std::array::from_fn(|index| words.get(index).copied().unwrap_or(0));
        Self { device, nodes, chain, inputs, parameters }
    }

    /// The formula of the low or the high word of a node.
    pub fn program(&self, root: usize, is_high: bool, combine: Option<Combine>) -> Program {
        let takes_integers = self.inputs.iter().map(|input| input.dtype().is_integer()).collect();
        let gives_integers = self.nodes[root].dtype.is_integer();
        Program::record(Signature { takes_integers, gives_integers, combine }, |site, inputs| {
            let (mut parameters, mut inputs) = (site.parameters.iter(), inputs.iter());
            let mut values = BTreeMap::new();
            for &index in &self.chain.leaves {
                let Node { op, dtype, .. } = &self.nodes[index];
                let words = if matches!(op, Op::Scalar(_)) { &mut parameters } else { &mut inputs };
                let words = Vec::from_iter(words.take(dtype.size().div_ceil(4)).copied());
                values.insert(index, Value::loaded(*dtype, &words));
            }
            for &index in self.chain.members.difference(&self.chain.leaves) {
                let Node { op, operands, dtype, .. } = &self.nodes[index];
                let from = self.nodes[operands[0]].dtype;
                let operands = Vec::from_iter(operands.iter().map(|operand| values[operand]));
                let value = match op {
                    Op::Pointwise(function) => function.apply(from, &operands),
                    Op::Select => operands[1].if_set(operands[0].low, operands[2]),
                    _ => operands[0].converted(from, *dtype),
                };
                // Storing a float rounds it.
                let is_rounded_later = index == root && combine.is_none() && !dtype.is_integer();
                values.insert(index, if is_rounded_later { value } else { value.settled(*dtype) });
            }
            if is_high { values[&root].high } else { values[&root].low }
        })
    }

    /// Repeats each input over `shape`.
    pub fn broadcast(&mut self, shape: &[usize]) -> Result<()> {
        self.inputs.iter_mut().try_for_each(|input| input.broadcast_to(shape).map(|it| *input = it))
    }

    /// `result`, and then those of the inputs.
    pub fn layouts(&self, result: Layout) -> Vec<Layout> {
        [result].into_iter().chain(self.inputs.iter().map(|input| input.layout().clone())).collect()
    }

    /// The formula over a box, which each input has at its place.
    pub fn terms<'s>(
        &'s self,
        program: &'s Program,
        shape: [usize; 4],
        places: &[Strided],
    ) -> op::Terms<'s> {
        let mut inputs = [None; MAX_INPUTS];
        for ((slot, input), at) in inputs.iter_mut().zip(&self.inputs).zip(places) {
            *slot = Some(Laid { values: input.storage().skip(at.offset), strides: at.strides });
        }
        let (formula, parameters) = (Formula::Fused(program), self.parameters);
        op::Terms { formula, shape, inputs, parameters, key: None }
    }

    /// The elements of a node.
    pub fn store(mut self, root: usize) -> Result<Tensor> {
        let (Node { dtype, shape, .. }, device) = (&self.nodes[root], self.device);
        if shape.contains(&0) {
            return device.empty(*dtype, shape);
        }
        self.broadcast(shape)?;
        if *dtype != DType::I64 {
            return self.stored(&self.program(root, false, None), *dtype, shape);
        }
        let mut halves = Vec::new();
        for is_high in [false, true] {
            let half = self.stored(&self.program(root, is_high, None), DType::I32, shape)?;
            halves.push(half.reshape(&[&shape[..], &[1]].concat())?);
        }
        Ok(Tensor::concatenate(&halves, shape.len())?.relabelled(DType::I64, shape))
    }

    /// The values of a formula, over the shape that the inputs have.
    pub fn stored(&self, program: &Program, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut out = self.device.empty(dtype, shape)?;
        for (shape, places) in boxes(&self.layouts(Layout::dense(shape))) {
            let terms = self.terms(program, shape, &places[1..]);
            let Strided { offset, strides: out_strides } = places[0];
            let op = op::Map { terms, out: out.output()?.skip(offset), out_strides };
            self.device.backend().map(self.device.check(op)?)?;
        }
        Ok(out)
    }
}
