//! What only fused formulas read and write: integers, and elements that lie apart.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::Level;
use samebits_core::DType;

use crate::cpu::RUN;
use crate::cpu::convert::Values;

/// Fills `out`, row after row, from elements that are `steps` apart down and across.
pub(super) fn load(
    level: Level,
    (bytes, dtype): (&[u8], DType),
    steps: [usize; 2],
    width: usize,
    out: &mut [f32],
) {
    let bits: &mut [u32] = cast_slice_mut(out);
    match dtype {
        DType::Bf16 | DType::F16 => {
            let codes = &mut [0u16; RUN][..bits.len()];
            pick::<u16, _>(cast_slice(bytes), steps, width, codes);
            Values::of_bytes(level, cast_slice(codes), dtype).widen(0, out);
        }
        _ if dtype.size() == 1 => pick::<u8, _>(bytes, steps, width, bits),
        _ if dtype.size() == 2 => pick::<u16, _>(cast_slice(bytes), steps, width, bits),
        _ => pick::<u32, _>(cast_slice(bytes), steps, width, bits),
    }
}

fn pick<T: Pod, U: From<T>>(from: &[T], [down, across]: [usize; 2], width: usize, out: &mut [U]) {
    for (row, out) in out.chunks_exact_mut(width).enumerate() {
        let from = &from[row * down..];
        if across == 1 {
            out.iter_mut().zip(from).for_each(|(out, &bits)| *out = bits.into());
        } else {
            out.iter_mut().enumerate().for_each(|(col, out)| *out = from[col * across].into());
        }
    }
}

/// Stores the low bytes of each word.
pub(super) fn store(words: &[f32], dtype: DType, out: &mut [u8]) {
    let words: &[u32] = cast_slice(words);
    match dtype.size() {
        1 => out.iter_mut().zip(words).for_each(|(out, &word)| *out = word as u8),
        2 => cast_slice_mut(out).iter_mut().zip(words).for_each(|(out, &word)| *out = word as u16),
        _ => out.copy_from_slice(cast_slice(words)),
    }
}
