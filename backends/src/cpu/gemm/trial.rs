//! Tries AVX512-BF16. On AMD's Zen its dot product is two fused multiply-adds in the time of one. Other
//! processors may differ in bits or in speed.

use std::time::{Duration, Instant};

use samebits_core::threefry;

use super::kernel::{Blocks, DEPTH, Job, Kernel, MAX_SPANS, PANEL_ROWS, PackedRow};
use crate::cpu::SimdLevel;

const COLS: usize = 64;

/// A bf16 from 2^-8 to 2^8, so that most sums round and their order shows.
fn value(line: usize, k: usize) -> u32 {
    let bits = threefry([0, 0], [line as u32, k as u32])[0];
    (bits & 0x87FF) + (119 << 7)
}

/// The totals of one panel, and the best time of a few runs.
fn run(simd: SimdLevel, has_pairs: bool) -> (Vec<f32>, Duration) {
    let word = |line, k| match has_pairs {
        true => f32::from_bits(value(line, 2 * k) << 16 | value(line, 2 * k + 1)),
        false => f32::from_bits(value(line, k) << 16),
    };
    let a: [PackedRow; PANEL_ROWS] =
        std::array::from_fn(|row| std::array::from_fn(|k| word(row, k)));
    let b = Vec::from_iter(
        (0..(DEPTH + MAX_SPANS) * COLS).map(|at| word(PANEL_ROWS + at % COLS, at / COLS)),
    );
    let kernel = Kernel {
        simd,
        panel_cols: COLS,
        span: 128,
        blocks: Blocks::Absent,
        has_pairs,
        may_skip_fma: true,
    };
    let mut totals = vec![0.0; PANEL_ROWS * COLS];
    // A panel this short stays in the L1 cache. The first runs wake the wide units.
    let times = (0..200).map(|_| {
        let (start, upcoming) = (Instant::now(), &mut Default::default());
        kernel.run(Job { a: &a, b: &b, depth: 96, totals: &mut totals, are_unset: true, upcoming });
        start.elapsed()
    });
    let best = times.min().unwrap_or_default();
    (totals, best)
}

/// Whether pairs are quicker than single values, or `None` if they give other bits.
pub(in crate::cpu) fn pairs_are_quicker(simd: SimdLevel) -> Option<bool> {
    let [(expected, usual), (found, paired)] = [false, true].map(|has_pairs| run(simd, has_pairs));
    (found == expected).then_some(5 * paired < 4 * usual)
}
