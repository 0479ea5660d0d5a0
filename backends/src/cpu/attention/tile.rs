//! From the products of queries and keys to scores and weights.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u32x16};
use samebits_core::attention_math::{EXP2_LONG, EXP2_SHORT, LEAST_EXPONENT, TILE};
use samebits_core::loss_math::{ROUNDER, power_of_two};
use samebits_core::op::{Sequence, tiles};
use samebits_core::{DType, Result, threefry};

use super::{LANES, Matrix, Problem};
use crate::cpu::convert::{INFINITY, MAGNITUDE, Values};

pub(super) const HIDDEN: f32 = f32::NEG_INFINITY;

#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, matrix: &Matrix, row: usize, col: usize) -> f32x16<S> {
    f32x16::from_slice(simd, &matrix.at(row, col)[..LANES])
}

#[inline(always)]
pub(super) fn put<S: Simd>(x: f32x16<S>, matrix: &mut Matrix, row: usize, col: usize) {
    x.store_slice(&mut matrix.at_mut(row, col)[..LANES]);
}

#[inline(always)]
pub(super) fn exp2<S: Simd>(x: f32x16<S>, dtype: DType) -> f32x16<S> {
    let shifted = x + ROUNDER;
    let rest = x - (shifted - ROUNDER);
    let polynomial =
        if dtype == DType::F32 { horner(rest, EXP2_LONG) } else { horner(rest, EXP2_SHORT) };
    let power: f32x16<S> = ((shifted.bitcast::<u32x16<S>>() + 127) << 23).bitcast();
    // Chosen before the product, which could otherwise be subnormal and slow.
    let (is_cut, zero) = (x.simd_lt(LEAST_EXPONENT), f32x16::splat(x.simd, 0.0));
    is_cut.select(zero, polynomial) * is_cut.select(zero, power)
}

#[inline(always)]
fn horner<S: Simd, const N: usize>(x: f32x16<S>, terms: [f32; N]) -> f32x16<S> {
    let mut sum = f32x16::splat(x.simd, terms[0]);
    for &term in &terms[1..] {
        sum = sum.mul_add_precise(x, f32x16::splat(x.simd, term));
    }
    sum
}

/// The nearest value of `dtype`.
#[inline(always)]
pub(super) fn rounded<S: Simd>(x: f32x16<S>, dtype: DType) -> f32x16<S> {
    let bits: u32x16<S> = x.bitcast();
    let nearest = match dtype {
        DType::Bf16 => (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF_0000,
        DType::F16 => {
            // The last bit of the sum is f16's last bit, so the adder rounds.
            let magnitude = (bits & MAGNITUDE).min(power_of_two(16).to_bits());
            let binade = (magnitude & INFINITY).max(power_of_two(-14).to_bits());
            let shifter: f32x16<S> = (binade + (13 << 23)).bitcast();
            let near = (magnitude.bitcast::<f32x16<S>>() + shifter) - shifter;
            let infinity = u32x16::splat(x.simd, INFINITY);
            near.simd_gt(65504.0).select(infinity, near.bitcast()) | (bits & !MAGNITUDE)
        }
        _ => return x,
    };
    x.simd_eq(x).select(nearest.bitcast(), x)
}

/// Some queries of one head, and the tile of keys that they have come to.
pub(super) struct Tile<'a> {
    problem: &'a Problem<'a>,
    sequence: &'a Sequence,
    /// The number of the sequence, and of the head.
    place: [usize; 2],
    slope: f32,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// Whether the slope or the window matters here.
    needs_distance: bool,
    bias: Option<Matrix>,
    /// 1 where a weight is dropped.
    dropped: Option<Matrix>,
}

impl<'a> Tile<'a> {
    /// With room for so many queries.
    pub fn new(problem: &'a Problem<'a>, place: [usize; 2], room: usize) -> Result<Self> {
        let (op, sequence) = (&problem.op, &problem.op.sequences[place[0]]);
        let matrix = |is_needed: bool| {
            is_needed.then(|| Matrix::padded(TILE.min(sequence.lens[1]), room)).transpose()
        };
        Ok(Self {
            problem,
            sequence,
            place,
            slope: op.slope(place[0], place[1]),
            queries: 0..0,
            keys: 0..0,
            needs_distance: false,
            bias: matrix(op.bias.is_some())?,
            dropped: matrix(op.dropping.threshold > 0)?,
        })
    }

