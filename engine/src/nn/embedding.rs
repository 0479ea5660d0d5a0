//! A table of vectors, one for each token.

use samebits_core::Result;

use super::{Generator, LayerOptions, Parameter, State};
use crate::ops::layers::ensure_floats;
use crate::ops::layers::lookup::{lookup, lookup_gradient, upload_tokens};
use crate::{Device, Tensor};

/// Looks tokens up in the parameter `weight`, [vocabulary, hidden].
#[derive(Debug, Clone)]
pub struct Embedding {
    weight: Parameter,
}

/// What an [`Embedding`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct EmbeddingSaved {
    tokens: Tensor,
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

    /// The vectors of row-major `tokens` of `shape`, as [..shape, hidden]. A bad token is an error at once.
    pub fn forward(&self, tokens: &[u32], shape: &[usize]) -> Result<(Tensor, EmbeddingSaved)> {
        let table = &self.weight.value;
        self.lookup(&upload_tokens(table.device(), tokens, shape, table.shape()[0])?)
    }

    /// The same for integer tokens on the device. A bad one is the error of the device's next read.
    pub fn lookup(&self, tokens: &Tensor) -> Result<(Tensor, EmbeddingSaved)> {
        let (y, vocabulary) = (lookup(&self.weight.value, tokens)?, self.weight.value.shape()[0]);
        let saved =
            EmbeddingSaved { tokens: tokens.clone(), vocabulary, output_shape: y.shape().into() };
        Ok((y, saved))
    }

    /// Adds to the gradient of the table. Tokens have none.
    pub fn backward(&mut self, saved: &EmbeddingSaved, dy: &Tensor) -> Result<()> {
        ensure_floats("Embedding", "the gradient", dy, &saved.output_shape)?;
        self.weight.add_gradient(lookup_gradient(&saved.tokens, saved.vocabulary, dy)?)
    }
}
