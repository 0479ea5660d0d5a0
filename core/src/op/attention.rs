//! The sums of attention. The steps that take each row by itself, before and after, are formulas.
//!
//! Pairs are for the queries and the keys. Outputs are `F32` and start as zeros, and rows outside every
//! sequence stay so. The sign of a zero and the bits of a NaN in them are not fixed.

use std::ops::Range;

use super::transfer::reach;
use super::{Checker, FLOATS, Laid, Op, product};
use crate::attention_math::{MAX_HEAD_SIZE, MAX_TOKENS, TILE};
use crate::{
    Accumulate, DType, Input, MAX_DIMENSION, Output, Result, TensorCore, ensure, threefry,
};

/// The real tokens of one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequence {
    /// The row of the first.
    pub rows: [usize; 2],
    /// How many there are.
    pub lens: [usize; 2],
    /// The place of the first on the last two axes of the bias.
    pub corner: [usize; 2],
}

/// Which weights are dropped.
#[derive(Debug, Clone, Copy)]
pub struct Dropping {
    /// What decides it.
    pub key: [u32; 2],
    /// Those whose 16 random bits are below this.
    pub threshold: u32,
    /// What makes up for them.
    pub factor: f32,
}

impl Dropping {
    /// No dropout.
    pub const NONE: Self = Self { key: [0; 2], threshold: 0, factor: 1.0 };

    /// The key of one head's [`crate::random_bits`], whose rows are queries and whose columns are keys.
    pub fn key_of(&self, sequence: usize, head: usize) -> [u32; 2] {
        threefry(self.key, [sequence as u32, head as u32])
    }
}

/// What both passes know. Scores are in base 2.
#[derive(Debug, Clone, Copy)]
pub struct Scores<'a> {
    /// [rows, heads, key size] of f32, bf16 or f16.
    pub q: Input<'a>,
    /// [rows, groups, key size] of the same type.
    pub k: Input<'a>,
    /// [rows, groups, value size] of the same type.
    pub v: Input<'a>,
    /// Of queries.
    pub heads: usize,
    /// The heads of keys and values. Neighbouring heads of queries share one.
    pub groups: usize,
    /// The elements of a key, and of a value.
    pub sizes: [usize; 2],
    /// The rows from one token of a sequence to its next.
    pub steps: [usize; 2],
    /// No two share a row.
    pub sequences: &'a [Sequence],
    /// For each side whose sequences are equally long: a `U8` for each of their tokens, which is not 0 at
    /// padding. A sequence then runs from its first real token to its last, and padding between is hidden.
    /// Only a backend that has [`crate::Fused`] is given it.
    pub padding: [Option<Input<'a>>; 2],
    /// How many keys a query sees before its diagonal, and after it. At most [`MAX_TOKENS`].
    pub window: [usize; 2],
    /// Whether the diagonal joins the last query and key, and not the first.
    pub bottom_right: bool,
    /// What q · k is multiplied by.
    pub scale: f32,
    /// What each step from the diagonal takes off a score: [sequences, heads], or none.
    pub slopes: &'a [f32],
    /// Over [sequences, heads, queries, keys]. -Inf hides a key, and so does a byte that is not 0.
    pub bias: Option<Laid<'a>>,
    /// What it is multiplied by.
    pub bias_scale: f32,
    /// The dropout.
    pub dropping: Dropping,
    /// Two `I32` that replace its key. Only a backend that has [`crate::Fused`] is given them.
    pub key: Option<Input<'a>>,
    /// How products of 16-bit inputs are added.
    pub accumulate: Accumulate,
}

