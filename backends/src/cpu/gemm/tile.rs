//! One task: the cache blocking of a tile of D, and its epilogue.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x8};
use samebits_core::{Result, host};

use super::Problem;
use super::kernel::{DEPTH, MAX_SPANS, PANEL_ROWS, PackedRow};
use super::normalize::{ColumnBlocks, RowBlocks};
use super::pack::Window;
use super::quads::Quads;
use super::tensor_core::Panel;
use crate::cpu::convert::store;

/// Rows of A that are packed at once; they stay in the L2 cache while the panels of B pass.
const BLOCK_ROWS: usize = 24 * PANEL_ROWS;
/// Floats in a cache line.
const LINE: usize = 16;

thread_local! {
    /// Kept between calls, so that its pages are faulted in once.
    static WORKSPACE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Runs `work` on cache-aligned slices of the given lengths, with unspecified contents.
fn with_workspace<const N: usize>(
    lens: [usize; N],
    work: impl FnOnce([&mut [f32]; N]),
) -> Result<()> {
    let needed = lens.iter().map(|len| len.next_multiple_of(LINE)).sum::<usize>() + LINE;
    let mut workspace = WORKSPACE.take();
    if workspace.len() < needed {
        workspace = host::zeroed(needed)?;
    }
    let misalignment = workspace.as_ptr().addr() / size_of::<f32>() % LINE;
    let mut rest = &mut workspace[LINE - misalignment..];
    work(lens.map(|len| {
        let (slice, tail) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE));
        rest = tail;
        &mut slice[..len]
    }));
    WORKSPACE.set(workspace);
    Ok(())
}

/// Consecutive ranges of at most `step`. An empty range gives one empty step.
fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (range.start..range.end.max(range.start + 1)).step_by(step);
    starts.map(move |start| start..range.end.min(start + step))
}

/// What each column of a tile needs in the epilogue.
struct Columns<'a> {
    scales: &'a [f32],
    bias: &'a [f32],
}

/// The decoded operands of one step along K.
struct Packed<'a> {
    a: &'a mut [PackedRow],
    b: &'a mut [f32],
    row_blocks: Vec<RowBlocks>,
    column_blocks: Vec<ColumnBlocks>,
    quads: Quads,
}

