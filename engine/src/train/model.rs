//! An embedding, transformer layers with rotary positions, a norm, and a head in high precision.

use samebits_core::{Result, host};

use super::Config;
use crate::nn::{
    AttentionOptions, Embedding, EmbeddingSaved, Generator, LayerNormLinear, LayerNormLinearSaved,
    LayerOptions, Pass, Rotary, State, TransformerLayer, TransformerLayerSaved,
};
use crate::{Device, Tensor};

pub(super) const VOCABULARY: usize = 256;
const ROTARY_BASE: f64 = 10_000.0;

#[derive(Clone)]
pub(super) struct Model {
    embedding: Embedding,
    layers: Vec<TransformerLayer>,
    head: LayerNormLinear,
    attention: AttentionOptions,
}

pub(super) struct Saved {
    embedding: EmbeddingSaved,
    layers: Vec<TransformerLayerSaved>,
    head: LayerNormLinearSaved,
}

/// A run needs at least this: 16 bytes for each weight with its gradient and moments, and what each layer
/// keeps of a batch.
fn least_bytes(&Config { hidden, ffn, heads, layers, sequence, batch, .. }: &Config) -> usize {
    let weights = 2 * hidden * (hidden + ffn);
    let kept = (sequence * batch).saturating_mul(4 * hidden + ffn + heads * sequence);
    (16 * weights).saturating_add(kept.saturating_mul(2)).saturating_mul(layers)
}

impl Model {
    pub fn new(device: &Device, config: &Config, generator: &mut Generator) -> Result<Self> {
        let Config { hidden, ffn, heads, .. } = *config;
        // Many small allocations would each be granted, until the system ended the process.
        if device.info().uses_host_memory() {
            host::ensure_available(least_bytes(config))?;
        }
        let options = LayerOptions {
            params_dtype: config.dtype(),
            normalization: config.normalization,
            activation: config.activation,
            num_gqa_groups: Some(config.kv_heads),
            attention_dropout: config.dropout,
            hidden_dropout: config.dropout,
            ..LayerOptions::default()
        };
        let named = |name: String| LayerOptions { name: Some(name), ..options.clone() };
        let rotary = Some(Rotary::new(device, hidden / heads, config.sequence, ROTARY_BASE)?);
        Ok(Self {
            embedding: Embedding::new(device, VOCABULARY, hidden, &options, generator)?,
            layers: (0..config.layers)
                .map(|index| {
                    TransformerLayer::new(
                        device,
                        hidden,
                        ffn,
                        heads,
                        &named(format!("layers.{index}")),
                        generator,
                    )
                })
                .collect::<Result<_>>()?,
            head: LayerNormLinear::new(
                device,
                hidden,
                VOCABULARY,
                &named("head".into()),
                generator,
            )?,
            attention: AttentionOptions { rotary, ..AttentionOptions::default() },
        })
    }

    pub fn state(&mut self) -> State<'_> {
        let layers = self.layers.iter_mut().enumerate();
        let state = State::default().join("embedding.", self.embedding.state());
        layers
            .fold(state, |state, (index, layer)| {
                state.join(&format!("layers.{index}."), layer.state())
            })
            .join("head.", self.head.state())
    }

    /// The logits of tokens of [sequence, batch].
    pub fn forward(
        &mut self,
        tokens: &[u32],
        shape: [usize; 2],
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, Saved)> {
        let ((mut x, embedding), mut layers) =
            (self.embedding.forward(tokens, &shape)?, Vec::new());
        for layer in &mut self.layers {
            let (y, saved) = layer.forward(&x, &self.attention, pass)?;
            layers.push(saved);
            x = y;
        }
        let (logits, head) = self.head.forward(&x, &mut pass.in_high_precision())?;
        Ok((logits, Saved { embedding, layers, head }))
    }

    pub fn backward(&mut self, saved: Saved, dlogits: &Tensor) -> Result<()> {
        let mut gradient = self.head.backward(&saved.head, dlogits)?;
        for (layer, saved) in self.layers.iter_mut().zip(saved.layers).rev() {
            gradient = layer.backward(&saved, &gradient)?;
        }
        self.embedding.backward(&saved.embedding, &gradient)
    }
}
