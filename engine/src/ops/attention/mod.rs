//! Scaled dot-product attention and its gradients, in memory that is linear in the length.

mod tokens;

use std::f64::consts::{LN_2, LOG2_E};

use samebits_core::attention_math::MAX_TOKENS;
use samebits_core::op::{
    Attend, AttendBack, Dropping, FLOATS, Laid, Per, Scores, Sequence, ensure_dtype,
};
use samebits_core::{Accumulate, DType, Error, Function, MAX_INPUTS, Result, ensure};

use self::tokens::Located;
pub use self::tokens::{QkvFormat, Real, Tokens};
use super::copy::Strided;
use super::layers::dropout::{Dropout, Key, ensure_probability};
use super::layers::{ensure_floats, with_width};
use super::terms::Terms;
use crate::device::Internals;
use crate::{Expr, Tensor, math};

/// What attention is given besides queries, keys and values. By default, every query sees every key.
#[derive(Debug, Clone, Default)]
pub struct Attention {
    /// The queries, and the keys and values.
    pub tokens: [Tokens; 2],
    /// How many keys a query sees before its diagonal, and after it.
    pub window: [Option<usize>; 2],
    /// Whether the diagonal joins a sequence's last query and key, and not its first.
    pub bottom_right: bool,
    /// What q · k is multiplied by. By default, 1 / √size.
    pub scale: Option<f64>,
    /// Bytes that broadcast to [batch, heads, queries, keys], and are not 0 where a key is hidden.
    pub mask: Option<Tensor>,
    /// What is added to the scores. It broadcasts like the mask.
    pub bias: Option<Tensor>,
    /// Whether it is added before the scale.
    pub bias_is_scaled: bool,
    /// ALiBi's slopes: one for each head, or [batch, heads].
    pub slopes: Option<Vec<f32>>,
    /// The dropout of the weights.
    pub dropout: Option<Dropout>,
    /// How products of 16-bit inputs are added.
    pub accumulate: Accumulate,
}

/// The slopes that ALiBi gives so many heads (Press, Smith and Lewis, 2021).
pub fn alibi_slopes(heads: usize) -> Vec<f32> {
    let whole = 1 << heads.max(1).ilog2();
    let steps = |head: usize| if head < whole { 2 * head + 2 } else { 2 * (head - whole) + 1 };
    (0..heads)
        .map(|head| math::exp(-4.0 * LN_2 * steps(head) as f64 / whole as f64) as f32)
        .collect()
}

/// One call, checked, with what its descriptor borrows.
struct Call<'a> {
    settings: &'a Attention,
    qkv: [&'a Tensor; 3],
    sides: [Located; 2],
    sequences: Vec<Sequence>,
    /// In base 2.
    slopes: Vec<f32>,
    /// With all that is hidden, over [batch, heads, queries, keys].
    bias: Option<Tensor>,
    scale: f64,
    dropping: Dropping,
    /// That of dropout, if it stays on the device.
    key: Option<&'a Tensor>,
}

impl Attention {
    /// The result, in the shape of `q` but for the size of a value, and the totals that the backward pass takes.
    pub fn forward(&self, qkv @ [q, ..]: [&Tensor; 3]) -> Result<(Tensor, Tensor)> {
        let (call, device) = (Call::new(self, qkv)?, q.device());
        let (scores, [rows, heads, _]) = (call.scores()?, call.sides[0].shape);
        let mut sums = device.zeros(DType::F32, &with_width(q.shape(), scores.sizes[1]))?;
        let mut totals = device.zeros(DType::F32, &[rows, heads, 2])?;
        let op = Attend { scores, sums: sums.output()?, totals: totals.output()? };
        device.backend().attend(device.check(op)?)?;
        let y = Terms::of(Function::Attended, &sums)
            .laid(&totals, TOTAL)
            .constants([call.dropping.factor])
            .store(q.dtype(), sums.shape())?;
        Ok((y, totals))
    }

