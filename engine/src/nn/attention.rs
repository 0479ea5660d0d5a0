//! Self-attention, between the projections.

use samebits_core::op::ensure_dtype;
use samebits_core::{DType, Result, ensure};

use super::{LayerOptions, Pass, Rotary};
use crate::Tensor;
use crate::ops::attention::{Attention, Real, Tokens};
use crate::ops::layers::dropout::ensure_probability;
use crate::ops::layers::rotary::Turns;
use crate::setters::setters;
use samebits_core::op::unpadded;

/// What each position may see, and how positions are told apart. By default: causal, without padding
/// or rotary positions.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Whether a position sees only itself and those before it.
    pub causal: bool,
    /// Bytes of [batch, sequence], which are not zero at padding. Padding sees nothing and is not seen.
    pub padding: Option<Tensor>,
    /// How many positions before itself a position sees, and after itself unless it is causal. By default, all.
    pub window: Option<usize>,
    /// Turns queries and keys. Positions count from the first token that is not padding.
    pub rotary: Option<Rotary>,
}

setters!(AttentionOptions { causal: bool, padding: Tensor, window: usize, rotary: Rotary });

impl Default for AttentionOptions {
    fn default() -> Self {
        Self { causal: true, padding: None, window: None, rotary: None }
    }
}

/// The heads of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// Of queries.
    pub heads: usize,
    /// The heads of keys, and of values.
    pub groups: usize,
    /// The elements of a head.
    pub head_size: usize,
}

/// What the backward pass needs.
#[derive(Debug, Clone)]
pub(super) struct Attended {
    attention: Attention,
    turns: Option<Turns>,
    qkv: [Tensor; 3],
    y: Tensor,
    totals: Tensor,
}

impl Geometry {
    /// For so many heads of queries, by the options of a layer.
    pub fn new(hidden: usize, heads: usize, options: &LayerOptions) -> Result<Self> {
        let groups = options.num_gqa_groups.unwrap_or(heads);
        ensure!(heads > 0, Option, "attention needs at least one head");
        ensure!(
            groups > 0 && heads.is_multiple_of(groups),
            Option,
            "{heads} heads cannot share {groups} heads of keys and values equally"
        );
        ensure!(
            options.kv_channels.is_some() || hidden.is_multiple_of(heads),
            Option,
            "a hidden size of {hidden} does not divide into {heads} heads"
        );
        let head_size = options.kv_channels.unwrap_or(hidden / heads);
        ensure!(head_size > 0, Option, "the size of a head is 0");
        Ok(Self { heads, groups, head_size })
    }

    /// The widths of the queries, the keys and the values.
    pub fn widths(&self) -> [usize; 3] {
        [self.heads, self.groups, self.groups].map(|heads| heads.saturating_mul(self.head_size))
    }
}

impl AttentionOptions {
    /// The padding's bytes, on the host.
    fn padding_bytes(&self, shape: [usize; 2]) -> Result<Option<Vec<u8>>> {
        let Some(padding) = &self.padding else { return Ok(None) };
        ensure_dtype("attention", "the padding mask", padding.dtype(), &[DType::U8, DType::Bool])?;
        ensure!(
            padding.shape() == shape,
            Shape,
            "attention: the padding mask is {:?}; expected [batch, sequence], which is {shape:?}",
            padding.shape()
        );
        padding.to_bytes().map(Some)
    }
}

impl Attended {
    /// Attends over `projected`, [sequence, batch, queries | keys | values]. It draws its mask of dropout.
    pub fn new(
        geometry: Geometry,
        projected: &Tensor,
        options: &AttentionOptions,
        probability: f64,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, Self)> {
        ensure_probability("attention_dropout", probability)?;
        let ([len, batch], size) = ([0, 1].map(|axis| projected.shape()[axis]), geometry.head_size);
        let padding = options.padding_bytes([batch, len])?;
        let turns = options.rotary.as_ref().map(|table| {
            let first =
                |item| padding.as_ref().map_or(0, |it| unpadded(&it[item * len..][..len]).start);
            let firsts = Vec::from_iter((0..batch.min(projected.len())).map(first));
            let positions = (0..len.min(projected.len())).flat_map(|token| {
                firsts.iter().map(move |&first| token.saturating_sub(first) as i64)
            });
            table.turns(positions.collect())
        });
        let (turns, widths) = (turns.transpose()?, geometry.widths());
        let part = |index: usize| {
            let part = projected.narrow(2, widths[..index].iter().sum(), widths[index])?;
            let heads = part.reshape(&[len, batch, widths[index] / size, size])?;
            match &turns {
                Some(turns) if index < 2 => turns.turn(&heads, 1.0),
                _ => heads.contiguous(),
            }
        };
        let qkv = [part(0)?, part(1)?, part(2)?];

        let tokens =
            Tokens { real: padding.map_or(Real::All, Real::Unpadded), ..Tokens::default() };
        let attention = Attention {
            tokens: [tokens.clone(), tokens],
            window: [options.window, if options.causal { Some(0) } else { options.window }],
            dropout: pass.draw_mask(probability),
            accumulate: pass.accumulate(),
            ..Attention::default()
        };
        let (y, totals) = attention.forward(qkv.each_ref())?;
        Ok((y.reshape(&[len, batch, widths[0]])?, Self { attention, turns, qkv, y, totals }))
    }

    /// The gradient of `projected`.
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let (saved, dy) = ((&self.y, &self.totals), dy.reshape(self.y.shape())?);
        let (mut parts, _) = self.attention.backward(self.qkv.each_ref(), saved, &dy, false)?;
        for (index, part) in parts.iter_mut().enumerate() {
            if let Some(turns) = self.turns.as_ref().filter(|_| index < 2) {
                *part = turns.turn(part, -1.0)?;
            }
            let shape = part.shape();
            *part = part.reshape(&[shape[0], shape[1], shape[2] * shape[3]])?;
        }
        Tensor::concatenate(&parts, 2)
    }
}
