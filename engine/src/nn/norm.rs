//! A norm with its parameters.

use samebits_core::{Result, host};

use super::{LayerOptions, Linear, LinearSaved, NormSaved, Normalization, Parameter, Pass, State};
use crate::ops::layers::norm::{NormRule, bias_gradient};
use crate::{Device, Tensor, convert};

/// LayerNorm or RMSNorm over the last dimension, with the parameters `weight` and, for LayerNorm, `bias`.
#[derive(Debug, Clone)]
pub struct Norm {
    rule: NormRule,
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Norm {
    /// One that starts with a gain of 1.
    pub fn new(device: &Device, width: usize, options: &LayerOptions) -> Result<Self> {
        options.validate()?;
        let filled = |value: f32| {
            let mut values = host::zeroed(width)?;
            values.fill(value);
            Parameter::new(convert(&device.tensor(&values, &[width])?, options.params_dtype)?)
        };
        Ok(Self {
            rule: options.norm_rule(),
            weight: filled(f32::from(!options.zero_centered_gamma))?,
            bias: (options.normalization == Normalization::LayerNorm)
                .then(|| filled(0.0))
                .transpose()?,
        })
    }

    /// Its parameters.
    pub fn state(&mut self) -> State<'_> {
        let state = State::default().with("weight", &mut self.weight);
        self.bias.iter_mut().fold(state, |state, bias| state.with("bias", bias))
    }

    /// The output, of the input's shape.
    pub fn forward(&self, x: &Tensor) -> Result<(Tensor, NormSaved)> {
        self.rule.apply(x, &self.weight.value, self.bias.as_ref().map(Parameter::value))
    }

    /// The output of a product that follows, which may compute this norm as it quantizes.
    pub(super) fn before(
        &self,
        linear: &mut Linear,
        x: &Tensor,
        pass: &mut Pass<'_>,
    ) -> Result<((Tensor, LinearSaved), NormSaved)> {
        let bias = self.bias.as_ref().map(Parameter::value);
        self.rule.then(x, &self.weight.value, bias, |y| linear.forward_of(y, pass))
    }

    /// The gradient of the input.
    pub fn backward(&mut self, saved: &NormSaved, dy: &Tensor) -> Result<Tensor> {
        let [dx, dweight] = saved.gradients(dy)?;
        self.weight.add_gradient(dweight)?;
        if let Some(bias) = &mut self.bias {
            bias.add_gradient(bias_gradient(dy)?)?;
        }
        Ok(dx)
    }
}
