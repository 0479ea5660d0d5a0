//! Scaled dot-product attention, between the projections. It is composed of batched products and a
//! softmax, and keeps the probabilities for the backward pass.

use samebits_core::{Accumulate, DType, Error, Result, ensure};

use super::pass::product_options;
use super::{LayerOptions, Pass, Rotary};
use crate::ops::copy::Strided;
use crate::ops::layers::dropout::{Dropout, dropout, ensure_probability};
use crate::ops::layers::ensure_width;
use crate::ops::layers::rotary::Heads;
use crate::ops::layers::softmax::{mask, softmax, softmax_gradient};
use crate::ops::terms::dense;
use crate::setters::setters;
use crate::{Operand, Tensor, gemm};

/// What each position may see, and how positions are told apart. By default: causal, without padding
/// or rotary positions.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Whether a position sees only itself and those before it.
    pub causal: bool,
    /// Bytes of [batch, sequence], which are not zero at padding. Padding sees nothing and is not seen.
    pub padding: Option<Tensor>,
    /// Turns queries and keys.
    pub rotary: Option<Rotary>,
}

setters!(AttentionOptions { causal: bool, padding: Tensor, rotary: Rotary });

impl Default for AttentionOptions {
    fn default() -> Self {
        Self { causal: true, padding: None, rotary: None }
    }
}

/// The heads of a layer. The queries of a group are neighbours, so they are the rows of one matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// Of queries.
    pub heads: usize,
    /// The heads of keys, and of values.
    pub groups: usize,
    /// The elements of a head.
    pub head_size: usize,
}

/// One pass over a batch of sequences.
#[derive(Debug, Clone)]
pub struct Attention {
    geometry: Geometry,
    positions: usize,
    batch: usize,
    dtype: DType,
    accumulate: Accumulate,
    rotary: Option<Rotary>,
    mask: Option<Dropout>,
}

/// Queries, keys and values, each [batch, groups, rows, head size], and the probabilities.
pub type AttentionSaved = [Tensor; 4];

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

impl Attention {
    /// Over a tensor like `x`, [sequence, batch, width]. It draws its mask of dropout.
    pub fn new(
        geometry: Geometry,
        x: &Tensor,
        rotary: Option<Rotary>,
        probability: f64,
        pass: &mut Pass<'_>,
    ) -> Result<Self> {
        let &[positions, batch, _] = x.shape() else {
            let shape = x.shape();
            return Err(Error::Shape(format!(
                "attention: the input is {shape:?}; expected [sequence, batch, width]"
            )));
        };
        ensure_probability("attention_dropout", probability)?;
        rotary.iter().try_for_each(|rotary| rotary.ensure_covers(positions, geometry.head_size))?;
        let (accumulate, mask) = (pass.accumulate(), pass.draw_mask(probability));
        Ok(Self { geometry, positions, batch, dtype: x.dtype(), accumulate, rotary, mask })
    }

    /// Attends over `qkv`, [sequence, batch, queries | keys | values].
    pub fn forward(
        &self,
        qkv: &Tensor,
        causal: bool,
        padding: Option<&Tensor>,
    ) -> Result<(Tensor, AttentionSaved)> {
        let Self { geometry: Geometry { heads, groups, .. }, positions, batch, dtype, .. } = *self;
        let [queries, keys, values] = self.geometry.widths();
        ensure_width("attention", qkv, queries + keys + values)?;
        let hidden = mask(qkv.device(), [batch, positions], causal, padding)?;
        let q = self.gather(qkv, 0, heads, self.rotary.as_ref())?;
        let k = self.gather(qkv, queries, groups, self.rotary.as_ref())?;
        let v = self.gather(qkv, queries + keys, groups, None)?;
        let scores = self.multiply((&q).into(), (&k).into(), DType::F32)?;
        let shape = [batch, heads, positions, positions];
        let probabilities = softmax(&scores, shape, hidden.as_ref(), self.scale(), dtype)?;
        drop(scores);
        let context =
            self.multiply((&dropout(&probabilities, self.mask, None)?).into(), v.t(), dtype)?;
        let mut out = qkv.device().empty(dtype, &[positions, batch, queries])?;
        self.scatter(&context, heads, None, &mut out, 0)?;
        Ok((out, [q, k, v, probabilities]))
    }

