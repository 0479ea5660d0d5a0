//! How cuBLASLt sums on an H100: chains of `wgmma`, whose results are added in f32.

use std::array::from_fn;
use std::ops::Range;

use crate::numbers::Format;
use crate::tensor_core::{Adder, Column, MAX_DEPTH, Operand, ROWS, Rows, UNIT_SCALE};

/// A chain restarts after so many products, unless accumulation is fast.
const SPAN: usize = 128;
/// From this depth on, K is dealt into two parts. The real library has a heuristic for that.
const SPLIT_FROM: usize = 1024;

fn pieces(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

fn add_in_order(terms: impl Iterator<Item = Column<f32>>) -> Column<f32> {
    terms.fold([0.0; ROWS], |sum, term| from_fn(|row| sum[row] + term[row]))
}

/// For each line of B, its products with all lines of A. A line has `depth` codes.
pub fn sums(
    adder: Adder,
    [(of_a, a), (of_b, b)]: [(Format, &[u32]); 2],
    depth: usize,
    is_fast: bool,
) -> Vec<f32> {
    let chain = |a: &[u32], b: &[u32], span: Range<usize>| {
        let mut sums = [0; ROWS];
        for slice in pieces(span, MAX_DEPTH) {
            let code = |lines: &[u32], line: usize, k: usize| {
                let at = line * depth + slice.start + k;
                lines.get(at).filter(|_| k < slice.len()).map_or(0, |&code| code as u16)
            };
            let codes: [Column<u16>; MAX_DEPTH] = from_fn(|k| from_fn(|row| code(a, row, k)));
            let b = Operand { format: of_b, codes: &from_fn(|k| code(b, 0, k)), scale: UNIT_SCALE };
            adder.accumulate(&Rows::new(of_a, &codes, [UNIT_SCALE; ROWS]), &b, &mut sums);
        }
        sums.map(f32::from_bits)
    };
    let part = depth.div_ceil(SPAN).div_ceil(if depth >= SPLIT_FROM { 2 } else { 1 }) * SPAN;
    let span = if is_fast { part } else { SPAN };
    let mut results = Vec::new();
    for b in b.chunks(depth) {
        for a in a.chunks(ROWS * depth) {
            let total = |part| add_in_order(pieces(part, span).map(|span| chain(a, b, span)));
            results.extend(&add_in_order(pieces(0..depth, part).map(total))[..a.len() / depth]);
        }
    }
    results
}
