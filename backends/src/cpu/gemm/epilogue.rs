//! From the totals of a tile to its results.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use samebits_core::{CANONICAL_NAN, DType};

use super::Problem;
use super::kernel::Blocks;
use super::pack::Window;
use super::tile::Tile;
use crate::cpu::convert::store;

pub(super) struct Epilogue<'a> {
    level: Level,
    dtype: DType,
    /// Of the tile's rows and of its columns, unless the spans had their own.
    scales: Option<[&'a [f32]; 2]>,
    bias: &'a [f32],
}

impl<'a> Epilogue<'a> {
    /// It takes room for the rows, and twice for the columns, in whole vectors.
    pub fn new(
        problem: &Problem<'_>,
        tile: &Tile<'_>,
        [of_rows, of_cols, bias]: [&'a mut [f32]; 3],
    ) -> Self {
        bias.fill(0.0);
        problem
            .bias
            .iter()
            .for_each(|values| values.widen(tile.cols.start, &mut bias[..tile.cols.len()]));
        let has_scales = problem.kernel.blocks == Blocks::Absent;
        if has_scales {
            let window =
                |rows: &Range<usize>| Window { item: tile.item, rows: rows.clone(), k: 0..0 };
            problem.a.scales_into(&window(&tile.rows), 1, of_rows, [1, 0]);
            problem.b.scales_into(&window(&tile.cols), 1, of_cols, [1, 0]);
        }
        let scales = has_scales.then_some([&*of_rows, &*of_cols]);
        Self { level: problem.level, dtype: problem.out, scales, bias }
    }

    /// `totals` has a line of whole vectors for each of the rows `out`, which start at the tile's row `top`.
    pub fn finish(
        &self,
        totals: &mut [f32],
        top: usize,
        cols: Range<usize>,
        out: &mut [&mut [u8]],
    ) {
        dispatch!(self.level, simd => self.finish_on(simd, totals, top, cols, out));
    }

    #[inline(always)]
    fn finish_on<S: Simd>(
        &self,
        simd: S,
        totals: &mut [f32],
        top: usize,
        cols: Range<usize>,
        out: &mut [&mut [u8]],
    ) {
        let (lanes, size, width) = (S::f32s::LEN, self.dtype.size(), totals.len() / out.len());
        let is_direct = self.dtype == DType::F32 && cols.len().is_multiple_of(lanes);
        let nan = S::f32s::splat(simd, f32::from_bits(CANONICAL_NAN));
        for ((row, line), out) in (top..).zip(totals.chunks_exact_mut(width)).zip(out) {
            let out = &mut out[cols.start * size..cols.end * size];
            for at in (0..cols.len()).step_by(lanes) {
                // Parts are added from +0 even if there is only one, which turns -0 into +0.
                let total = S::f32s::from_slice(simd, &line[at..][..lanes]) + 0.0;
                let bias = S::f32s::from_slice(simd, &self.bias[cols.start + at..][..lanes]);
                let y = match self.scales {
                    Some([of_rows, of_cols]) => {
                        let scales =
                            S::f32s::from_slice(simd, &of_cols[cols.start + at..][..lanes]);
                        total.mul_add_precise(scales * of_rows[row], bias)
                    }
                    None => total + bias,
                };
                let to = if is_direct { cast_slice_mut(out) } else { &mut *line };
                y.simd_eq(y).select(y, nan).store_slice(&mut to[at..][..lanes]);
            }
            if !is_direct {
                store(self.level, &line[..cols.len()], self.dtype, out);
            }
        }
    }
}
