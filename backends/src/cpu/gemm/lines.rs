//! Stored lines of an operand, turned so that each line has a lane. They move as 32-bit words, so FP8
//! takes a quarter of the shuffles that floats would.

use fearless_simd::prelude::*;
use samebits_core::DType;

use super::decode::{Bf16Pairs, Codes, Decoder, E8m0Bytes, Floats};
use crate::cpu::prefetch::Region;

/// The most lanes that a vector has.
const MAX_LANES: usize = 16;

/// Equally spaced runs of elements.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    /// From the start of the first line to the end of the tensor.
    pub bytes: &'a [u8],
    pub dtype: DType,
    /// In bytes.
    pub stride: usize,
    pub count: usize,
    pub len: usize,
}

impl Lines<'_> {
    pub fn region(&self) -> Region {
        Region::new(self.bytes.as_ptr(), [self.count, self.len * self.dtype.size()], self.stride)
    }

    /// Puts the element at each position of each line at `position` · `pitch` + `line`. It also writes
    /// what follows them, up to a whole word and a whole vector. It declines f16, and FP8 that is not
    /// finite.
    #[inline(always)]
    pub fn turn<S: Simd>(&self, simd: S, out: &mut [f32], pitch: usize) -> bool {
        match self.dtype {
            DType::F32 => self.turn_with(simd, Floats, out, pitch),
            DType::Bf16 => self.turn_with(simd, Bf16Pairs, out, pitch),
            DType::U8 => self.turn_with(simd, E8m0Bytes, out, pitch),
            DType::Fp8(format) => self.turn_with(simd, Codes::new(simd, format), out, pitch),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn turn_with<S: Simd, D: Decoder<S>>(
        &self,
        simd: S,
        mut decoder: D,
        out: &mut [f32],
        pitch: usize,
    ) -> bool {
        let (lanes, words) = (S::u32s::LEN, self.len.div_ceil(D::COUNT));
        let mut square = [S::u32s::splat(simd, 0); MAX_LANES];
        for line in (0..self.count).step_by(lanes) {
            for first in (0..words).step_by(lanes) {
                self.square(simd, line, first, &mut square);
                let count = lanes.min(words - first);
                let reach = (count * D::COUNT - 1) * pitch + lanes;
                let out = out[first * D::COUNT * pitch + line..][..reach].as_mut_ptr();
                // A constant count keeps the square in registers.
                for (word, &words) in square[..lanes].iter().enumerate() {
                    if word < count {
                        let values = decoder.values(words);
                        for (index, values) in values[..D::COUNT].iter().enumerate() {
                            let at = (word * D::COUNT + index) * pitch;
                            // SAFETY: `at` + `lanes` is at most `reach`, which was checked above.
                            values.store_slice(unsafe {
                                std::slice::from_raw_parts_mut(out.add(at), lanes)
                            });
                        }
                    }
                }
            }
        }
        decoder.was_right()
    }

    /// As many words from the word `first` on, of as many lines, as a vector has lanes.
    #[inline(always)]
    fn square<S: Simd>(&self, simd: S, line: usize, first: usize, out: &mut [S::u32s; MAX_LANES]) {
        let (lanes, start) = (S::u32s::LEN, line * self.stride + 4 * first);
        let padded;
        let (bytes, stride) =
            match self.bytes.get(start..start + (lanes - 1) * self.stride + 4 * lanes) {
                Some(bytes) => (bytes.as_ptr(), self.stride),
                None => {
                    padded = self.padded(start);
                    (padded.as_ptr().cast(), 4 * MAX_LANES)
                }
            };
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx2(_) = simd.level() {
            // SAFETY: this is AVX2, and either source has 8 lines of 32 bytes at this stride.
            for (out, words) in out.iter_mut().zip(unsafe { avx2::square(bytes, stride) }) {
                *out = S::u32s::from_slice(simd, &bytemuck::cast::<_, [u32; 8]>(words));
            }
            return;
        }
        for (line, out) in out[..lanes].iter_mut().enumerate() {
            // SAFETY: either source has `lanes` lines of as many words, at this stride.
            let line = unsafe { std::slice::from_raw_parts(bytes.add(line * stride), 4 * lanes) };
            *out = S::u8s::from_slice(simd, line).bitcast();
        }
        // Each round moves one bit of the line's number into the lane's.
        for _ in 0..lanes.ilog2() {
            let before = *out;
            for pair in 0..lanes / 2 {
                (out[2 * pair], out[2 * pair + 1]) =
                    before[pair].interleave(before[pair + lanes / 2]);
            }
        }
    }

    /// The square at the tensor's end, with zeros for what lies past that.
    #[inline(never)]
    fn padded(&self, start: usize) -> [[u8; 4 * MAX_LANES]; MAX_LANES] {
        let mut square = [[0; _]; _];
        for (line, out) in square.iter_mut().enumerate() {
            let rest = self.bytes.get(start + line * self.stride..).unwrap_or_default();
            let len = rest.len().min(out.len());
            out[..len].copy_from_slice(&rest[..len]);
        }
        square
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    /// AVX2 is slow to shuffle across the halves of a register, so the loads do that.
    ///
    /// # Safety
    /// The processor has AVX2, and 32 bytes can be read from each of 8 lines.
    #[inline(always)]
    pub unsafe fn square(bytes: *const u8, stride: usize) -> [__m256; 8] {
        // SAFETY: the caller vouches for the instructions and for the memory.
        unsafe {
            let mut out = [_mm256_setzero_ps(); 8];
            for half in 0..2 {
                let mut lines = [_mm256_setzero_ps(); 4];
                for (line, words) in lines.iter_mut().enumerate() {
                    let low = bytes.add(line * stride + 16 * half);
                    *words = _mm256_loadu2_m128(low.add(4 * stride).cast(), low.cast());
                }
                let [a, b, c, d] = lines;
                let pairs = [
                    (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)),
                    (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)),
                ];
                for (index, (left, right)) in pairs.into_iter().enumerate() {
                    out[4 * half + 2 * index] = _mm256_shuffle_ps::<0x44>(left, right);
                    out[4 * half + 2 * index + 1] = _mm256_shuffle_ps::<0xEE>(left, right);
                }
            }
            out
        }
    }
}