impl Scores<'_> {
    /// The rule of the products, unless it is that of the `f32` profile. A sum keeps no more bits than a
    /// term, since a block of hidden tokens would otherwise shorten it.
    pub fn tensor_core(&self) -> Option<TensorCore> {
        let rule = TensorCore::of(self.accumulate, [self.q.dtype; 2])?;
        Some(TensorCore { result_bits: rule.result_bits.min(rule.aligned_bits), ..rule })
    }

    /// The heads in a group.
    pub fn members(&self) -> usize {
        self.heads / self.groups
    }

    /// The key on the diagonal of the first query.
    pub fn diagonal(&self, sequence: &Sequence) -> i32 {
        if self.bottom_right { sequence.lens[1] as i32 - sequence.lens[0] as i32 } else { 0 }
    }

    /// The tokens of the other side that the window joins to these of `side`.
    pub fn partners(&self, sequence: &Sequence, side: usize, tokens: Range<usize>) -> Range<usize> {
        let shift = self.diagonal(sequence) as isize * if side == 0 { 1 } else { -1 };
        let bounded = |token: usize, by: isize| {
            token.saturating_add_signed(shift + by).min(sequence.lens[1 - side])
        };
        bounded(tokens.start, -(self.window[side] as isize))
            ..bounded(tokens.end, self.window[1 - side] as isize)
    }

    /// That of one head.
    pub fn slope(&self, sequence: usize, head: usize) -> f32 {
        self.slopes.get(sequence * self.heads + head).copied().unwrap_or(0.0)
    }

    /// Where a tensor over [sequences, heads, queries, keys] has a head's first real query and key.
    pub fn corner(&self, sequence: usize, head: usize, strides: [usize; 4]) -> usize {
        let [query, key] = self.sequences[sequence].corner;
        sequence * strides[0] + head * strides[1] + query * strides[2] + key * strides[3]
    }

    /// The rows of the queries, and of the keys.
    pub fn rows(&self) -> [usize; 2] {
        [(self.q, self.heads), (self.k, self.groups)]
            .map(|(tensor, heads)| tensor.len / product(&[heads, self.sizes[0]]))
    }

    fn validate(&self, check: &Checker) -> Result<()> {
        let Self { q, k, v, heads, groups, sizes, sequences, .. } = *self;
        self.accumulate.validate()?;
        ensure!(
            heads > 0 && groups > 0 && heads.is_multiple_of(groups),
            Shape,
            "attention: {heads} heads cannot share {groups} heads of keys and values equally"
        );
        ensure!(!sizes.contains(&0), Shape, "attention: the size of a head is 0");
        let size = sizes[0].max(sizes[1]);
        ensure!(
            size <= MAX_HEAD_SIZE,
            TooLarge,
            "attention: heads of {size} elements; the limit is {MAX_HEAD_SIZE}"
        );
        let rows = self.rows();
        ensure!(
            product(&[rows[0].max(rows[1]), heads]) <= MAX_DIMENSION,
            TooLarge,
            "attention: {rows:?} tokens of {heads} heads; the limit is {MAX_DIMENSION} heads in all"
        );
        check.input("q", q, FLOATS, rows[0] * heads * sizes[0])?;
        check.input("k", k, &[q.dtype], rows[1] * groups * sizes[0])?;
        check.input("v", v, &[q.dtype], rows[1] * groups * sizes[1])?;
        ensure!(
            self.window.iter().all(|&side| side <= MAX_TOKENS)
                && [0, sequences.len() * heads].contains(&self.slopes.len()),
            Option,
            "attention: the window or the slopes do not fit the sequences"
        );
        self.key.iter().try_for_each(|&key| check.input("the key", key, &[DType::I32], 2))?;
        (0..2).try_for_each(|side| self.validate_rows(check, side, rows[side]))?;
        let Some(Laid { values, strides }) = self.bias else { return Ok(()) };
        let dtypes = [FLOATS, &[DType::U8, DType::Bool]].concat();
        check.input("the bias", values, &dtypes, values.len)?;
        self.validate_corners("the bias", values, strides)
    }

    fn validate_rows(&self, check: &Checker, side: usize, rows: usize) -> Result<()> {
        let (step, name) = (self.steps[side], ["queries", "keys"][side]);
        let mut spans = Vec::new();
        for (first, len) in self.sequences.iter().map(|it| (it.rows[side], it.lens[side])) {
            ensure!(
                len <= MAX_TOKENS,
                TooLarge,
                "attention: a sequence of {len} {name}; the limit is {MAX_TOKENS}"
            );
            ensure!(
                len == 0 || (step > 0 && first.saturating_add(reach(&[len], &[step])) <= rows),
                Shape,
                "attention: a sequence of {len} {name} from row {first} runs past the {rows} rows"
            );
            if let Some(padding) = self.padding[side] {
                check.input("the padding", padding, &[DType::U8], self.sequences.len() * len)?;
            }
            spans.extend((len > 0).then(|| (first % step, first / step, len)));
        }
        spans.sort_unstable();
        ensure!(
            spans.windows(2).all(|it| it[0].0 != it[1].0 || it[0].1 + it[0].2 <= it[1].1),
            Shape,
            "attention: two sequences share {name}"
        );
        Ok(())
    }

    fn validate_corners(&self, name: &str, values: Input<'_>, strides: [usize; 4]) -> Result<()> {
        for (index, Sequence { lens, corner, .. }) in self.sequences.iter().enumerate() {
            let [queries, keys] = [0, 1].map(|side| corner[side].saturating_add(lens[side]));
            ensure!(
                lens.contains(&0)
                    || reach(&[index + 1, self.heads, queries, keys], &strides) <= values.len,
                Shape,
                "attention: {name} does not cover sequence {index}"
            );
        }
        Ok(())
    }
}

