//! A table of vectors, one for each token.

use samebits_core::Result;

use super::{Generator, LayerOptions, Parameter, State};
use crate::ops::layers::ensure_floats;
use crate::ops::layers::lookup::{lookup, lookup_gradient};
use crate::{Device, Tensor};

/// Looks tokens up in the parameter `weight`, [vocabulary, hidden].
#[derive(Debug, Clone)]
pub struct Embedding {
    weight: Parameter,
}

/// What an [`Embedding`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct EmbeddingSaved {
    tokens: Vec<u32>,
    vocabulary: usize,
    output_shape: Vec<usize>,
}

impl Embedding {
    /// For the tokens below `vocabulary`.
    pub fn new(
        device: &Device,
        vocabulary: usize,
        hidden: usize,
        options: &LayerOptions,
        generator: &mut Generator,
    ) -> Result<Self> {
        options.validate()?;
        Ok(Self {
            weight: Parameter::new(generator.normal(
                device,
                options.params_dtype,
                &[vocabulary, hidden],
                options.init_std,
            )?)?,
        })
    }

    /// Its parameter.
    pub fn state(&mut self) -> State<'_> {
        State::default().with("weight", &mut self.weight)
    }

    /// The vectors of row-major `tokens` of `shape`, as [..shape, hidden]. Tokens come from the host, so
    /// that a bad one is an error at once, and the backward pass can sort them.
    pub fn forward(&self, tokens: &[u32], shape: &[usize]) -> Result<(Tensor, EmbeddingSaved)> {
        let (y, vocabulary) =
            (lookup(&self.weight.value, tokens, shape)?, self.weight.value.shape()[0]);
        let saved =
            EmbeddingSaved { tokens: tokens.into(), vocabulary, output_shape: y.shape().into() };
        Ok((y, saved))
    }

    /// Adds to the gradient of the table. Tokens have none.
    pub fn backward(&mut self, saved: &EmbeddingSaved, dy: &Tensor) -> Result<()> {
        ensure_floats("Embedding", "the gradient", dy, &saved.output_shape)?;
        self.weight.add_gradient(lookup_gradient(&saved.tokens, saved.vocabulary, dy)?)
    }
}
