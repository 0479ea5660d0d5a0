//! 32-bit lanes to bytes, in two saturating steps.
//!
//! AVX narrows each 128 bits of a register on their own. Putting the lanes back in order after every step
//! costs a quarter of a cast, so here they stay shuffled until [`in_order`].

use fearless_simd::prelude::*;
use fearless_simd::{i8x64, i16x32, i32x16, u8x64};

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use fearless_simd::kernel;

    kernel!(
        #[inline(always)]
        pub fn to_16_bits(_avx2: Avx2, lanes: [__m256i; 4]) -> [__m256i; 2] {
            [_mm256_packs_epi32(lanes[0], lanes[1]), _mm256_packs_epi32(lanes[2], lanes[3])]
        }
    );
    kernel!(
        #[inline(always)]
        pub fn to_signed_bytes(_avx2: Avx2, lanes: [__m256i; 4]) -> [__m256i; 2] {
            [_mm256_packs_epi16(lanes[0], lanes[1]), _mm256_packs_epi16(lanes[2], lanes[3])]
        }
    );
    kernel!(
        #[inline(always)]
        pub fn to_unsigned_bytes(_avx2: Avx2, lanes: [__m256i; 4]) -> [__m256i; 2] {
            [_mm256_packus_epi16(lanes[0], lanes[1]), _mm256_packus_epi16(lanes[2], lanes[3])]
        }
    );
    kernel!(
        #[inline(always)]
        pub fn in_order(_avx2: Avx2, bytes: [__m256i; 2], steps: u32) -> [__m256i; 2] {
            let order = match steps {
                1 => _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7),
                _ => _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7),
            };
            [
                _mm256_permutevar8x32_epi32(bytes[0], order),
                _mm256_permutevar8x32_epi32(bytes[1], order),
            ]
        }
    );
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;

    use fearless_simd::kernel;

    kernel!(
        #[inline(always)]
        pub fn to_16_bits(_avx512: Avx512, lanes: [__m512i; 2]) -> __m512i {
            _mm512_packs_epi32(lanes[0], lanes[1])
        }
    );
    kernel!(
        #[inline(always)]
        pub fn to_signed_bytes(_avx512: Avx512, lanes: [__m512i; 2]) -> __m512i {
            _mm512_packs_epi16(lanes[0], lanes[1])
        }
    );
    kernel!(
        #[inline(always)]
        pub fn to_unsigned_bytes(_avx512: Avx512, lanes: [__m512i; 2]) -> __m512i {
            _mm512_packus_epi16(lanes[0], lanes[1])
        }
    );
    kernel!(
        #[inline(always)]
        pub fn in_order(_avx512: Avx512, bytes: __m512i, steps: u32) -> __m512i {
            let order = match steps {
                1 => _mm512_setr_epi32(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15),
                _ => _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
            };
            _mm512_permutexvar_epi32(order, bytes)
        }
    );
}

/// Returns from the function of the given name, if the level of `simd` is one of AVX.
macro_rules! on_avx {
    ($simd:expr, $function:ident($lanes:expr $(, $more:expr)?) as $array:ty) => {
        #[cfg(target_arch = "x86_64")]
        match $simd.level() {
            fearless_simd::Level::Avx2(token) => {
                let result = avx2::$function(token, bytemuck::cast($lanes) $(, $more)?);
                return bytemuck::cast::<_, $array>(result).simd_into($simd);
            }
            fearless_simd::Level::Avx512(token) => {
                let result = avx512::$function(token, bytemuck::cast($lanes) $(, $more)?);
                return bytemuck::cast::<_, $array>(result).simd_into($simd);
            }
            _ => {}
        }
    };
}

#[inline(always)]
pub(super) fn to_16_bits<S: Simd>(low: i32x16<S>, high: i32x16<S>) -> i16x32<S> {
    on_avx!(low.simd, to_16_bits([*low, *high]) as [i16; 32]);
    low.saturating_narrow(high)
}

#[inline(always)]
pub(super) fn to_signed_bytes<S: Simd>([low, high]: [i16x32<S>; 2]) -> i8x64<S> {
    on_avx!(low.simd, to_signed_bytes([*low, *high]) as [i8; 64]);
    low.saturating_narrow(high)
}

#[inline(always)]
pub(super) fn to_unsigned_bytes<S: Simd>([low, high]: [i16x32<S>; 2]) -> u8x64<S> {
    on_avx!(low.simd, to_unsigned_bytes([*low, *high]) as [u8; 64]);
    low.max(0).cast_unsigned().saturating_narrow(high.max(0).cast_unsigned())
}

/// Bytes that came through one or two narrowing `steps`, in the order of their lanes.
#[inline(always)]
#[allow(unused_variables, reason = "only AVX shuffles")]
pub(super) fn in_order<S: Simd>(bytes: u8x64<S>, steps: u32) -> u8x64<S> {
    on_avx!(bytes.simd, in_order(*bytes, steps) as [u8; 64]);
    bytes
}
