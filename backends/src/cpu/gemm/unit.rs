//! The vector arithmetic under the register kernel.

use fearless_simd::prelude::*;

pub(super) trait Unit: Copy {
    type Vector: Copy;
    const LANES: usize;

    fn splat(self, value: f32) -> Self::Vector;
    /// The first [`Self::LANES`].
    fn load(self, values: &[f32]) -> Self::Vector;
    fn store(self, vector: Self::Vector, out: &mut [f32]);
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Rounded once.
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Adds the products of two packed words.
    fn step(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
}

/// A word is one f32. Without an fma of the processor, a step builds one only if products can round.
pub(super) const ROUNDING: u8 = 0;
pub(super) const EXACT: u8 = 1;
/// A word is two bf16, of which the high one comes first.
#[cfg(any(test, target_arch = "x86_64"))]
pub(super) const PAIRS: u8 = 2;

/// Any level, with words of one of those kinds.
#[derive(Clone, Copy)]
pub(super) struct Portable<S, const WORDS: u8>(pub S);

impl<S: Simd, const WORDS: u8> Unit for Portable<S, WORDS> {
    type Vector = S::f32s;
    const LANES: usize = S::f32s::LEN;

    #[inline(always)]
    fn splat(self, value: f32) -> S::f32s {
        S::f32s::splat(self.0, value)
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> S::f32s {
        S::f32s::from_slice(self.0, &values[..Self::LANES])
    }

    #[inline(always)]
    fn store(self, vector: S::f32s, out: &mut [f32]) {
        vector.store_slice(&mut out[..Self::LANES]);
    }

    #[inline(always)]
    fn add(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a + b
    }

    #[inline(always)]
    fn mul(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
    }

    #[inline(always)]
    fn fma(self, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
        a.mul_add_precise(b, c)
    }

    #[inline(always)]
    fn step(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        match WORDS {
            #[cfg(test)]
            PAIRS => {
                S::f32s::from_fn(self.0, |at| super::tests::dot_of_pairs(a[at], b[at], sum[at]))
            }
            EXACT => a.mul_add(b, sum),
            _ => a.mul_add_precise(b, sum),
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use super::{PAIRS, Unit};

    /// The part of AVX-512 that Skylake has too. Only [`Self::assume`] makes one.
    #[derive(Clone, Copy)]
    pub struct Avx512<const WORDS: u8>(());

    impl<const WORDS: u8> Avx512<WORDS> {
        /// # Safety
        /// The processor has AVX512F, and for [`PAIRS`] AVX512-BF16.
        pub unsafe fn assume() -> Self {
            Self(())
        }
    }

    impl<const WORDS: u8> Unit for Avx512<WORDS> {
        type Vector = __m512;
        const LANES: usize = 16;

        #[inline(always)]
        fn splat(self, value: f32) -> __m512 {
            // SAFETY: `self` stands for the instructions.
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        fn load(self, values: &[f32]) -> __m512 {
            // SAFETY: `self` stands for the instructions, and the slice has 16 values.
            unsafe { _mm512_loadu_ps(values[..16].as_ptr()) }
        }

        #[inline(always)]
        fn store(self, vector: __m512, out: &mut [f32]) {
            // SAFETY: `self` stands for the instructions, and the slice has 16 values.
            unsafe { _mm512_storeu_ps(out[..16].as_mut_ptr(), vector) }
        }

        #[inline(always)]
        fn add(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` stands for the instructions.
            unsafe { _mm512_add_ps(a, b) }
        }

        #[inline(always)]
        fn mul(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` stands for the instructions.
            unsafe { _mm512_mul_ps(a, b) }
        }

        #[inline(always)]
        fn fma(self, a: __m512, b: __m512, c: __m512) -> __m512 {
            // SAFETY: `self` stands for the instructions.
            unsafe { _mm512_fmadd_ps(a, b, c) }
        }

        #[inline(always)]
        fn step(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            if WORDS != PAIRS {
                return self.fma(a, b, sum);
            }
            // SAFETY: `self` stands for the instructions, and both types are 64 plain bytes.
            unsafe {
                let [a, b] = std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([a, b]);
                _mm512_dpbf16_ps(sum, a, b)
            }
        }
    }
}
