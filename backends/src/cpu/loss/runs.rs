//! The loops of cross-entropy over a run of logits. Each prefetches as it goes, so that its arithmetic
//! hides the wait for memory.

use fearless_simd::prelude::*;
use samebits_core::loss_math::{
    EXP_CUTOFF, EXP_POLYNOMIAL, EXP_TO_BINADES, LN_2_HIGH, LN_2_LOW, ROUNDER, exp_of_half_gap,
    half_gap, order_key, power_of_two,
};

use crate::cpu::prefetch::Lookahead;

/// Vectors that go through exp side by side, since one alone is a long chain.
const CHAINS: usize = 4;

type Chains<S> = [<S as Simd>::f32s; CHAINS];

/// The same step for each chain.
macro_rules! each {
    ($i:ident => $value:expr) => {
        [
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
            {
                let $i = 2;
                $value
            },
            {
                let $i = 3;
                $value
            },
        ]
    };
}

/// [`exp_of_half_gap`] up to the cutoff, in fewer steps and with the same bits. Only exact products are
/// fused, and the factor of -2 moves from the argument into the coefficients.
#[inline(always)]
fn exp<S: Simd>(simd: S, gaps: Chains<S>) -> Chains<S> {
    let [c5, c4, c3, c2, c1, c0] = EXP_POLYNOMIAL;
    let shifted = each!(i => gaps[i] * EXP_TO_BINADES + ROUNDER);
    let binades = each!(i => shifted[i] - ROUNDER);
    let rest =
        each!(i => binades[i].mul_add(LN_2_HIGH / 2.0, gaps[i]) + binades[i] * (LN_2_LOW / 2.0));
    let mut sums = [S::f32s::splat(simd, c5 * -32.0); CHAINS];
    for coefficient in [c4 * 16.0, c3 * -8.0, c2 * 4.0, c1 * -2.0, c0] {
        sums = each!(i => sums[i] * rest[i] + coefficient);
    }
    each!(i => (sums[i].bitcast::<S::u32s>() + (shifted[i].bitcast::<S::u32s>() << 23)).bitcast())
}

/// Halving rounds only a subnormal, and where that shows in the gap, exp is 1 either way.
#[inline(always)]
fn gaps_for_exp<S: Simd>(simd: S, max: f32, x: &[f32]) -> Chains<S> {
    let lanes = S::f32s::LEN;
    each!(i => S::f32s::from_slice(simd, &x[i * lanes..][..lanes]).mul_add(-0.5, max * 0.5))
}

/// Adding 8 rounds a term in 0..=1 to 20 fraction bits, and a smaller constant rounds what that left to
/// the next 20. Both counts are then the low bits of a float, and a run's sums fit in 32 bits.
const HIGH: f32 = 8.0;
const LOW: f32 = 1.5 * power_of_two(-17);

#[inline(always)]
fn count_of([high, low]: [u32; 2], terms: usize) -> u64 {
    let count = |sum: u32, zero: f32| {
        i64::from(sum.wrapping_sub(zero.to_bits().wrapping_mul(terms as u32)) as i32)
    };
    ((count(high, HIGH) << 20) + count(low, LOW)) as u64
}

/// Σ round(term(x) · 2^40).
#[inline(always)]
pub(super) fn fixed_sum(x: &[f32], term: impl Fn(f32) -> f32) -> u64 {
    let (mut high, mut low) = (0u32, 0u32);
    for &x in x {
        let term = term(x);
        let shifted = term + HIGH;
        high = high.wrapping_add(shifted.to_bits());
        low = low.wrapping_add(((term - (shifted - HIGH)) + LOW).to_bits());
    }
    count_of([high, low], x.len())
}

/// [`fixed_sum`] of exp(x - max). A logit takes `size` bytes of `upcoming`.
#[inline(always)]
pub(super) fn sum_of_exps<S: Simd>(
    simd: S,
    max: f32,
    x: &[f32],
    mut upcoming: Lookahead,
    size: usize,
) -> u64 {
    let (mut high, mut low) = (S::u32s::splat(simd, 0), S::u32s::splat(simd, 0));
    let steps = x.chunks_exact(CHAINS * S::f32s::LEN);
    let rest = steps.remainder();
    for x in steps {
        upcoming.fetch_step(x.len(), size);
        let gaps = gaps_for_exp(simd, max, x);
        // At the cutoff, a term already rounds to 0.
        for term in exp(simd, each!(i => gaps[i].min(EXP_CUTOFF))) {
            let shifted = term + HIGH;
            high += shifted.bitcast::<S::u32s>();
            low += ((term - (shifted - HIGH)) + LOW).bitcast::<S::u32s>();
        }
    }
    count_of([high.reduce_sum(), low.reduce_sum()], x.len() - rest.len())
        + fixed_sum(rest, |x| exp_of_half_gap(half_gap(max, x)))
}

/// The order keys of max(x) and max(-x).
#[inline(always)]
pub(super) fn range_keys(x: &[f32]) -> [u64; 2] {
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let (mut highest, mut lowest) = (i32::MIN, i32::MAX);
    for x in x {
        let ordered = flip(x.to_bits() as i32);
        (highest, lowest) = (highest.max(ordered), lowest.min(ordered));
    }
    let [max, min] = [highest, lowest].map(|ordered| f32::from_bits(flip(ordered) as u32));
    let extremes = if max.is_nan() || min.is_nan() { [f32::NAN; 2] } else { [max, -min] };
    extremes.map(|extreme| order_key(extreme).into())
}

/// The softmax of one row.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub max: f32,
    pub normalizer: f32,
    pub per_class: f32,
}

impl Softmax {
    /// How far a logit's probability exceeds its share of the smoothing.
    pub fn excess(self, x: f32) -> f32 {
        exp_of_half_gap(half_gap(self.max, x)) * self.normalizer - self.per_class
    }

    /// Each logit's excess times `weight`. `upcoming` is the next logits and gradients, with their size.
    #[inline(always)]
    pub fn gradients<S: Simd>(
        self,
        simd: S,
        weight: f32,
        x: &[f32],
        out: &mut [f32],
        mut upcoming: [(Lookahead, usize); 2],
    ) {
        let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
        let (steps, mut outs) =
            (x.chunks_exact(CHAINS * lanes), out.chunks_exact_mut(CHAINS * lanes));
        let rest = steps.remainder();
        for (x, out) in steps.zip(&mut outs) {
            upcoming.iter_mut().for_each(|(place, size)| place.fetch_step(x.len(), *size));
            let gaps = gaps_for_exp(simd, self.max, x);
            for ((exp, gap), out) in
                exp(simd, gaps).into_iter().zip(gaps).zip(out.chunks_exact_mut(lanes))
            {
                let exp = gap.simd_gt(EXP_CUTOFF).select(zero, exp);
                ((exp * self.normalizer - self.per_class) * weight).store_slice(out);
            }
        }
        for (out, &x) in outs.into_remainder().iter_mut().zip(rest) {
            *out = self.excess(x) * weight;
        }
    }
}
