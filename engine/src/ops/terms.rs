//! Builds calls of the elementwise skeleton.

use samebits_core::layer_math::Constants;
use samebits_core::op::{self, Laid, Per};
use samebits_core::{DType, Function, MAX_INPUTS, Result};

use super::copy::Strided;
use crate::device::Internals;
use crate::{Device, Tensor};

/// A function over a box of positions. Inputs are added in the order that its formula takes them, and
/// one that is `None` is +0.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    device: &'a Device,
    terms: op::Terms<'a>,
    added: usize,
}

/// The strides of a box that fills its tensor.
pub(crate) fn dense([_, second, third, cols]: [usize; 4]) -> Strided {
    let plane = third.saturating_mul(cols);
    Strided { offset: 0, strides: [second.saturating_mul(plane), plane, cols, 1] }
}

impl<'a> Terms<'a> {
    pub fn over(device: &'a Device, function: Function, shape: [usize; 4]) -> Self {
        let terms = op::Terms {
            function,
            shape,
            inputs: [None; MAX_INPUTS],
            constants: Constants::default(),
        };
        Self { device, terms, added: 0 }
    }

    /// Over `x` as a matrix, with `x` as the first input.
    pub fn of(function: Function, x: &'a Tensor) -> Self {
        let [rows, cols] = x.as_matrix();
        Self::over(x.device(), function, [1, 1, rows, cols]).each(x)
    }

    pub fn laid(mut self, tensor: impl Into<Option<&'a Tensor>>, at: Strided) -> Self {
        let lay = |tensor: &'a Tensor| Laid {
            values: tensor.input().skip(at.offset),
            strides: at.strides,
        };
        self.terms.inputs[self.added] = tensor.into().map(lay);
        Self { added: self.added + 1, ..self }
    }

    /// An element for each position.
    pub fn each(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.laid(tensor, dense(self.terms.shape))
    }

    pub fn per_row(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        let [_, second, third, _] = self.terms.shape;
        self.laid(
            tensor,
            Strided { offset: 0, strides: [second.saturating_mul(third), third, 1, 0] },
        )
    }

    pub fn per_column(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.laid(tensor, Strided::rows(0, 0))
    }

    pub fn scalar(self, tensor: &'a Tensor) -> Self {
        self.laid(tensor, Strided { offset: 0, strides: [0; 4] })
    }

    pub fn constants<const N: usize>(mut self, k: [f32; N]) -> Self {
        self.terms.constants.k[..N].copy_from_slice(&k);
        self
    }

    pub fn noise(mut self, key: [u32; 2], threshold: u32) -> Self {
        self.terms.constants = Constants { key, threshold, ..self.terms.constants };
        self
    }

    /// The terms as a new tensor, whose shape has as many elements as the box.
    pub fn store(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut out = self.device.empty(dtype, shape)?;
        self.store_in(&mut out, dense(self.terms.shape))?;
        Ok(out)
    }

    pub fn store_like(self, other: &Tensor) -> Result<Tensor> {
        self.store(other.dtype(), other.shape())
    }

    pub fn store_in(self, out: &mut Tensor, at: Strided) -> Result<()> {
        let op = op::Map {
            terms: self.terms,
            out: out.output()?.skip(at.offset),
            out_strides: at.strides,
        };
        self.device.backend().map(self.device.check(op)?)
    }

    /// The f32 total of each row or column.
    pub fn total(self, per: Per) -> Result<Tensor> {
        self.fold(per, 1.0)
    }

    /// The f32 mean of each row.
    pub fn mean(self) -> Result<Tensor> {
        self.fold(Per::Row, self.terms.shape[3] as f32)
    }

    fn fold(self, per: Per, divisor: f32) -> Result<Tensor> {
        let lines = self.terms.matrix()[usize::from(per == Per::Column)];
        let mut out = self.device.empty(DType::F32, &[lines])?;
        let op = op::Fold { terms: self.terms, per, divisor, out: out.output()? };
        self.device.backend().fold(self.device.check(op)?)?;
        Ok(out)
    }
}

/// a + b for tensors of one shape, in the type of `a`.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Terms::of(Function::Blend, a).each(b).constants([1.0, 1.0]).store_like(a)
}
