//! A norm and then a product.

use samebits_core::Result;

use super::{Generator, LayerOptions, Linear, LinearSaved, Norm, NormSaved, Pass, State};
use crate::{Device, Tensor};

/// A [`Norm`] and then a [`Linear`]. To have the norm's output as well, run the two in turn.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LayerNormLinear {
    /// The norm, whose names start with `layer_norm_`.
    pub layer_norm: Norm,
    /// The product.
    pub linear: Linear,
}

/// What a [`LayerNormLinear`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct LayerNormLinearSaved(NormSaved, LinearSaved);

impl LayerNormLinear {
    /// For inputs of [..., inputs].
    pub fn new(
        device: &Device,
        inputs: usize,
        outputs: usize,
        options: &LayerOptions,
        generator: &mut Generator,
    ) -> Result<Self> {
        Ok(Self {
            layer_norm: Norm::new(device, inputs, options)?,
            linear: Linear::new(device, inputs, outputs, options, generator)?,
        })
    }

    /// Its parameters and its scaling state.
    pub fn state(&mut self) -> State<'_> {
        State::default().join("layer_norm_", self.layer_norm.state()).join("", self.linear.state())
    }

    /// The output, [..., outputs].
    pub fn forward(
        &mut self,
        x: &Tensor,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, LayerNormLinearSaved)> {
        let ((y, linear), norm) = self.layer_norm.before(&mut self.linear, x, pass)?;
        Ok((y, LayerNormLinearSaved(norm, linear)))
    }

    /// The gradient of the input.
    pub fn backward(&mut self, saved: &LayerNormLinearSaved, dy: &Tensor) -> Result<Tensor> {
        self.layer_norm.backward(&saved.0, &self.linear.backward(&saved.1, dy)?)
    }
}