impl Problem<'_> {
    /// Computes the tile whose corner is (`top`, `left`) and whose rows are `out`.
    pub(super) fn compute_tile(
        &self,
        item: usize,
        [top, left]: [usize; 2],
        out: &mut [&mut [u8]],
    ) -> Result<()> {
        let width = self.kernel.panel_cols;
        let (rows, cols) = (out.len(), out[0].len() / self.out.size());
        let padded_cols = cols.next_multiple_of(width);
        let is_split = self.k > self.part;
        // With one step along K, each block of rows is finished at once and can reuse the totals.
        let is_one_step = self.k <= DEPTH && !is_split;
        // Likewise one block of rows needs each strip of B once, so all strips share a place in the cache.
        let strip = self.b.strip(&self.kernel);
        let kept_cols = if rows <= BLOCK_ROWS { strip } else { cols.next_multiple_of(strip) };
        let lens = [
            BLOCK_ROWS * size_of::<PackedRow>() / size_of::<f32>(),
            kept_cols * (DEPTH + MAX_SPANS),
            padded_cols * if is_one_step { rows.min(BLOCK_ROWS) } else { rows },
            padded_cols * if is_split { rows } else { 0 },
            padded_cols,
            padded_cols,
            padded_cols,
        ];
        with_workspace(lens, |[a, b, totals, sums, scales, bias, line]| {
            let a: &mut [PackedRow] = a.as_chunks_mut().0;
            sums.fill(0.0);
            bias.fill(0.0);
            self.bias.iter().for_each(|values| values.widen(left, &mut bias[..cols]));
            if !self.kernel.has_blocks {
                (0..cols).for_each(|col| scales[col] = self.b.scale(item, left + col, 0));
            }
            let columns = Columns { scales, bias };
            let normalized = |count| if self.tensor_kernel.is_some() { count } else { 0 };
            let mut packed = Packed {
                a,
                b,
                row_blocks: vec![RowBlocks::EMPTY; normalized(rows.min(BLOCK_ROWS))],
                column_blocks: vec![ColumnBlocks::EMPTY; normalized(kept_cols / width)],
                quads: Quads::new(),
            };

            for part in steps(0..self.k, self.part) {
                for k in steps(part.clone(), DEPTH) {
                    for block in steps(0..rows, BLOCK_ROWS) {
                        let window =
                            Window { item, rows: top + block.start..top + block.end, k: k.clone() };
                        let first = if is_one_step { 0 } else { block.start * padded_cols };
                        let stored = first..first + block.len() * padded_cols;
                        let mut totals = &mut totals[stored.clone()];
                        if k.start == part.start {
                            self.start_totals(&window, left..left + cols, totals);
                        }
                        self.add_products(
                            &window,
                            left..left + cols,
                            block.start == 0,
                            &mut packed,
                            totals,
                        );
                        if is_split && k.end == part.end {
                            let sums = &mut sums[stored];
                            sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum += *total);
                            totals = sums;
                        }
                        if k.end == self.k {
                            self.finish(&window, totals, &columns, line, &mut out[block]);
                        }
                    }
                }
            }
        })
    }

    /// Folds the products of a window of A into its totals. The first block of rows packs each strip of
    /// B just before it is used.
    fn add_products(
        &self,
        window: &Window,
        cols: Range<usize>,
        is_first_block: bool,
        packed: &mut Packed<'_>,
        totals: &mut [f32],
    ) {
        let Packed { a, b, row_blocks, column_blocks, quads } = packed;
        let (width, strip, depth) =
            (self.kernel.panel_cols, self.b.strip(&self.kernel), window.k.len());
        self.a.pack_rows(window, &self.kernel, quads, a);
        let a = &mut a[..window.rows.len()];
        if let Some(kernel) = &self.tensor_kernel {
            kernel.normalize_rows(a, depth, row_blocks);
        }
        let (panel_len, mut place) = (width * (DEPTH + MAX_SPANS), 0);
        for (cols, totals) in steps(cols, strip).zip(totals.chunks_mut(strip * a.len())) {
            place = if place * panel_len == b.len() { 0 } else { place };
            let (b, first_panel) = (&mut b[place * panel_len..], place);
            place += strip / width;
            let of_b = Window { rows: cols.clone(), ..window.clone() };
            if is_first_block {
                if let (Ok(row), None) = ((&*a).try_into(), self.tensor_kernel)
                    && let Some(codes) = self.b.panel_codes(&of_b)
                {
                    self.b.pack_scales(&of_b, &self.kernel, b);
                    if self.kernel.run_on_codes(row, codes, quads, b, totals) {
                        continue;
                    }
                }
                self.b.pack_panels(&of_b, &self.kernel, quads, b);
            }
            let panels =
                b.chunks_exact_mut(panel_len).zip(totals.chunks_exact_mut(width * a.len()));
            for (index, (values, totals)) in panels.enumerate() {
                let Some(kernel) = &self.tensor_kernel else {
                    self.kernel.run(a, values, depth, totals);
                    continue;
                };
                let blocks = &mut column_blocks[first_panel + index];
                if is_first_block {
                    kernel.normalize_panel(values, [cols.len() - index * width, depth], blocks);
                }
                let continues = self.c.is_some() && window.k.start == 0;
                kernel.run(a, row_blocks, &Panel { values, blocks }, depth, continues, totals);
            }
        }
    }

    /// Sets a block of totals, which is stored panel by panel, to +0 or to `c`.
    fn start_totals(&self, window: &Window, cols: Range<usize>, totals: &mut [f32]) {
        totals.fill(0.0);
        let (Some((c, [items, rows])), width) = (self.c, self.kernel.panel_cols) else { return };
        for (panel, cols) in
            totals.chunks_exact_mut(width * window.rows.len()).zip(steps(cols, width))
        {
            for (line, row) in panel.chunks_exact_mut(width).zip(window.rows.clone()) {
                c.widen(window.item * items + row * rows + cols.start, &mut line[..cols.len()]);
            }
        }
    }

    /// Applies scale and bias to a block of totals, which is stored panel by panel.
    fn finish(
        &self,
        window: &Window,
        totals: &[f32],
        columns: &Columns<'_>,
        line: &mut [f32],
        out: &mut [&mut [u8]],
    ) {
        let (width, rows) = (self.kernel.panel_cols, out.len());
        for (row, out) in out.iter_mut().enumerate() {
            dispatch!(self.level, simd => {
                for (line, panel) in line.chunks_exact_mut(width).zip(totals.chunks_exact(width * rows)) {
                    let from = panel[row * width..][..width].as_chunks::<8>().0;
                    line.as_chunks_mut().0.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
                }
                // Parts are added from +0 even if there is only one, which turns -0 into +0.
                if self.kernel.has_blocks {
                    line.iter_mut().zip(columns.bias).for_each(|(y, bias)| *y = (0.0 + *y) + bias);
                } else {
                    let row_scale = self.a.scale(window.item, window.rows.start + row, 0);
                    let [bias, scales] = [columns.bias, columns.scales].map(|values| values.as_chunks::<8>().0);
                    for ((y, bias), scale) in line.as_chunks_mut::<8>().0.iter_mut().zip(bias).zip(scales) {
                        let (total, scale) = (f32x8::from_slice(simd, y), f32x8::from_slice(simd, scale));
                        (total + 0.0).mul_add_precise(scale * row_scale, f32x8::from_slice(simd, bias)).store_slice(y);
                    }
                }
            });
            store(self.level, &line[..out.len() / self.out.size()], self.out, out);
        }
    }
}
