//! The integer sums of the tensor-core kernel, from a block's c to its result.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};
use samebits_core::TensorCore;
use samebits_core::loss_math::power_of_two;

use super::normalize::EXPONENT_BIAS;
use crate::cpu::convert::{INFINITY, MAGNITUDE};

/// Sixteen outputs on their way through a block.
pub(super) trait Sums<S: Simd> {
    /// Into how many equal parts a block must be cut.
    const PARTS: usize;

    /// `largest` is the largest sum of two exponent bytes, and `shifts` what normalising took out.
    fn begin(rule: TensorCore, c: f32x16<S>, largest: i32x16<S>, shifts: i32x16<S>) -> Self;

    /// Truncates products of normalised values, and adds them.
    fn add(&mut self, part: usize, products: f32x16<S>);

    /// The sum, truncated toward zero.
    fn finish(&self, rule: TensorCore) -> f32x16<S>;
}

/// For FP8 on Hopper and Ada, whose sums fit an f32 exactly. Far from the ends of f32's range, the
/// float unit can then do all the shifting, in a fifth of the steps.
pub(super) struct ShortSums<S: Simd> {
    per_unit: f32x16<S>,
    unit: f32x16<S>,
    units: i32x16<S>,
}

impl<S: Simd> ShortSums<S> {
    /// Only a c from the caller can be out of range: sums of FP8 products never are.
    #[inline(always)]
    pub fn suffice(rule: TensorCore, [left, right]: [f32x16<S>; 2]) -> bool {
        if rule.aligned_bits > 16 {
            return false;
        }
        let (left, right): (u32x16<S>, u32x16<S>) = (left.abs().bitcast(), right.abs().bitcast());
        // Zero wraps round to the top.
        let is_tiny = (left - 1).min(right - 1).simd_lt(power_of_two(-60).to_bits());
        !(is_tiny | left.max(right).simd_gt(power_of_two(80).to_bits())).any_true()
    }
}

#[inline(always)]
fn powers_of_two<S: Simd>(exponents: i32x16<S>) -> f32x16<S> {
    ((exponents + 127) << 23).bitcast()
}

impl<S: Simd> Sums<S> for ShortSums<S> {
    const PARTS: usize = 1;

    #[inline(always)]
    fn begin(rule: TensorCore, c: f32x16<S>, largest: i32x16<S>, shifts: i32x16<S>) -> Self {
        // Zeros give exponents below -80, and every other term one above.
        let of_c = (c.abs().bitcast::<i32x16<S>>() >> 23) - 127;
        let exponent = (largest - 2 * EXPONENT_BIAS + shifts).max(of_c).max(-80);
        let to_units = i32x16::splat(c.simd, rule.aligned_bits as i32) - exponent;
        Self {
            per_unit: powers_of_two(to_units + shifts),
            unit: powers_of_two(-to_units),
            units: (c * powers_of_two(to_units)).to_int(),
        }
    }

    #[inline(always)]
    fn add(&mut self, _part: usize, products: f32x16<S>) {
        self.units += (products * self.per_unit).to_int::<i32x16<S>>();
    }

    #[inline(always)]
    fn finish(&self, rule: TensorCore) -> f32x16<S> {
        let sum: i32x16<S> = (self.units.to_float::<f32x16<S>>() * self.unit).bitcast();
        (sum & (-1 << (23 - rule.result_bits))).bitcast()
    }
}

/// Right for every profile and every finite c.
pub(super) struct FullSums<S: Simd> {
    /// E, the largest exponent.
    exponent: i32x16<S>,
    /// What turns a product of normalised values into units of 2^(E - F).
    per_unit: f32x16<S>,
    units: [i32x16<S>; 2],
}

impl<S: Simd> Sums<S> for FullSums<S> {
    // With 25 fraction bits, a whole block would overflow a lane.
    const PARTS: usize = 2;

    #[inline(always)]
    fn begin(rule: TensorCore, c: f32x16<S>, largest: i32x16<S>, shifts: i32x16<S>) -> Self {
        let (simd, aligned_bits) = (c.simd, rule.aligned_bits as i32);
        let (c, least): (i32x16<S>, _) = (c.bitcast(), i32x16::splat(simd, rule.min_exponent));
        let magnitude = c & MAGNITUDE as i32;
        let field = (magnitude >> 23).max(1);
        // A sum of bytes is this small only if one of its factors is zero.
        let of_products =
            largest.simd_gt(EXPONENT_BIAS + 1).select(largest - 2 * EXPONENT_BIAS + shifts, least);
        let exponent = of_products.max(magnitude.simd_gt(0).select(field - 127, least)).max(least);

        let significand = magnitude - ((field - 1) << 23);
        let units =
            (significand << 2) >> (exponent - field + (127 + 25 - aligned_bits)).clamp(0, 31);
        let signs = c >> 31;
        // At 2^-5, every product truncates to 0 already. The upper bound is met only by zeros.
        let binades = (shifts - exponent + aligned_bits).clamp(-5, 120);
        let units = [(units ^ signs) - signs, i32x16::splat(simd, 0)];
        Self { exponent, per_unit: powers_of_two(binades), units }
    }

    #[inline(always)]
    fn add(&mut self, part: usize, products: f32x16<S>) {
        self.units[part] += (products * self.per_unit).to_int::<i32x16<S>>();
    }

    #[inline(always)]
    fn finish(&self, rule: TensorCore) -> f32x16<S> {
        let ([first, second], zero) = (self.units, i32x16::splat(self.exponent.simd, 0));
        // The sum has 33 bits: its sign, from the halves' average, and a magnitude of 32.
        let signs = ((first & second) + ((first ^ second) >> 1)) >> 31;
        let units = (((first + second) ^ signs) - signs).cast_unsigned();
        // Bits that f32 cannot hold go first, because converting would round them.
        let dropped = ((as_float_bits(units >> 8) >> 23) - (127 + 15)).max(0);
        let bits = as_float_bits(units >> dropped.cast_unsigned());
        let field = (bits >> 23) + dropped + self.exponent - rule.aligned_bits as i32;

        let significand = ((bits & 0x7F_FFFF) | 1 << 23) >> (zero + 1 - field).clamp(0, 31);
        let magnitude = (((field.clamp(1, 255) - 1) << 23) + significand).min(INFINITY as i32);
        let kept = magnitude & (-1 << (23 - rule.result_bits));
        kept.min(bits).simd_gt(0).select(kept | (signs & i32::MIN), zero).bitcast()
    }
}

#[inline(always)]
fn as_float_bits<S: Simd>(integer: u32x16<S>) -> i32x16<S> {
    integer.cast_signed().to_float::<f32x16<S>>().bitcast()
}
