//! The MLP of a transformer.

use samebits_core::Result;

use super::{
    Activation, Generator, LayerOptions, Linear, LinearSaved, Norm, NormSaved, Pass, State,
};
use crate::debug::LayerName;
use crate::ops::layers::activation::activated;
use crate::{Device, Tensor};

/// A norm, a product, an activation and another product.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LayerNormMLP {
    /// The norm, whose names start with `layer_norm_`.
    pub layer_norm: Norm,
    /// The first product, whose names start with `fc1_`.
    pub fc1: Linear,
    /// The second, whose names start with `fc2_`.
    pub fc2: Linear,
    activation: Activation,
}

/// What a [`LayerNormMLP`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct LayerNormMLPSaved {
    norm: NormSaved,
    fc1: LinearSaved,
    preactivation: Tensor,
    fc2: LinearSaved,
}

impl LayerNormMLP {
    /// From `hidden` to `ffn`, or twice that before a gated activation, and back.
    pub fn new(
        device: &Device,
        hidden: usize,
        ffn: usize,
        options: &LayerOptions,
        generator: &mut Generator,
    ) -> Result<Self> {
        let activation = options.activation;
        let layer = Self {
            layer_norm: Norm::new(device, hidden, options)?,
            fc1: Linear::new(
                device,
                hidden,
                ffn.saturating_mul(1 + usize::from(activation.is_gated())),
                options,
                generator,
            )?,
            fc2: Linear::new(device, ffn, hidden, options, generator)?,
            activation,
        };
        Ok(layer.named(&options.layer_name()))
    }

    pub(super) fn named(self, name: &LayerName) -> Self {
        Self {
            fc1: self.fc1.named(name.child("fc1")),
            fc2: self.fc2.named(name.child("fc2")),
            ..self
        }
    }

    /// Its parameters and its scaling state.
    pub fn state(&mut self) -> State<'_> {
        State::default()
            .join("layer_norm_", self.layer_norm.state())
            .join("fc1_", self.fc1.state())
            .join("fc2_", self.fc2.state())
    }

    /// The output, of the input's shape.
    pub fn forward(
        &mut self,
        x: &Tensor,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, LayerNormMLPSaved)> {
        let ((preactivation, fc1), norm) = self.layer_norm.before(&mut self.fc1, x, pass)?;
        let (y, fc2) =
            self.fc2.forward_of(&mut activated(self.activation, &preactivation)?, pass)?;
        Ok((y, LayerNormMLPSaved { norm, fc1, preactivation, fc2 }))
    }

    /// The gradient of the input.
    pub fn backward(&mut self, saved: &LayerNormMLPSaved, dy: &Tensor) -> Result<Tensor> {
        let gradient =
            self.activation.gradient(&saved.preactivation, &self.fc2.backward(&saved.fc2, dy)?)?;
        self.layer_norm.backward(&saved.norm, &self.fc1.backward(&saved.fc1, &gradient)?)
    }
}
