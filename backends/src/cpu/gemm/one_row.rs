//! A single row of A uses each value of B once. So B is read in the order of its memory, and decoded in
//! registers.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use samebits_core::loss_math::power_of_two;
use samebits_core::op::Gemm;
use samebits_core::{DType, Result};

use super::Problem;
use super::decode::{Bf16Pairs, Codes, Decoder, Floats};
use super::kernel::{Blocks, STRETCH};
use super::lines::Lines;
use super::pack::Window;
use super::ranges::is_moderate;
use crate::cpu::prefetch::Lookahead;

/// The longest row that is widened whole.
const LONGEST_ROW: usize = 1 << 20;
/// Rows of B that go side by side, at most. The hardware's prefetcher follows no more.
const MOST_LINES: usize = 32;
/// How much of K is turned at once: a multiple of every span.
const PIECE: usize = 128;
/// How much of K has its scales turned at once.
const SCALED_PIECE: usize = 16 * PIECE;

/// What a moderate A gains beside shrunk FP8, so that no product overflows or is subnormal.
const RAISED_BINADES: i32 = 64;

#[repr(align(64))]
struct Aligned<T>(T);

/// The row of A, and its scale for each span.
struct Row<'a> {
    values: &'a [f32],
    scales: &'a [f32],
}

/// Whether a product has one row, and a B that is stored along K in whole words.
pub(super) fn suits(level: Level, op: &Gemm<'_>) -> Result<bool> {
    let dtype = op.b.values.dtype;
    Ok(op.m == 1
        && !(op.a.transposed || op.b.transposed || dtype == DType::F16)
        && op.tensor_core().is_none()
        && (1..=LONGEST_ROW.min(op.part())).contains(&op.k)
        && (op.k * dtype.size()).is_multiple_of(4)
        && (!matches!(dtype, DType::Fp8(_)) || is_moderate(level, op.a.values)?))
}

impl Problem<'_> {
    /// Writes the totals of some columns, up to a multiple of [`MOST_LINES`]. It declines FP8 that is not
    /// finite. `room` has twice K.
    pub(super) fn one_row(
        &self,
        item: usize,
        cols: Range<usize>,
        room: &mut [f32],
        totals: &mut [f32],
    ) -> bool {
        let (window, (values, scales)) =
            (Window { item, rows: 0..1, k: 0..self.k }, room.split_at_mut(self.k));
        self.a.line(&self.a.lines(&window), 0).widen(0, values);
        if self.kernel.blocks != Blocks::Absent {
            self.a.scales_into(&window, self.kernel.span, scales, [0, 1]);
        }
        let window = Window { rows: cols, ..window };
        let dtype = self.b.lines(&window).dtype;
        dispatch!(self.level, simd => match dtype {
            DType::Fp8(format) => {
                // A takes back some of what B lacks. Then every product is exact, and sums round as they would.
                values.iter_mut().for_each(|a| *a *= power_of_two(RAISED_BINADES));
                self.lines_of(simd, Codes::new(simd, format), Row { values, scales }, &window, totals)
            }
            DType::Bf16 => self.lines_of(simd, Bf16Pairs, Row { values, scales }, &window, totals),
            _ => self.lines_of(simd, Floats, Row { values, scales }, &window, totals),
        })
    }

    #[inline(always)]
    fn lines_of<S: Simd, D: Decoder<S>>(
        &self,
        simd: S,
        mut decoder: D,
        a: Row<'_>,
        window: &Window,
        totals: &mut [f32],
    ) -> bool {
        let (lanes, span, zero) = (S::f32s::LEN, self.kernel.span, S::f32s::splat(simd, 0.0));
        let (width, is_shrunk) = (MOST_LINES.min(4 * lanes), D::COUNT == 4);
        let rest = if is_shrunk { power_of_two(decoder.binades() - RAISED_BINADES) } else { 1.0 };
        let Aligned(words) = &mut Aligned([0.0; PIECE * MOST_LINES]);
        let Aligned(b_scales) = &mut Aligned([0.0; SCALED_PIECE / STRETCH * MOST_LINES]);
        let (all, last_span) = (self.b.lines(window), SCALED_PIECE / span - 1);
        for (first, out) in (0..all.count).step_by(width).zip(totals.chunks_exact_mut(width)) {
            let (bytes, count) = (&all.bytes[first * all.stride..], width.min(all.count - first));
            let mut upcoming = Lookahead(bytes.as_ptr().wrapping_add(width * all.stride));
            let (mut totals, mut spans) = ([zero; 4], 0);
            for (start, values) in (0..).step_by(PIECE).zip(a.values.chunks(PIECE)) {
                if self.kernel.blocks != Blocks::Absent && start % SCALED_PIECE == 0 {
                    let top = window.rows.start + first;
                    let (rows, k) = (top..top + count, start..self.k.min(start + SCALED_PIECE));
                    self.b.scales_into(&Window { rows, k, ..*window }, span, b_scales, [1, width]);
                }
                let (bytes, len) = (&bytes[start * 4 / D::COUNT..], values.len() / D::COUNT);
                Lines { bytes, count, len, ..all }.turn_with(simd, Floats, words, width);
                let mut lines = words.chunks_exact(width);
                for values in values.chunks(span) {
                    let mut sums = [zero; 4];
                    for (a, words) in values.chunks_exact(D::COUNT).zip(&mut lines) {
                        upcoming.fetch_bytes(4 * width);
                        for (sum, words) in sums.iter_mut().zip(words.chunks_exact(lanes)) {
                            let b = decoder.shrunk(S::f32s::from_slice(simd, words).bitcast());
                            for (&a, b) in a.iter().zip(b) {
                                let a = S::f32s::splat(simd, a);
                                *sum = if is_shrunk {
                                    b.mul_add(a, *sum)
                                } else {
                                    b.mul_add_precise(a, *sum)
                                };
                            }
                        }
                    }
                    let scales = &b_scales[(spans & last_span) * width..][..width];
                    for ((total, sum), scales) in
                        totals.iter_mut().zip(sums).zip(scales.chunks_exact(lanes))
                    {
                        let sum = if is_shrunk { sum * rest } else { sum };
                        *total = match self.kernel.blocks {
                            Blocks::Absent => *total + sum,
                            _ => sum.mul_add_precise(
                                S::f32s::from_slice(simd, scales) * a.scales[spans],
                                *total,
                            ),
                        };
                    }
                    spans += 1;
                }
            }
            totals
                .iter()
                .zip(out.chunks_exact_mut(lanes))
                .for_each(|(total, out)| total.store_slice(out));
        }
        decoder.was_right()
    }
}
