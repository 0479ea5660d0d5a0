//! Turns short lines of 32-bit words, so that each line has a lane.

use fearless_simd::prelude::*;

/// The most lanes that a vector has.
pub(super) const MAX_LANES: usize = 16;
/// The words of a line that are turned at once.
pub(super) const WORDS: usize = 8;

/// A loop over them. With wide vectors it is unrolled, so that those stay in registers. With narrow ones
/// that would only take long to compile.
macro_rules! each_word {
    ($word:ident of $level:ident => $body:expr) => {
        if const { $level::u32s::LEN >= 8 } {
            each_word!($word => $body, 0 1 2 3 4 5 6 7)
        } else {
            for $word in 0..WORDS {
                $body
            }
        }
    };
    ($word:ident => $body:expr, $($index:literal)+) => {{
        $({
            let $word: usize = $index;
            $body
        })+
    }};
}
pub(super) use each_word;

/// A vector for each position in the lines.
///
/// # Safety
/// [`WORDS`] words can be read at `bytes`, and at each multiple of `stride` from there, for each lane.
#[inline(always)]
pub(super) unsafe fn turned<S: Simd>(simd: S, bytes: *const u8, stride: usize) -> [S::u32s; WORDS] {
    let (lanes, mut out) = (S::u32s::LEN, [S::u32s::splat(simd, 0); WORDS]);
    #[cfg(target_arch = "x86_64")]
    if const { S::u32s::LEN >= 8 } {
        // SAFETY: only AVX2 has 8 lanes, and only AVX-512 has 16. The caller vouches for the memory.
        let words = unsafe {
            if lanes == 8 { x86::of_8(bytes, stride) } else { x86::of_16(bytes, stride) }
        };
        for (out, words) in out.iter_mut().zip(&words) {
            *out = S::u32s::from_slice(simd, &words[..lanes]);
        }
        return out;
    }
    for (index, square) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        for (line, words) in square.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the memory, and a vector has 4 lanes here.
            let line = unsafe {
                std::slice::from_raw_parts(bytes.add(line * stride + 16 * index), 4 * lanes)
            };
            *words = S::u8s::from_slice(simd, line).bitcast();
        }
        // Each round moves one bit of the line's number into the lane's.
        for _ in 0..2 {
            let ((a, b), (c, d)) =
                (square[0].interleave(square[2]), square[1].interleave(square[3]));
            *square = [a, b, c, d];
        }
    }
    out
}

/// One port does all shuffles on Intel, so the loads join the halves of the registers.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    type Turned = [[u32; super::MAX_LANES]; super::WORDS];

    /// The 4 x 4 squares in each 128 bits of four registers.
    macro_rules! turn_quarters {
        ($lines:expr, $low:ident, $high:ident, $shuffle:ident) => {{
            let [a, b, c, d] = $lines;
            let ([first, second], [third, fourth]) =
                ([$low(a, b), $low(c, d)], [$high(a, b), $high(c, d)]);
            [
                $shuffle::<0x44>(first, second),
                $shuffle::<0xEE>(first, second),
                $shuffle::<0x44>(third, fourth),
                $shuffle::<0xEE>(third, fourth),
            ]
        }};
    }

    /// # Safety
    /// The processor has AVX2, and 32 bytes can be read from each of 8 lines.
    #[inline(always)]
    pub unsafe fn of_8(bytes: *const u8, stride: usize) -> Turned {
        let mut out = [[0; _]; _];
        // SAFETY: the caller vouches for the instructions and for the memory.
        unsafe {
            for half in 0..2 {
                let mut lines = [_mm256_setzero_ps(); 4];
                for (line, words) in lines.iter_mut().enumerate() {
                    let low = bytes.add(line * stride + 16 * half);
                    *words = _mm256_loadu2_m128(low.add(4 * stride).cast(), low.cast());
                }
                let turned = turn_quarters!(
                    lines,
                    _mm256_unpacklo_ps,
                    _mm256_unpackhi_ps,
                    _mm256_shuffle_ps
                );
                for (out, words) in out[4 * half..].iter_mut().zip(turned) {
                    _mm256_storeu_ps(out.as_mut_ptr().cast(), words);
                }
            }
        }
        out
    }

    /// # Safety
    /// The processor has AVX512F and AVX512DQ, and 32 bytes can be read from each of 16 lines.
    #[inline(always)]
    pub unsafe fn of_16(bytes: *const u8, stride: usize) -> Turned {
        let mut out = [[0; _]; _];
        // SAFETY: the caller vouches for the instructions and for the memory.
        unsafe {
            let mut lines = [[_mm512_setzero_ps(); 4]; 2];
            for line in 0..8 {
                let low = bytes.add((line / 4 * 8 + line % 4) * stride);
                let (low, high) =
                    (_mm256_loadu_ps(low.cast()), _mm256_loadu_ps(low.add(4 * stride).cast()));
                lines[line / 4][line % 4] =
                    _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high);
            }
            let upper =
                turn_quarters!(lines[0], _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps);
            let lower =
                turn_quarters!(lines[1], _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps);
            for (at, (upper, lower)) in upper.into_iter().zip(lower).enumerate() {
                _mm512_storeu_ps(
                    out[at].as_mut_ptr().cast(),
                    _mm512_shuffle_f32x4::<0x88>(upper, lower),
                );
                _mm512_storeu_ps(
                    out[4 + at].as_mut_ptr().cast(),
                    _mm512_shuffle_f32x4::<0xDD>(upper, lower),
                );
            }
        }
        out
    }
}
