//! Builds calls of the named formulas.

use samebits_core::formula::PARAMETERS;
use samebits_core::op::{self, Laid, Per};
use samebits_core::{DType, Function, MAX_INPUTS, Output, Result};

use super::copy::Strided;
use crate::device::Internals;
use crate::{Device, Tensor};

/// A function over a box of positions. Inputs are added in the order that its formula takes them, and
/// one that is `None` is +0.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub device: &'a Device,
    function: Function,
    pub shape: [usize; 4],
    inputs: [Option<(&'a Tensor, Strided)>; MAX_INPUTS],
    parameters: [u32; PARAMETERS],
    key: Option<&'a Tensor>,
    earlier: [Option<usize>; MAX_INPUTS],
    divisor: f32,
    added: usize,
}

/// The strides of a box that fills its tensor.
pub(crate) fn dense([_, second, third, cols]: [usize; 4]) -> Strided {
    let plane = third.saturating_mul(cols);
    Strided { offset: 0, strides: [second.saturating_mul(plane), plane, cols, 1] }
}

impl<'a> Terms<'a> {
    pub fn over(device: &'a Device, function: Function, shape: [usize; 4]) -> Self {
        let (inputs, parameters) = ([None; MAX_INPUTS], [0; PARAMETERS]);
        Self {
            device,
            function,
            shape,
            inputs,
            parameters,
            key: None,
            earlier: [None; MAX_INPUTS],
            divisor: 1.0,
            added: 0,
        }
    }

    /// Over `x` as a matrix, with `x` as the first input.
    pub fn of(function: Function, x: &'a Tensor) -> Self {
        let [rows, cols] = x.as_matrix();
        Self::over(x.device(), function, [1, 1, rows, cols]).each(x)
    }

    pub fn laid(mut self, tensor: impl Into<Option<&'a Tensor>>, at: Strided) -> Self {
        self.inputs[self.added] = tensor.into().map(|tensor| (tensor, at));
        Self { added: self.added + 1, ..self }
    }

    /// An element for each position.
    pub fn each(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.laid(tensor, dense(self.shape))
    }

    pub fn per_row(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        let [_, second, third, _] = self.shape;
        self.laid(
            tensor,
            Strided { offset: 0, strides: [second.saturating_mul(third), third, 1, 0] },
        )
    }

    /// What an earlier formula of a [`Deferred`](super::deferred::Deferred) has given for the row.
    pub fn of_pass(mut self, pass: impl Into<Option<usize>>) -> Self {
        self.earlier[self.added] = pass.into();
        Self { added: self.added + 1, ..self }
    }

    /// Makes the total of a row its mean.
    pub fn averaged(self) -> Self {
        Self { divisor: self.shape[3] as f32, ..self }
    }

    pub fn per_column(self, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.laid(tensor, Strided::rows(0, 0))
    }

    pub fn scalar(self, tensor: &'a Tensor) -> Self {
        self.laid(tensor, Strided { offset: 0, strides: [0; 4] })
    }

    pub fn constants<const N: usize>(mut self, k: [f32; N]) -> Self {
        self.parameters[..N].copy_from_slice(&k.map(f32::to_bits));
        self
    }

    /// The two `I32` that a random formula draws by.
    pub fn key(self, key: &'a Tensor) -> Self {
        Self { key: Some(key), ..self }
    }

    fn descriptor(self) -> Result<op::Terms<'a>> {
        let (Self { shape, parameters, .. }, mut inputs) = (self, [None; MAX_INPUTS]);
        for (slot, input) in inputs.iter_mut().zip(self.inputs) {
            if let Some((tensor, Strided { offset, strides })) = input {
                *slot = Some(Laid { values: tensor.input()?.skip(offset), strides });
            }
        }
        let key = self.key.map(Tensor::input).transpose()?;
        Ok(op::Terms { formula: self.function.into(), shape, inputs, parameters, key })
    }

    pub fn pass<'b>(self, out: Output<'b>) -> Result<op::Pass<'b>>
    where
        'a: 'b,
    {
        Ok(op::Pass {
            terms: self.descriptor()?,
            earlier: self.earlier,
            divisor: self.divisor,
            out,
        })
    }

    /// The terms as a new tensor, whose shape has as many elements as the box.
    pub fn store(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut out = self.device.empty(dtype, shape)?;
        self.store_in(&mut out, dense(self.shape))?;
        Ok(out)
    }

    pub fn store_like(self, other: &Tensor) -> Result<Tensor> {
        self.store(other.dtype(), other.shape())
    }

    pub fn store_in(self, out: &mut Tensor, at: Strided) -> Result<()> {
        let op = op::Map {
            terms: self.descriptor()?,
            out: out.output()?.skip(at.offset),
            out_strides: at.strides,
        };
        self.device.backend().map(self.device.check(op)?)
    }

    /// The f32 total of each row or column.
    pub fn total(self, per: Per) -> Result<Tensor> {
        let terms = self.descriptor()?;
        let lines = terms.matrix()[usize::from(per == Per::Column)];
        let mut out = self.device.empty(DType::F32, &[lines])?;
        let op = op::Fold { terms, per, divisor: self.divisor, out: out.output()? };
        self.device.backend().fold(self.device.check(op)?)?;
        Ok(out)
    }
}

/// a + b for tensors of one shape, in the type of `a`.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Terms::of(Function::Blend, a).each(b).constants([1.0, 1.0]).store_like(a)
}
