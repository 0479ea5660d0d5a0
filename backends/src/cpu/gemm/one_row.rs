//! A single row of A uses each value of B once. So B is read in the order of its memory, and decoded in
//! registers.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use samebits_core::loss_math::power_of_two;
use samebits_core::op::Gemm;
use samebits_core::{DType, Result};

use super::Problem;
use super::kernel::{Blocks, SHORTEST_SPAN};
use super::pack::Window;
use super::ranges::is_moderate;
use crate::cpu::Aligned;
use crate::cpu::decode::{Bf16Pairs, Codes, Decoder, Floats};
use crate::cpu::prefetch::prefetch;

/// The longest row that is widened whole.
const LONGEST_ROW: usize = 1 << 20;
/// Rows of B that go side by side.
const LINES: usize = 16;
/// How much of K has its scales turned at once.
const SCALED_PIECE: usize = 2048;
/// What a moderate A gains beside shrunk FP8, so that no product overflows or is subnormal.
const RAISED_BINADES: i32 = 64;

/// The row of A, and its scale for each span.
struct Row<'a> {
    values: &'a [f32],
    scales: &'a [f32],
}

/// Whether a product has one row, and a B that is stored along K in whole spans.
pub(super) fn suits(level: Level, op: &Gemm<'_>) -> Result<bool> {
    let dtype = op.b.values.dtype;
    Ok(op.m == 1
        && !(op.a.transposed || op.b.transposed || dtype == DType::F16)
        && op.tensor_core().is_none()
        && (1..=LONGEST_ROW.min(op.part())).contains(&op.k)
        && op.k.is_multiple_of(SHORTEST_SPAN)
        && (!matches!(dtype, DType::Fp8(_)) || is_moderate(level, op.a.values)?))
}

impl Problem<'_> {
    /// Writes the totals of some columns, up to a multiple of [`LINES`]. It declines FP8 that is not
    /// finite. `room` has twice K, and 64 more.
    pub(super) fn one_row(
        &self,
        item: usize,
        cols: Range<usize>,
        room: &mut [f32],
        totals: &mut [f32],
    ) -> bool {
        let (window, (values, scales)) =
            (Window { item, rows: 0..1, k: 0..self.k }, room.split_at_mut(self.k + 64));
        self.a.lines(&window).line(self.level, 0).widen(0, &mut values[..self.k]);
        values[self.k..].fill(0.0);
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
        let (groups, step, lines) = (LINES / lanes, lanes * D::COUNT, self.b.lines(window));
        let rest = power_of_two(if D::COUNT == 4 { decoder.binades() - RAISED_BINADES } else { 0 });
        let Aligned(b_scales) = &mut Aligned([0.0; SCALED_PIECE / SHORTEST_SPAN * LINES]);
        let (has_blocks, mut words) =
            (self.kernel.blocks != Blocks::Absent, [zero.bitcast(); LINES]);
        for (top, out) in (0..lines.count).step_by(LINES).zip(totals.chunks_exact_mut(LINES)) {
            let (mut totals, mut sums, mut spans) = ([zero; 4], [zero; 4], 0);
            for (start, values) in (0..self.k).step_by(step).zip(a.values.chunks_exact(step)) {
                if has_blocks && start % SCALED_PIECE == 0 {
                    let first = window.rows.start + top;
                    let rows = first..window.rows.end.min(first + LINES);
                    let k = start..self.k.min(start + SCALED_PIECE);
                    self.b.scales_into(&Window { rows, k, ..*window }, span, b_scales, [1, LINES]);
                }
                for group in 0..groups {
                    lines.square(
                        simd,
                        top + group * lanes,
                        start / D::COUNT,
                        &mut words[group * lanes..],
                    );
                }
                // The same place in the next lines, one for each vector of words.
                let mut upcoming = lines
                    .bytes
                    .as_ptr()
                    .wrapping_add((top + LINES) * lines.stride + 4 * start / D::COUNT);
                macro_rules! add_word {
                    ($sum:expr, $group:expr, $word:expr) => {
                        prefetch(upcoming);
                        upcoming = upcoming.wrapping_add(lines.stride);
                        let b = decoder.shrunk(words[$group * lanes + $word]);
                        for at in 0..D::COUNT {
                            let a = S::f32s::splat(simd, values[$word * D::COUNT + at]);
                            $sum = if D::COUNT == 4 {
                                b[at].mul_add(a, $sum)
                            } else {
                                b[at].mul_add_precise(a, $sum)
                            };
                        }
                    };
                }
                let has_two_spans = step > SHORTEST_SPAN && span == SHORTEST_SPAN;
                if has_two_spans {
                    // They take turns, since each is one long chain.
                    for word in 0..lanes / 2 {
                        add_word!(sums[0], 0, word);
                        add_word!(sums[1], 0, (word + lanes / 2));
                    }
                } else {
                    for word in 0..lanes {
                        for group in 0..groups {
                            add_word!(sums[group], group, word);
                        }
                    }
                }
                if (start + step) & (span - 1) != 0 && start + step < self.k {
                    continue;
                }
                for second in 0..1 + usize::from(step > SHORTEST_SPAN) {
                    if second == 0 || (has_two_spans && start + span < self.k) {
                        let scales = &b_scales
                            [((start & (SCALED_PIECE - 1)) >> span.trailing_zeros()) * LINES..];
                        for group in 0..groups {
                            let sum = if D::COUNT == 4 {
                                sums[group + second] * rest
                            } else {
                                sums[group]
                            };
                            totals[group] = if has_blocks {
                                let scales = &scales[second * LINES + group * lanes..][..lanes];
                                sum.mul_add_precise(
                                    S::f32s::from_slice(simd, scales) * a.scales[spans],
                                    totals[group],
                                )
                            } else {
                                totals[group] + sum
                            };
                        }
                        spans += 1;
                    }
                }
                sums = [zero; 4];
            }
            totals
                .iter()
                .zip(out.chunks_exact_mut(lanes))
                .for_each(|(total, out)| total.store_slice(out));
        }
        decoder.was_right()
    }
}