/// From the first byte that is 0 to the last.
pub fn unpadded(padding: &[u8]) -> Range<usize> {
    let end = padding.iter().rposition(|&byte| byte == 0).map_or(0, |last| last + 1);
    padding.iter().position(|&byte| byte == 0).unwrap_or(0)..end
}

/// The parts of `tokens` that lie in one tile each.
pub fn tiles(tokens: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let tile =
        move |index: usize| tokens.start.max(index * TILE)..tokens.end.min((index + 1) * TILE);
    (tokens.start / TILE..tokens.end.div_ceil(TILE)).map(tile).filter(|tile| !tile.is_empty())
}

/// The forward pass.
#[derive(Debug)]
pub struct Attend<'a> {
    /// The inputs.
    pub scores: Scores<'a>,
    /// [rows, heads, value size]: the weighted sums of values.
    pub sums: Output<'a>,
    /// [rows, heads, 2]: the integer that the weights are relative to, and their sum. A query that sees no key
    /// has zeros.
    pub totals: Output<'a>,
}

impl Op for Attend<'_> {
    const NAME: &'static str = "attention";

    fn validate(&self, check: &Checker) -> Result<()> {
        self.scores.validate(check)?;
        let lines = self.scores.rows()[0] * self.scores.heads;
        check.output("sums", &self.sums, &[DType::F32], lines * self.scores.sizes[1])?;
        check.output("totals", &self.totals, &[DType::F32], lines * 2)
    }
}

/// The backward pass. Its sums still lack the scale and dropout's factor.
#[derive(Debug)]
pub struct AttendBack<'a> {
    /// The inputs of the forward pass.
    pub scores: Scores<'a>,
    /// [rows, heads, value size], of their type.
    pub dy: Input<'a>,
    /// [rows, heads, 3] of `F32`: the first of the totals, the inverse of the second, and Σ dy · y.
    pub totals: Input<'a>,
    /// Of queries, keys and values, with a head for each head of queries.
    pub sums: [Output<'a>; 3],
    /// The gradient of the scores, with the queries and keys of its [sequences, heads, queries, keys].
    pub dscores: Option<(Output<'a>, [usize; 2])>,
}

/// What one launch on a GPU sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named for its result")]
pub enum Summed {
    Output,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    ScoreGradient,
}

impl Summed {
    /// The side that its rows belong to.
    pub fn side(self) -> usize {
        matches!(self, Self::KeyGradient | Self::ValueGradient).into()
    }

    /// Which of [`Scores::sizes`] its heads have.
    pub fn size(self) -> usize {
        matches!(self, Self::Output | Self::ValueGradient).into()
    }
}

impl AttendBack<'_> {
    /// Each of its outputs.
    pub fn outputs(&self) -> impl Iterator<Item = (Summed, &Output<'_>)> {
        let sums = [Summed::QueryGradient, Summed::KeyGradient, Summed::ValueGradient];
        let dscores = self.dscores.iter().map(|(out, _)| (Summed::ScoreGradient, out));
        sums.into_iter().zip(&self.sums).chain(dscores)
    }

    /// Those of `dscores`.
    pub fn dscore_strides(&self) -> [usize; 4] {
        let [queries, keys] = self.dscores.as_ref().map_or([0; 2], |(_, sides)| *sides);
        [product(&[self.scores.heads, queries, keys]), product(&[queries, keys]), keys, 1]
    }
}

impl Op for AttendBack<'_> {
    const NAME: &'static str = "attention";

    fn validate(&self, check: &Checker) -> Result<()> {
        let scores @ Scores { heads, sizes, sequences, .. } = self.scores;
        scores.validate(check)?;
        let lines = scores.rows().map(|rows| rows * heads);
        check.input("the gradient", self.dy, &[scores.q.dtype], lines[0] * sizes[1])?;
        check.input("totals", self.totals, &[DType::F32], lines[0] * 3)?;
        for (summed, out) in self.outputs() {
            let len = match summed {
                Summed::ScoreGradient => product(&[sequences.len(), self.dscore_strides()[0]]),
                _ => lines[summed.side()] * sizes[summed.size()],
            };
            check.output("a gradient", out, &[DType::F32], len)?;
        }
        let fits = |sides: [usize; 2], it: &Sequence| {
            (0..2).all(|side| it.corner[side].saturating_add(it.lens[side]) <= sides[side])
        };
        ensure!(
            self.dscores.iter().all(|(_, sides)| sequences.iter().all(|it| fits(*sides, it))),
            Shape,
            "attention: the gradient of the scores does not cover every sequence"
        );
        Ok(())
    }
}
