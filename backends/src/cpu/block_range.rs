//! The range of magnitudes in each block.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i32x16};
use samebits_core::op::MAX_RANGE_SIDE;
use samebits_core::statistics_math::root_of_range;
use samebits_core::{DType, Tiling};

use super::convert::{INFINITY, MAGNITUDE, Values, store};
use super::{RUN, TASK};
use crate::threads;

const _: () = assert!(MAX_RANGE_SIDE <= RUN);
const LANES: usize = 16;

/// Two keys whose maxima give the largest magnitude and the smallest. A zero or a NaN raises neither.
#[inline(always)]
fn keys<S: Simd>(simd: S, x: &[f32; LANES]) -> [i32x16<S>; 2] {
    let magnitude = i32x16::from_slice(simd, bytemuck::cast_slice(x)) & MAGNITUDE as i32;
    let high = magnitude.simd_le(INFINITY as i32).select(magnitude, i32x16::splat(simd, 0));
    // For a zero this wraps round to the lowest integer.
    [high, i32x16::splat(simd, i32::MIN) - magnitude]
}

#[inline(always)]
fn raise<S: Simd>(simd: S, stored: &mut [i32; LANES], key: i32x16<S>, is_first: bool) {
    let key = if is_first { key } else { key.max(i32x16::from_slice(simd, stored)) };
    key.store_slice(stored);
}

/// Leaves the largest key of each group of `width` at the front.
#[inline(always)]
fn gather_maxima<S: Simd>(simd: S, keys: &mut [i32; RUN], mut len: usize, mut width: usize) {
    while width.is_multiple_of(2) && len.is_multiple_of(2) {
        let vectors = keys.as_chunks_mut::<LANES>().0;
        for pair in 0..len.div_ceil(2 * LANES) {
            let (a, b) = (
                i32x16::from_slice(simd, &vectors[2 * pair]),
                i32x16::from_slice(simd, &vectors[2 * pair + 1]),
            );
            a.unzip_low(b).max(a.unzip_high(b)).store_slice(&mut vectors[pair]);
        }
        (len, width) = (len / 2, width / 2);
    }
    for group in (0..len.div_ceil(width)).take_while(|_| width > 1) {
        keys[group] = keys[group * width..len.min((group + 1) * width)]
            .iter()
            .copied()
            .fold(i32::MIN, i32::max);
    }
}

pub(super) fn block_ranges(level: Level, x: Values<'_>, tiling: Tiling, out: &mut [u8]) {
    let Tiling { rows, cols, block_rows, block_cols, grid_cols, .. } = tiling;
    let (blocks_per_strip, size) = (RUN / block_cols, size_of::<f32>());
    let bands_per_task = TASK.div_ceil(block_rows * cols.max(1));
    threads::each_chunk(out, [bands_per_task * grid_cols * size, 1], |task, out| {
        let (scratch, highs, lows) = (&mut [0.0; RUN], &mut [0; RUN], &mut [0; RUN]);
        let bands = (task * bands_per_task..).zip(out.chunks_mut(grid_cols * size));
        let strips = bands.flat_map(|(band, out)| {
            out.chunks_mut(blocks_per_strip * size).enumerate().map(move |strip| (band, strip))
        });
        for (band, (strip, out)) in strips {
            let (left, top, blocks) =
                (strip * blocks_per_strip * block_cols, band * block_rows, out.len() / size);
            let width = (blocks * block_cols).min(cols - left);
            dispatch!(level, simd => {
                for row in top..rows.min(top + block_rows) {
                    let (start, mut next) = (row * cols + left, x.lookahead((row + 1) * cols + left));
                    let (vectors, rest) = x.run(start..start + width, scratch).as_chunks::<LANES>();
                    let mut ragged = [0.0; LANES];
                    rest.iter().zip(&mut ragged).for_each(|(x, padded)| *padded = *x);
                    let stored = highs.as_chunks_mut().0.iter_mut().zip(lows.as_chunks_mut().0);
                    for (index, (high, low)) in stored.enumerate().take(width.div_ceil(LANES)) {
                        next.fetch::<[f32; LANES]>();
                        let [as_high, as_low] = keys(simd, vectors.get(index).unwrap_or(&ragged));
                        raise(simd, high, as_high, row == top);
                        raise(simd, low, as_low, row == top);
                    }
                }
                gather_maxima(simd, highs, width, block_cols);
                gather_maxima(simd, lows, width, block_cols);
                for ((range, &high), &low) in scratch[..blocks].iter_mut().zip(&*highs).zip(&*lows) {
                    *range = root_of_range(f32::from_bits(high as u32), f32::from_bits(i32::MIN.wrapping_sub(low) as u32));
                }
            });
            store(level, &scratch[..blocks], DType::F32, out);
        }
    });
}
