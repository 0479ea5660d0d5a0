//! The types that quantization reads in place. bf16 is worked on in 16-bit lanes where it can be,
//! because there are half as many bytes to hide the arithmetic behind.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x32, i32x16, u16x32};

use super::encode::{Encoder, STEP, Steps};

/// f32, or the bits of a bf16.
pub(super) trait Source: Copy + Default {
    fn to_f32(self) -> f32;

    fn load<S: Simd>(simd: S, step: &[Self; STEP]) -> [f32x16<S>; 2];

    /// The f32 bits of 16 magnitudes, among which is the largest, or a NaN if there is one.
    #[inline(always)]
    fn larger_half<S: Simd>(simd: S, step: &[Self; STEP]) -> i32x16<S> {
        let [low, high] = Self::load(simd, step);
        low.abs().bitcast::<i32x16<S>>().max(high.abs().bitcast::<i32x16<S>>())
    }

    /// The f32 bits of the largest magnitude, which is a NaN if there is one.
    fn largest<S: Simd>(simd: S, steps: &[[Self; STEP]]) -> u32;

    /// The codes of each step times its multiplier.
    #[inline(always)]
    fn encode<S: Simd>(
        encoder: &mut Encoder<S>,
        steps: &Steps<Self>,
        multipliers: [f32; 2],
    ) -> Steps<u8> {
        encoder.steps(steps, multipliers)
    }
}

impl Source for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[Self; STEP]) -> [f32x16<S>; 2] {
        [f32x16::from_slice(simd, &step[..16]), f32x16::from_slice(simd, &step[16..])]
    }

    #[inline(always)]
    fn largest<S: Simd>(simd: S, steps: &[[Self; STEP]]) -> u32 {
        let mut largest = i32x16::splat(simd, 0);
        for step in steps {
            largest = largest.max(Self::larger_half(simd, step));
        }
        largest.reduce_max() as u32
    }
}

impl Source for u16 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[Self; STEP]) -> [f32x16<S>; 2] {
        let (low, high) = u16x32::from_slice(simd, step).widen();
        [(low << 16).bitcast(), (high << 16).bitcast()]
    }

    #[inline(always)]
    fn larger_half<S: Simd>(simd: S, step: &[Self; STEP]) -> i32x16<S> {
        let pairs: i32x16<S> = (u16x32::from_slice(simd, step) & 0x7FFF).bitcast();
        (pairs << 16).max(pairs & !0xFFFF)
    }

    #[inline(always)]
    fn largest<S: Simd>(simd: S, steps: &[[Self; STEP]]) -> u32 {
        let mut largest = i16x32::splat(simd, 0);
        for step in steps {
            largest = largest.max(u16x32::from_slice(simd, step).cast_signed() & i16::MAX);
        }
        (largest.reduce_max() as u32) << 16
    }

    #[inline(always)]
    fn encode<S: Simd>(
        encoder: &mut Encoder<S>,
        steps: &Steps<Self>,
        multipliers: [f32; 2],
    ) -> Steps<u8> {
        match encoder.steps_in_16_bits(steps, multipliers) {
            Some(codes) => codes,
            None => encoder.steps(steps, multipliers),
        }
    }
}
