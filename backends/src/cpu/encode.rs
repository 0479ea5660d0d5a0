//! f32 or bf16 to FP8, 32 elements at a time.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x32, i16x32, i32x16, u8x32, u16x32};
use samebits_core::loss_math::power_of_two;
use samebits_core::{Encoding, Format, Overflow};

use super::convert::{INFINITY, MAGNITUDE};
use super::narrow::{in_order, to_16_bits, to_signed_bytes, to_unsigned_bytes};
use super::prefetch::Lookahead;
use super::source::Source;

/// Elements in one step.
pub(super) const STEP: usize = 32;

/// Larger magnitudes, NaN included, become this. Its code would pass 255 in every format.
const CEILING: f32 = power_of_two(100);

/// Rounds scaled values to one format. Infinities and NaN come out wrong, and are only noted:
/// they are rare, so the caller mends them afterwards.
pub(super) struct Encoder<S: Simd> {
    simd: S,
    encoding: Encoding,
    smallest_normal: i32x16<S>,
    /// Turns a binade into the power of two whose last bit is worth the format's last bit.
    to_shifter: f32x16<S>,
    /// Weights that add a shifted sum's two halves, count and exponent, into the code.
    weights: i16x32<S>,
    weight_bits: u32,
    code_offset: i16x32<S>,
    largest_code: u8x32<S>,
    /// A code keeps its sign if its magnitude is above this.
    signed_above: i8x32<S>,
    largest_seen: u8x32<S>,
}

impl<S: Simd> Encoder<S> {
    #[inline(always)]
    pub fn new(simd: S, format: Format, overflow: Overflow) -> Self {
        let encoding = Encoding::of_format(format);
        let fraction_bits = encoding.fraction_bits as i32;
        let largest_code = encoding.max_finite as u8 + u8::from(overflow != Overflow::Saturate);
        let lowest_shifter_field = 127 + 1 - encoding.bias + 23 - fraction_bits;
        let weight_bits = 7 - encoding.fraction_bits;
        Self {
            simd,
            encoding,
            smallest_normal: i32x16::splat(simd, power_of_two(1 - encoding.bias).to_bits() as i32),
            to_shifter: f32x16::splat(simd, power_of_two(23 - fraction_bits)),
            weights: i32x16::splat(simd, 1 << 16 | 1 << weight_bits).bitcast(),
            weight_bits,
            code_offset: i16x32::splat(simd, (lowest_shifter_field << fraction_bits) as i16),
            largest_code: u8x32::splat(simd, largest_code),
            signed_above: i8x32::splat(simd, if encoding.unsigned_zero() { 0 } else { -1 }),
            largest_seen: u8x32::splat(simd, 0),
        }
    }

    /// Whether an infinity or a NaN may have passed through.
    #[inline(always)]
    pub fn needs_mending(&self) -> bool {
        self.largest_seen.simd_eq(u8::MAX).any_true()
    }

    /// The magnitude's code, plus the offset and times the weight. The float adder rounds.
    #[inline(always)]
    fn weighted_code(&self, bits: i32x16<S>) -> i32x16<S> {
        let magnitude = (bits & MAGNITUDE as i32).min(CEILING.to_bits() as i32);
        let binade: f32x16<S> = (magnitude & INFINITY as i32).max(self.smallest_normal).bitcast();
        // The product is exact, so it does not matter whether this fuses.
        let sum = binade.mul_add(self.to_shifter, magnitude.bitcast::<f32x16<S>>());
        sum.bitcast::<i16x32<S>>().pairwise_dot_product(self.weights)
    }

    #[inline(always)]
    fn codes(&mut self, low: f32x16<S>, high: f32x16<S>) -> [u8; STEP] {
        let (low, high): (i32x16<S>, i32x16<S>) = (low.bitcast(), high.bitcast());
        let weighted = to_16_bits(self.weighted_code(low), self.weighted_code(high));
        let magnitudes = to_unsigned_bytes((weighted >> self.weight_bits) - self.code_offset);
        self.largest_seen = self.largest_seen.max(magnitudes);
        *in_order(self.clamp_and_sign(magnitudes, to_16_bits(low, high)), 2)
    }

    /// Saturation keeps a float's sign bit on top as `signs` narrows.
    #[inline(always)]
    fn clamp_and_sign(&self, magnitudes: u8x32<S>, signs: i16x32<S>) -> u8x32<S> {
        let magnitudes = magnitudes.min(self.largest_code).cast_signed();
        let signed = magnitudes.simd_gt(self.signed_above).to_vector();
        (magnitudes | (to_signed_bytes(signs) & i8::MIN & signed)).cast_unsigned()
    }