    /// The tiles of these keys that the queries see. They start where a tensor core's block does.
    pub fn visible(&self, keys: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let seen = self.problem.op.partners(self.sequence, 0, self.queries.clone());
        let block = self.problem.op.tensor_core().map_or(0, |rule| rule.block).max(16);
        tiles((seen.start / block * block).max(keys.start)..seen.end.min(keys.end))
    }

    pub fn move_to(&mut self, keys: Range<usize>) {
        let op = &self.problem.op;
        let [first, last] = [self.queries.start, self.queries.end - 1]
            .map(|query| op.partners(self.sequence, 0, query..query + 1));
        self.needs_distance = self.slope != 0.0 || keys.start < last.start || keys.end > first.end;
        self.keys = keys;
        if let Some(values) = self.problem.bias {
            self.read_bias(values);
        }
        self.draw();
    }

    fn read_bias(&mut self, values: Values<'_>) {
        let (op, mut line) = (&self.problem.op, [0.0; TILE]);
        let (Some(bias), Some(laid)) = (&mut self.bias, op.bias) else { return };
        let (strides, line) = (laid.strides, &mut line[..self.keys.len()]);
        let corner =
            op.corner(self.place[0], self.place[1], strides) + self.keys.start * strides[3];
        for (col, query) in self.queries.clone().enumerate() {
            let first = corner + query * strides[2];
            let places = line.iter_mut().enumerate().map(|(key, out)| (key * strides[3], out));
            if laid.values.dtype.is_integer() {
                let bytes = values.stored_from(first).0;
                places.for_each(|(at, out)| *out = if bytes[at] == 0 { 0.0 } else { HIDDEN });
            } else if strides[3] == 1 {
                values.widen(first, line);
            } else {
                places.for_each(|(at, out)| *out = values.get(first + at));
            }
            line.iter().enumerate().for_each(|(key, &value)| bias.at_mut(key, col)[0] = value);
        }
    }

    fn draw(&mut self) {
        let Some(dropped) = &mut self.dropped else { return };
        let (dropping, keys, queries) = (self.problem.op.dropping, &self.keys, &self.queries);
        let key = dropping.key_of(self.place[0], self.place[1]);
        let (mut low, mut high) = ([0; TILE], [0; TILE]);
        let width = queries.len().next_multiple_of(LANES);
        let (low, high) = (&mut low[..width], &mut high[..width]);
        dispatch!(self.problem.level, _simd => for (row, column) in keys.clone().enumerate() {
            if column % 4 == 0 {
                for (index, (low, high)) in low.iter_mut().zip(high.iter_mut()).enumerate() {
                    [*low, *high] = threefry(key, [(queries.start + index) as u32, column as u32 / 4]);
                }
            }
            let (words, shift) = (if column % 4 < 2 { &*low } else { &*high }, column % 2 * 16);
            for (out, word) in dropped.at_mut(row, 0).iter_mut().zip(words) {
                *out = if word >> shift & 0xFFFF < dropping.threshold { 1.0 } else { 0.0 };
            }
        });
    }

    /// The scores of a key's products with a vector of queries. Both count from the tile's corner.
    #[inline(always)]
    pub fn score<S: Simd>(&self, product: f32x16<S>, key: usize, query: usize) -> f32x16<S> {
        const LANE: [f32; LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let (op, simd) = (&self.problem.op, product.simd);
        let (mut score, hidden) = (product * op.scale, f32x16::splat(simd, HIDDEN));
        if !self.needs_distance && self.bias.is_none() {
            return score;
        }
        let diagonal = (self.queries.start + query) as i32 + op.diagonal(self.sequence);
        let first = diagonal - (self.keys.start + key) as i32;
        let distance = f32x16::from_slice(simd, &LANE) + first as f32;
        if self.slope != 0.0 {
            score = distance.abs().mul_add_precise(f32x16::splat(simd, -self.slope), score);
        }
        if let Some(bias) = &self.bias {
            let bias = load(simd, bias, key, query);
            let biased = bias.mul_add_precise(f32x16::splat(simd, op.bias_scale), score);
            score = bias.simd_eq(HIDDEN).select(hidden, biased);
        }
        let [before, after] = [op.window[0] as f32, op.window[1] as f32];
        (distance.simd_gt(before) | distance.simd_lt(-after)).select(hidden, score)
    }

    /// `x`, or 0 where the weight is dropped.
    #[inline(always)]
    pub fn kept<S: Simd>(&self, x: f32x16<S>, key: usize, query: usize) -> f32x16<S> {
        let Some(dropped) = &self.dropped else { return x };
        load(x.simd, dropped, key, query).simd_eq(0.0).select(x, f32x16::splat(x.simd, 0.0))
    }
}
