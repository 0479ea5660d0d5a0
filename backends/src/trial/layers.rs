//! The probes of the layers' kernels, and of statistics.

use samebits_core::layer_math::Constants;
use samebits_core::op::{self, Measure, Op, Per};
use samebits_core::statistics_math::RUN;
use samebits_core::{Block, Buffer, DType, Function, MAX_INPUTS, Result, Tiling};

use super::bench::{Bench, awkward, encode};

impl Bench<'_> {
    /// Values of like size, so that every step rounds.
    pub fn layer(
        &mut self,
        function: Function,
        per: Per,
        dtype: DType,
        [rows, cols]: [usize; 2],
    ) -> Result<Vec<Buffer>> {
        let backend = self.backend;
        let has_mask =
            matches!(function, Function::MaxScore | Function::SumOfExps | Function::Softmax);
        let buffers = (0..function.inputs()).map(|input| {
            let is_squared = function == Function::AdamStep && input == 2;
            self.elements(dtype, rows * cols, |random, index| match random.in_binades(-2, 2) {
                _ if has_mask && input == 1 => encode(dtype, f32::from(random.below(8) == 0)),
                _ if index < cols / 2 && random.below(function.inputs()) == 0 => {
                    awkward(random, dtype)
                }
                value => encode(dtype, if is_squared { value.abs() } else { value }),
            })
        });
        let (buffers, mut inputs) = (buffers.collect::<Result<Vec<_>>>()?, [None; MAX_INPUTS]);
        let strides = [0, 0, cols, 1];
        for (input, buffer) in inputs.iter_mut().zip(&buffers) {
            *input = Some(op::Laid { values: buffer.input(dtype), strides });
        }
        let constants = Constants { k: [0.9, 1.1, 0.07, 0.21], key: [1, 2], threshold: 1 << 13 };
        let terms = op::Terms { function, shape: [1, 1, rows, cols], inputs, constants };
        if function.combine().is_none() {
            let mut result = self.poison(dtype, rows * cols)?;
            let op = op::Map { terms, out: result.output(dtype), out_strides: strides };
            return backend.map(op.checked(backend.id())?).map(|()| vec![result]);
        }
        let mut result = self.poison(DType::F32, if per == Per::Row { rows } else { cols })?;
        let op = op::Fold { terms, per, divisor: 72.0, out: result.output(DType::F32) };
        backend.fold(op.checked(backend.id())?).map(|()| vec![result])
    }

    /// Row n of the result sums the rows of `x` that n + 1 divides, and the last sums none.
    pub fn sum_rows(&mut self, dtype: DType) -> Result<Vec<Buffer>> {
        let (rows, cols) = (20, 67);
        let x = self.floats(dtype, rows * cols, 4, cols / 2)?;
        let (mut starts, mut sources) = (vec![0], Vec::new());
        for step in 1..=rows {
            sources.extend((step as u32..rows as u32).step_by(step));
            starts.push(sources.len() as u32);
        }
        let sum = |from_negative_zero| {
            let mut result = self.poison(dtype, rows * cols)?;
            let op = op::SumRows {
                x: x.input(dtype),
                cols,
                starts: &starts,
                sources: &sources,
                from_negative_zero,
                out: result.output(dtype),
            };
            self.backend.sum_rows(op.checked(self.backend.id())?).map(|()| result)
        };
        [false, true].into_iter().map(sum).collect()
    }

    fn measured(&self, x: &Buffer, dtype: DType, measure: Measure<'_>) -> Result<Buffer> {
        let x = x.input(dtype);
        let mut result = self.poison(DType::F32, op::product(&measure.shape(x.len)))?;
        let op = op::Statistics { x, measure, out: result.output(DType::F32) };
        self.backend.statistics(op.checked(self.backend.id())?).map(|()| result)
    }

    pub fn statistics(&mut self, dtype: DType) -> Result<Vec<Buffer>> {
        let len = RUN + 203;
        let (x, y) = (self.floats(dtype, len, 4, 8)?, self.floats(DType::F32, len, 4, 8)?);
        let (extent, scale) =
            (self.upload(&[321.5f32, 2e4, 31.0, 30.0, -0.07])?, self.upload(&[0.03f32])?);
        let (extent, limit) = (extent.input(DType::F32), Some((scale.input(DType::F32), 448.0)));
        let error = Measure::Error { extent, y: y.input(DType::F32), limit };
        [Measure::Extent, Measure::Spread(extent), error]
            .into_iter()
            .map(|measure| self.measured(&x, dtype, measure))
            .collect()
    }

    pub fn block_range(&mut self) -> Result<Vec<Buffer>> {
        let tiling = Tiling::new(Block::Tile(2, 32), 35, 67)?;
        let x = self.floats(DType::F32, tiling.elements(), 20, 48)?;
        Ok(vec![self.measured(&x, DType::F32, Measure::BlockRange(tiling))?])
    }
}