    /// Encodes `x` · `multiplier`.
    #[inline(always)]
    pub fn step<T: Source>(&mut self, x: &[T; STEP], multiplier: f32) -> [u8; STEP] {
        let [low, high] = T::load(self.simd, x);
        self.codes(low * multiplier, high * multiplier)
    }

    /// The same for bf16, by integer steps on the bits. It declines unless the multiplier is a
    /// moderate power of two, and every product is finite and rounds as a normal number or to zero.
    #[inline(always)]
    pub fn step_in_16_bits(&self, x: &[u16; STEP], multiplier: f32) -> Option<[u8; STEP]> {
        let Encoding { fraction_bits, bias, .. } = self.encoding;
        let binades = (multiplier.to_bits() >> 23) as i32 - 127;
        // Above this, a subnormal bf16 would no longer round to zero.
        if multiplier.to_bits() << 9 != 0 || !(-126..=100).contains(&binades) {
            return None;
        }
        let bits = u16x32::from_slice(self.simd, x).cast_signed();
        let magnitudes = bits & i16::MAX;
        // The format's own exponent field, and 7 fraction bits.
        let scaled = magnitudes.saturating_add(((binades - 127 + bias) << 7) as i16);

        // Shifted so that what rounds as a subnormal comes first, and is all below one bound.
        let subnormals = (fraction_bits << 7) as i16;
        let (first, second) = (scaled + (subnormals - 1).wrapping_add(i16::MIN)).split();
        let has_subnormal = first.min(second).simd_lt(i16::MIN + subnormals + 127);
        let (first, second) = magnitudes.split();
        let overflows = first.max(second).simd_gt(((255 - binades.max(0)) << 7) as i16 - 1);
        if (has_subnormal | overflows).any_true() {
            return None;
        }

        let dropped = self.weight_bits;
        let to_even = ((scaled >> dropped) & 1) + ((1 << (dropped - 1)) - 1);
        let magnitudes = to_unsigned_bytes(scaled.saturating_add(to_even) >> dropped);
        Some(*in_order(self.clamp_and_sign(magnitudes, bits), 1))
    }

    /// Encodes a run with one multiplier.
    #[inline(always)]
    pub fn run<T: Source>(&mut self, x: &[T], multiplier: f32, codes: &mut [u8]) {
        let ((steps, rest), (step_codes, rest_codes)) = (x.as_chunks(), codes.as_chunks_mut());
        for (step, codes) in steps.iter().zip(step_codes) {
            *codes = T::encode(self, step, multiplier);
        }
        if !rest.is_empty() {
            rest_codes.copy_from_slice(&self.step(&padded(rest), multiplier)[..rest.len()]);
        }
    }

    /// Encodes a run with a multiplier for each element, and fetches `upcoming` meanwhile.
    #[inline(always)]
    pub fn run_with_each<T: Source>(
        &mut self,
        x: &[T],
        multipliers: &[f32],
        codes: &mut [u8],
        mut upcoming: Lookahead,
    ) {
        let ((steps, rest), (step_codes, rest_codes)) = (x.as_chunks(), codes.as_chunks_mut());
        let (step_multipliers, rest_multipliers) = multipliers[..x.len()].as_chunks();
        for ((step, multipliers), codes) in steps.iter().zip(step_multipliers).zip(step_codes) {
            upcoming.fetch::<[T; STEP]>();
            *codes = self.step_with_each(step, multipliers);
        }
        if !rest.is_empty() {
            let codes = self.step_with_each(&padded(rest), &padded(rest_multipliers));
            rest_codes.copy_from_slice(&codes[..rest.len()]);
        }
    }

    #[inline(always)]
    fn step_with_each<T: Source>(
        &mut self,
        x: &[T; STEP],
        multipliers: &[f32; STEP],
    ) -> [u8; STEP] {
        let (x, multipliers) = (T::load(self.simd, x), f32::load(self.simd, multipliers));
        self.codes(x[0] * multipliers[0], x[1] * multipliers[1])
    }
}

#[inline(always)]
fn padded<T: Source>(rest: &[T]) -> [T; STEP] {
    let mut step = [T::default(); STEP];
    step[..rest.len()].copy_from_slice(rest);
    step
}