    /// The gradient of `qkv`.
    pub fn backward(&self, saved: &AttentionSaved, dy: &Tensor) -> Result<Tensor> {
        let [q, k, v, probabilities] = saved;
        let (Geometry { heads, groups, .. }, [queries, keys, values], dtype) =
            (self.geometry, self.geometry.widths(), self.dtype);
        let dcontext = self.gather(dy, 0, heads, None)?;
        let dv =
            self.multiply(dropout(probabilities, self.mask, None)?.t(), dcontext.t(), dtype)?;
        let dprobabilities =
            dropout(&self.multiply((&dcontext).into(), v.into(), DType::F32)?, self.mask, None)?;
        let dscores = softmax_gradient(probabilities, &dprobabilities, self.scale())?;
        drop(dprobabilities);
        let (dq, dk) = (
            self.multiply((&dscores).into(), k.t(), dtype)?,
            self.multiply(dscores.t(), q.t(), dtype)?,
        );

        let mut dqkv =
            dy.device().empty(dtype, &[self.positions, self.batch, queries + keys + values])?;
        self.scatter(&dq, heads, self.rotary.as_ref(), &mut dqkv, 0)?;
        self.scatter(&dk, groups, self.rotary.as_ref(), &mut dqkv, queries)?;
        self.scatter(&dv, groups, None, &mut dqkv, queries + keys)?;
        Ok(dqkv)
    }

    fn scale(&self) -> f32 {
        (1.0 / (self.geometry.head_size as f64).sqrt()) as f32
    }

    fn multiply(&self, a: Operand<'_>, b: Operand<'_>, out: DType) -> Result<Tensor> {
        gemm(a, b, &product_options(self.accumulate, [self.dtype; 2], false, out))
    }

    /// So many heads from column `first` of [sequence, batch, width], as [batch, groups, rows, size].
    fn gather(
        &self,
        tensor: &Tensor,
        first: usize,
        heads: usize,
        rotary: Option<&Rotary>,
    ) -> Result<Tensor> {
        let (Geometry { groups, head_size, .. }, width) = (self.geometry, tensor.shape()[2]);
        let mut out = tensor
            .device()
            .empty(self.dtype, &[self.batch, groups, heads / groups * self.positions, head_size])?;
        let shape = [self.batch, heads, self.positions, head_size];
        let at = Strided { offset: first, strides: [width, head_size, self.batch * width, 1] };
        match rotary {
            Some(rotary) => rotary.turn(
                &Heads { shape, position_axis: 2, tensor, at },
                1.0,
                &mut out,
                dense(shape),
            ),
            None => out.copy_box(shape, dense(shape), tensor, at),
        }?;
        Ok(out)
    }

    /// The inverse of [`Attention::gather`].
    fn scatter(
        &self,
        tensor: &Tensor,
        heads: usize,
        rotary: Option<&Rotary>,
        out: &mut Tensor,
        first: usize,
    ) -> Result<()> {
        let (size, width) = (self.geometry.head_size, out.shape()[2]);
        let (shape, head) = ([self.positions, self.batch, heads, size], self.positions * size);
        let at = Strided { offset: 0, strides: [size, heads * head, head, 1] };
        let to = Strided { offset: first, strides: [self.batch * width, width, size, 1] };
        match rotary {
            Some(rotary) => {
                rotary.turn(&Heads { shape, position_axis: 0, tensor, at }, -1.0, out, to)
            }
            None => out.copy_box(shape, to, tensor, at),
        }
    }
}