    /// The gradients of queries, keys and values, and that of the bias if it is wanted.
    pub fn backward(
        &self,
        qkv @ [q, k, v]: [&Tensor; 3],
        (y, totals): (&Tensor, &Tensor),
        dy: &Tensor,
        wants_bias: bool,
    ) -> Result<([Tensor; 3], Option<Tensor>)> {
        let (call, device) = (Call::new(self, qkv)?, q.device());
        let (scores, [queries, keys]) = (call.scores()?, &call.sides);
        let (Scores { heads, groups, sizes, .. }, lines) =
            (scores, queries.shape[0] * scores.heads);
        for (name, tensor) in [("the result", y), ("the gradient", dy)] {
            ensure_floats("attention", name, tensor, &with_width(q.shape(), sizes[1]))?;
        }
        ensure_floats("attention", "the totals", totals, &[queries.shape[0], heads, 2])?;
        let dots = Terms::of(Function::Dot, dy).each(y).total(Per::Row)?;
        let of_query = |offset| Strided { offset, ..TOTAL };
        let columns = device.tensor(&[0f32, 1.0, 2.0], &[3])?;
        let totals = Terms::over(device, Function::BackwardTotals, [1, 1, lines, 3])
            .per_column(&columns)
            .laid(totals, of_query(0))
            .laid(totals, of_query(1))
            .per_row(&dots)
            .store(DType::F32, &[lines, 3])?;

        let of_keys =
            |size| device.zeros(DType::F32, &[keys.shape[0], groups, heads / groups, size]);
        let (mut dq, mut dk, mut dv) =
            (device.zeros(DType::F32, q.shape())?, of_keys(sizes[0])?, of_keys(sizes[1])?);
        let (bias, sides) = (self.bias.as_ref().filter(|_| wants_bias), [queries.len, keys.len]);
        let mut dscores = bias.map(|_| device.zeros(DType::F32, &call.shape())).transpose()?;
        let op = AttendBack {
            scores,
            dy: dy.input()?,
            totals: totals.input()?,
            sums: [dq.output()?, dk.output()?, dv.output()?],
            dscores: dscores.as_mut().map(Tensor::output).transpose()?.map(|out| (out, sides)),
        };
        device.backend().attend_back(device.check(op)?)?;

        let (scale, of_group) = (call.scale as f32, if heads > groups { &[2][..] } else { &[] });
        let gradients = [
            finished(dq, &[], scale, q)?,
            finished(dk, of_group, scale, k)?,
            finished(dv, of_group, call.dropping.factor, v)?,
        ];
        let dbias = bias.zip(dscores).map(|(bias, dscores)| {
            let own =
                |axis: usize| (axis + bias.shape().len()).checked_sub(4).map(|it| bias.shape()[it]);
            let shared = (0..4).filter(|&axis| own(axis).unwrap_or(1) != dscores.shape()[axis]);
            let shared = Vec::from_iter(shared);
            finished(dscores, &shared, if self.bias_is_scaled { scale } else { 1.0 }, bias)
        });
        Ok((gradients, dbias.transpose()?))
    }
}

/// Each query's sum of weights, in the totals of the forward pass.
const TOTAL: Strided = Strided { offset: 1, strides: [0, 0, 2, 0] };

/// The gradient of `input`, from its `sums` over the `shared` axes. Adding +0 leaves no -0.
fn finished(sums: Tensor, shared: &[usize], factor: f32, input: &Tensor) -> Result<Tensor> {
    let sums = match *shared {
        [] => sums,
        [axis] if (1..=MAX_INPUTS).contains(&sums.shape()[axis]) => {
            in_pairs(&sums, axis)?.eval()?
        }
        _ => sums.sum(shared).eval()?,
    };
    Terms::of(Function::Blend, &sums).each(None).constants([factor, 0.0]).store_like(input)
}

/// The sum along a short axis, in a reduction's order. It reads along memory, where that would read across.
fn in_pairs(x: &Tensor, axis: usize) -> Result<Expr> {
    let (len, half) = (x.shape()[axis], x.shape()[axis].next_power_of_two() / 2);
    if len == 1 {
        return Ok(x.into());
    }
    Ok(in_pairs(&x.narrow(axis, 0, half)?, axis)?
        + in_pairs(&x.narrow(axis, half, len - half)?, axis)?)
}

