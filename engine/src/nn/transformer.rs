//! One block of a transformer.

use samebits_core::Result;

use super::{
    AttentionOptions, Generator, LayerNormMLP, LayerNormMLPSaved, LayerOptions, MultiheadAttention,
    MultiheadAttentionSaved, Norm, NormSaved, Pass, State,
};
use crate::ops::layers::dropout::{Dropout, dropout};
use crate::ops::layers::ensure_floats;
use crate::ops::terms::add;
use crate::{Device, Tensor};

/// h = x + dropout(attention(norm(x))), and y = h + dropout(mlp(norm(h))), over [sequence, batch, hidden].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TransformerLayer {
    /// The first branch.
    pub self_attention: MultiheadAttention,
    /// The second.
    pub layernorm_mlp: LayerNormMLP,
    /// With `output_layernorm`, the norm of y, which takes the place of the one before attention.
    pub layernorm: Option<Norm>,
    dropout: f64,
}

/// What a [`TransformerLayer`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct TransformerLayerSaved {
    shape: Vec<usize>,
    attention: MultiheadAttentionSaved,
    mlp: LayerNormMLPSaved,
    masks: [Option<Dropout>; 2],
    norm: Option<NormSaved>,
}

impl TransformerLayer {
    /// With an MLP of width `ffn`, and so many heads of queries.
    pub fn new(
        device: &Device,
        hidden: usize,
        ffn: usize,
        heads: usize,
        options: &LayerOptions,
        generator: &mut Generator,
    ) -> Result<Self> {
        let for_attention =
            LayerOptions { input_layernorm: !options.output_layernorm, ..options.clone() };
        let name = options.layer_name();
        Ok(Self {
            self_attention: MultiheadAttention::new(
                device,
                hidden,
                heads,
                &for_attention,
                generator,
            )?
            .named(&name.child("self_attention")),
            layernorm_mlp: LayerNormMLP::new(device, hidden, ffn, options, generator)?
                .named(&name.child("layernorm_mlp")),
            layernorm: options
                .output_layernorm
                .then(|| Norm::new(device, hidden, options))
                .transpose()?,
            dropout: options.hidden_dropout,
        })
    }

    /// Its parameters and its scaling state.
    pub fn state(&mut self) -> State<'_> {
        State::default()
            .join("self_attention.", self.self_attention.state())
            .join("layernorm_mlp.", self.layernorm_mlp.state())
            .join("layernorm.", self.layernorm.as_mut().map(Norm::state).unwrap_or_default())
    }

    /// The output, of the input's shape.
    pub fn forward(
        &mut self,
        x: &Tensor,
        options: &AttentionOptions,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, TransformerLayerSaved)> {
        let (branch, attention) = self.self_attention.forward(x, options, pass)?;
        let first_mask = pass.draw_mask(self.dropout);
        let h = dropout(&branch, first_mask.as_ref(), Some(x))?;
        let (branch, mlp) = self.layernorm_mlp.forward(&h, pass)?;
        let masks = [first_mask, pass.draw_mask(self.dropout)];
        let y = dropout(&branch, masks[1].as_ref(), Some(&h))?;
        let (normalized, norm) =
            self.layernorm.as_ref().map(|norm| norm.forward(&y)).transpose()?.unzip();
        Ok((
            normalized.unwrap_or(y),
            TransformerLayerSaved { shape: x.shape().into(), attention, mlp, masks, norm },
        ))
    }

    /// The gradient of the input.
    pub fn backward(&mut self, saved: &TransformerLayerSaved, dy: &Tensor) -> Result<Tensor> {
        ensure_floats("TransformerLayer", "the gradient", dy, &saved.shape)?;
        let dy = match self.layernorm.as_mut().zip(saved.norm.as_ref()) {
            Some((norm, saved)) => norm.backward(saved, dy)?,
            None => dy.clone(),
        };
        let dh = add(
            &self
                .layernorm_mlp
                .backward(&saved.mlp, &dropout(&dy, saved.masks[1].as_ref(), None)?)?,
            &dy,
        )?;
        add(
            &self
                .self_attention
                .backward(&saved.attention, &dropout(&dh, saved.masks[0].as_ref(), None)?)?,
            &dh,
        )
    }
}
