//! The probes of gather and scatter.

use samebits_core::op::{self, Indices, Op, product};
use samebits_core::{Buffer, DType, Result};

use super::bench::Bench;

const SHAPE: [usize; 3] = [2, 40, 13];
/// Short, so that many indices meet.
const LEN: usize = 7;
/// An index for each element, and one for each row.
const STRIDES: [[usize; 3]; 2] = [[40 * 13, 13, 1], [0, 1, 0]];

fn laid(indices: &Buffer, strides: [usize; 3]) -> Indices<'_> {
    Indices { values: indices.input(DType::I64), strides, shape: SHAPE, len: LEN }
}

impl Bench<'_> {
    fn indices(&mut self) -> Result<Buffer> {
        let indices = Vec::from_iter((0..product(&SHAPE)).map(|_| self.random.below(LEN) as i64));
        self.upload(&indices)
    }

    /// So many rows in each plane. Integers get the bits of floats.
    fn planes(&mut self, dtype: DType, rows: usize) -> Result<Buffer> {
        let bytes = SHAPE[0] * rows * SHAPE[2] * dtype.size();
        self.floats(DType::F32, bytes.div_ceil(4), 4, 8)
    }

    pub fn gather(&mut self, dtype: DType) -> Result<Vec<Buffer>> {
        let (indices, source) = (self.indices()?, self.planes(dtype, LEN)?);
        let source = samebits_core::Input { len: SHAPE[0] * LEN * SHAPE[2], ..source.input(dtype) };
        let gather = |strides| {
            let mut result = self.poison(dtype, product(&SHAPE))?;
            let op =
                op::Gather { indices: laid(&indices, strides), source, out: result.output(dtype) };
            self.backend.gather(op.checked(self.backend.id())?).map(|()| result)
        };
        STRIDES.into_iter().map(gather).collect()
    }

    pub fn scatter(&mut self, dtype: DType, adds: bool) -> Result<Vec<Buffer>> {
        let (indices, source) = (self.indices()?, self.planes(dtype, SHAPE[1])?);
        let scatter = |strides| {
            let (mut result, source) = (self.planes(dtype, LEN)?, source.input(dtype));
            let indices = laid(&indices, strides);
            let op = op::Scatter { indices, source, adds, out: result.output(dtype) };
            self.backend.scatter(op.checked(self.backend.id())?).map(|()| result)
        };
        STRIDES.into_iter().map(scatter).collect()
    }
}