impl<'a> Call<'a> {
    fn new(settings: &'a Attention, qkv @ [q, k, v]: [&'a Tensor; 3]) -> Result<Self> {
        ensure_dtype("attention", "the query", q.dtype(), FLOATS)?;
        ensure_dtype("attention", "the key", k.dtype(), &[q.dtype()])?;
        let queries = settings.tokens[0].locate("the query", q.shape())?;
        let keys = settings.tokens[1].locate("the key", k.shape())?;
        let ([_, heads, size], batch) = (queries.shape, queries.sequences.len());
        let value_size = v.shape().last().copied().unwrap_or(0);
        ensure_floats("attention", "the value", v, &with_width(k.shape(), value_size))?;
        ensure!(
            keys.shape[2] == size && keys.sequences.len() == batch,
            Shape,
            "attention: there are {batch} sequences of queries of size {size}, and {} of keys of size {}",
            keys.sequences.len(),
            keys.shape[2]
        );
        let sequences = queries.sequences.iter().zip(&keys.sequences).map(|(query, key)| {
            let [rows, lens, corner] = [0, 1, 2].map(|field| [query[field], key[field]]);
            Sequence { rows, lens, corner }
        });
        let scale = settings.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt());
        ensure!(
            ((scale * LOG2_E) as f32).is_finite(),
            Option,
            "attention: the scale is {scale}; expected a finite number"
        );
        let slopes = settings.slopes.as_deref().unwrap_or_default();
        ensure!(
            settings.slopes.is_none() || [heads, batch * heads].contains(&slopes.len()),
            Shape,
            "attention: there are {} slopes; expected [{heads}] or [{batch}, {heads}]",
            slopes.len()
        );
        let slopes = slopes.iter().cycle().take(batch.saturating_mul(heads));
        let mut call = Self {
            settings,
            qkv,
            sequences: sequences.collect(),
            sides: [queries, keys],
            slopes: slopes.map(|&slope| (f64::from(slope) * LOG2_E) as f32).collect(),
            bias: None,
            scale,
            dropping: Dropping::NONE,
            key: None,
        };
        settings.dropout.iter().try_for_each(|mask| call.drop_by(mask))?;
        call.bias = call.whole_bias()?;
        Ok(call)
    }

    fn drop_by(&mut self, Dropout { probability, key }: &'a Dropout) -> Result<()> {
        ensure_probability("attention_dropout", *probability)?;
        let factor = if *probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
        (self.dropping.threshold, self.dropping.factor) =
            ((probability * 65536.0) as u32, factor as f32);
        match key {
            Key::Host(words) => self.dropping.key = *words,
            Key::Device(words) if words.device().backend().fused().is_some() => {
                self.key = Some(words)
            }
            Key::Device(_) => {
                return Err(Error::Option(
                    "attention: this backend needs dropout's key on the host".into(),
                ));
            }
        }
        Ok(())
    }

    /// That of the scores.
    fn shape(&self) -> [usize; 4] {
        let [queries, keys] = &self.sides;
        [self.sequences.len(), queries.shape[1], queries.len, keys.len]
    }

    /// The kernels take one tensor for the bias, the mask, and the padding between real tokens.
    fn whole_bias(&self) -> Result<Option<Tensor>> {
        let (Attention { mask, bias, .. }, shape) = (self.settings, self.shape());
        for (name, tensor, dtypes) in
            [("the mask", mask, &[DType::Bool, DType::U8][..]), ("the bias", bias, FLOATS)]
        {
            let Some(tensor) = tensor else { continue };
            ensure_dtype("attention", name, tensor.dtype(), dtypes)?;
            tensor.broadcast_to(&shape).map_err(|_| {
                let own = tensor.shape();
                Error::Shape(format!("attention: {name} is {own:?}, and the scores are {shape:?}"))
            })?;
        }
        let mut hidden = mask.as_ref().map(|mask| mask.reinterpret(DType::U8)).transpose()?;
        for (side, located) in self.sides.iter().enumerate() {
            let Some(holes) = &located.holes else { continue };
            let mut axes = [shape[0], 1, 1, 1];
            axes[2 + side] = located.len;
            let holes = self.qkv[0].device().tensor(holes, &axes)?;
            hidden = Some(hidden.map_or(Ok(holes.clone()), |mask| mask.maximum(&holes).eval())?);
        }
        let whole = match (hidden, bias) {
            (Some(hidden), Some(bias)) => {
                Some(hidden.not_equal(0).select(f32::NEG_INFINITY, bias).eval()?)
            }
            (hidden, bias) => hidden.or(bias.clone()),
        };
        whole.map(|whole| whole.broadcast_to(&shape)).transpose()
    }

    fn scores(&self) -> Result<Scores<'_>> {
        let (settings, [q, k, v], [queries, keys]) = (self.settings, self.qkv, &self.sides);
        let bias = self.bias.as_ref().map(|bias| Laid {
            values: bias.storage().skip(bias.layout().offset),
            strides: std::array::from_fn(|axis| bias.strides()[axis]),
        });
        let scale = self.scale * LOG2_E;
        let padding =
            |side: usize| self.sides[side].padding.as_ref().map(Tensor::input).transpose();
        Ok(Scores {
            q: q.input()?,
            k: k.input()?,
            v: v.input()?,
            heads: queries.shape[1],
            groups: keys.shape[1],
            sizes: [keys.shape[2], v.as_matrix()[1]],
            steps: [queries.step, keys.step],
            sequences: &self.sequences,
            padding: [padding(0)?, padding(1)?],
            window: settings.window.map(|side| side.unwrap_or(MAX_TOKENS).min(MAX_TOKENS)),
            bottom_right: settings.bottom_right,
            scale: scale as f32,
            slopes: &self.slopes,
            bias,
            bias_scale: if settings.bias_is_scaled { scale } else { LOG2_E } as f32,
            dropping: self.dropping,
            key: self.key.map(Tensor::input).transpose()?,
            accumulate: settings.accumulate,
        })
    }
}
