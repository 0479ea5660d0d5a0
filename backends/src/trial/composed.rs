//! The probes of kernels that only `wgpu` has, for ops that other backends take step by step.

use samebits_core::op::{self, Op};
use samebits_core::{Buffer, DType, Formula, Function, MAX_INPUTS, Result};
use samebits_shaders::{Origin, RowPasses};

use super::bench::{Bench, awkward, encode};

impl Bench<'_> {
    /// More pieces than one launch takes, of which some are transposed and all end within a word.
    pub fn join(&mut self, dtype: DType) -> Result<Vec<Buffer>> {
        let (rows, widths) = (5, [3, 1, 70, 2, 9, 1, 6, 13, 2]);
        let buffers =
            widths.map(|cols| self.elements(dtype, rows * cols, |it, _| it.bits() as u32));
        let buffers = buffers.into_iter().collect::<Result<Vec<_>>>()?;
        let pieces = buffers.iter().zip(widths).map(|(buffer, cols)| op::Piece {
            values: buffer.input(dtype),
            cols,
            strides: if cols.is_multiple_of(2) { [1, rows] } else { [cols, 1] },
        });
        let mut result = self.poison(dtype, rows * widths.iter().sum::<usize>())?;
        let op = op::Join { rows, pieces: pieces.collect(), out: result.output(dtype) };
        self.backend.join(op.checked(self.backend.id())?).map(|()| vec![result])
    }

    /// Values of like size, so that every step rounds, and awkward ones in the first row.
    pub fn passes(&mut self, passes: RowPasses, dtype: DType) -> Result<Vec<Buffer>> {
        let [rows, cols] = [21, 139];
        let is_wide = |pass: usize, formula: Formula<'_>| {
            formula.combine().is_some() || pass == passes.earlier()
        };
        let mut tensors = Vec::new();
        for tensor in 0..passes.tensors() {
            let (mut stored, mut width, mut is_mask) = (dtype, cols, false);
            for (pass, (formula, origins)) in passes.iter().enumerate() {
                let own = origins.iter().position(|&it| it == Origin::Tensor(tensor as u8));
                let Some(input) = own else { continue };
                stored = if formula.takes_integers(input) { DType::I32 } else { stored };
                width = if is_wide(pass, formula) { width } else { 1 };
                is_mask |= (formula, input) == (Function::Softmax.into(), 1);
            }
            let values = self.elements(stored, rows * width, |random, index| match is_mask {
                true => encode(dtype, f32::from(random.below(8) == 0)),
                false if index < width && random.below(16) == 0 => awkward(random, dtype),
                false => encode(dtype, random.in_binades(-2, 2)),
            })?;
            tensors.push((values, stored, [0, 0, width, usize::from(width > 1)]));
        }
        let of_rows = (0..passes.earlier()).map(|_| self.poison(DType::F32, rows));
        let mut results =
            of_rows.chain([self.poison(dtype, rows * cols)]).collect::<Result<Vec<_>>>()?;
        let each = passes.iter().zip(&mut results).enumerate();
        let each = each.map(|(pass, ((formula, origins), out))| {
            let (mut inputs, mut earlier) = ([None; MAX_INPUTS], [None; MAX_INPUTS]);
            for (input, origin) in origins.into_iter().enumerate() {
                match origin {
                    Origin::Pass(pass) => earlier[input] = Some(pass.into()),
                    Origin::Tensor(tensor) => {
                        let (buffer, stored, strides) = &tensors[usize::from(tensor)];
                        let values = buffer.input(*stored);
                        inputs[input] = Some(op::Laid { values, strides: *strides });
                    }
                }
            }
            let shape = [1, 1, rows, if is_wide(pass, formula) { cols } else { 1 }];
            let parameters = [0.9, 1.1, 0.07, 0.21, -1.3, 0.6, 2.9, -0.4].map(f32::to_bits);
            op::Pass {
                terms: op::Terms { formula, shape, inputs, parameters, key: None },
                earlier,
                divisor: if formula.combine().is_some() { 1.0 + 0.7 * pass as f32 } else { 1.0 },
                out: out.output(if pass == passes.earlier() { dtype } else { DType::F32 }),
            }
        });
        let op = op::Passes(each.collect());
        self.backend.passes(op.checked(self.backend.id())?).map(|()| results)
    }
}
