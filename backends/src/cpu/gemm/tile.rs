//! One task: the cache blocking of a tile of D. Packed rows of A stay in the L2 cache while the strips of B
//! pass, each packed just before its use.

use std::cell::Cell;
use std::ops::Range;

use samebits_core::{Result, host};

use super::epilogue::Epilogue;
use super::kernel::{Blocks, DEPTH, FEW_ROWS, Job, MAX_SPANS, PANEL_ROWS, PackedRow, WIDEST_PANEL};
use super::pack::Window;
use super::tensor_core::{GROUP, Prepared};
use super::{Problem, TILE_ROWS};
use crate::cpu::prefetch::Region;

/// Floats in a cache line.
const LINE: usize = 16;

thread_local! {
    /// Kept between calls, so that its pages are faulted in once.
    static WORKSPACE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Runs `work` on cache-aligned slices of the given lengths, with unspecified contents.
fn with_workspace<const N: usize, T>(
    lens: [usize; N],
    work: impl FnOnce([&mut [f32]; N]) -> T,
) -> Result<T> {
    let needed = lens.iter().map(|len| len.next_multiple_of(LINE)).sum::<usize>() + LINE;
    let mut workspace = WORKSPACE.take();
    if workspace.len() < needed {
        workspace = host::zeroed(needed)?;
    }
    let misalignment = workspace.as_ptr().addr() / size_of::<f32>() % LINE;
    let mut rest = &mut workspace[LINE - misalignment..];
    let result = work(lens.map(|len| {
        let (slice, tail) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE));
        rest = tail;
        &mut slice[..len]
    }));
    WORKSPACE.set(workspace);
    Ok(result)
}

/// Consecutive ranges of at most `step`. An empty range gives one empty step.
fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (range.start..range.end.max(range.start + 1)).step_by(step);
    starts.map(move |start| start..range.end.min(start + step))
}

/// A rectangle of one item of D.
pub(super) struct Tile<'a> {
    pub item: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// The bytes of each row.
    pub out: Vec<&'a mut [u8]>,
}

/// A panel of B at one step along K, with all that it meets.
struct Meeting<'a> {
    k: &'a Range<usize>,
    /// Counted from the tile's corner.
    cols: Range<usize>,
    a: &'a [PackedRow],
    /// How many rows were packed before `a`.
    first_row: usize,
    b: &'a [f32],
    totals: &'a mut [f32],
    /// Of the parts of K that are done, if it is split.
    sums: &'a mut [f32],
}

impl Problem<'_> {
    pub(super) fn compute_tile(&self, mut tile: Tile<'_>) -> Result<()> {
        let cols = tile.cols.len().next_multiple_of(WIDEST_PANEL);
        let lens = [1, cols, cols, cols, 2 * self.k];
        let is_done = self.is_one_row
            && with_workspace(lens, |[a, b, bias, totals, room]| {
                let is_right = self.one_row(tile.item, tile.cols.clone(), room, totals);
                let (epilogue, cols) =
                    (Epilogue::new(self, &tile, [a, b, bias]), 0..tile.cols.len());
                epilogue.finish(totals, 0, cols, &mut tile.out);
                is_right
            })?;
        if is_done { Ok(()) } else { self.in_panels(tile) }
    }

    fn in_panels(&self, mut tile: Tile<'_>) -> Result<()> {
        let (kernel, item, rows) = (&self.kernel, tile.item, tile.rows.len());
        let (width, strip) = (kernel.panel_cols, self.b.strip(kernel));
        let (padded_rows, cols) =
            (rows.next_multiple_of(4), tile.cols.len().next_multiple_of(strip));
        // Few rows read a panel just a few times, so it is kept short enough for the L1 cache.
        let depth = if rows <= FEW_ROWS && !kernel.has_pairs { DEPTH / 2 } else { DEPTH };
        let mut all_steps =
            steps(0..self.k, self.part).flat_map(|part| steps(part, depth)).peekable();
        // With fewer rows, more of K is kept. If that is all of it, each strip is finished at once.
        let (kept, is_split) = (TILE_ROWS / padded_rows, self.k > self.part);
        let total_cols = if self.k <= kept * depth && !is_split { strip } else { cols };
        let lens = [
            TILE_ROWS * size_of::<PackedRow>() / size_of::<f32>(),
            strip * (DEPTH + MAX_SPANS),
            total_cols * rows,
            if is_split { cols * rows } else { 0 },
            TILE_ROWS,
            cols,
            cols,
        ];
        with_workspace(lens, |[a, b, totals, sums, row_scales, scales, bias]| {
            let (a, epilogue) =
                (a.as_chunks_mut().0, Epilogue::new(self, &tile, [row_scales, scales, bias]));
            let mut prepared = self.tensor_kernel.map(|kernel| kernel.room());
            sums.fill(0.0);
            while all_steps.peek().is_some() {
                let group = Vec::from_iter(all_steps.by_ref().take(kept));
                for (index, (k, a)) in group.iter().zip(a.chunks_exact_mut(padded_rows)).enumerate()
                {
                    self.a.pack_rows(
                        &Window { item, rows: tile.rows.clone(), k: k.clone() },
                        kernel,
                        a,
                    );
                    if let Some(prepared) = &mut prepared {
                        prepared.add_rows(index * rows, &mut a[..rows], k.len());
                    }
                }
                let strips = steps(tile.cols.clone(), strip);
                let windows = strips.flat_map(|cols| {
                    group.iter().map(move |k| Window { item, rows: cols.clone(), k: k.clone() })
                });
                let first_strip = tile.cols.start..tile.cols.end.min(tile.cols.start + strip);
                let of_next_group =
                    all_steps.peek().map(|k| Window { item, rows: first_strip, k: k.clone() });
                let mut windows = (0..group.len()).cycle().zip(windows).peekable();
                while let Some((index, window)) = windows.next() {
                    self.b.pack_panels(&window, kernel, b);
                    let next = windows.peek().map(|(_, next)| next).or(of_next_group.as_ref());
                    let calls = rows.div_ceil(PANEL_ROWS) * window.rows.len().div_ceil(width);
                    let next = next.map(|next| {
                        self.b
                            .lines(next)
                            .region()
                            .over(calls * window.k.len().div_ceil(kernel.span))
                    });
                    let mut upcoming = [next.unwrap_or_default(), Region::default()];
                    let own =
                        window.rows.start - tile.cols.start..window.rows.end - tile.cols.start;
                    for (cols, b) in
                        steps(own, width).zip(b.chunks_exact_mut(width * (DEPTH + MAX_SPANS)))
                    {
                        if let Some(prepared) = &mut prepared {
                            prepared.set_panel(b, [cols.len(), window.k.len()]);
                        }
                        let meeting = Meeting {
                            k: &window.k,
                            a: &a[index * padded_rows..][..rows],
                            first_row: index * rows,
                            b,
                            totals: &mut totals[cols.start % total_cols * rows..][..width * rows],
                            sums: sums.get_mut(cols.start * rows..).unwrap_or_default(),
                            cols,
                        };
                        self.meet(meeting, prepared.as_ref(), &epilogue, &mut upcoming, &mut tile);
                    }
                }
            }
        })
    }

    /// A few rows at a time, so that their totals are started, added to and finished in the L1 cache.
    fn meet(
        &self,
        Meeting { k, cols, a, first_row, b, totals, sums }: Meeting<'_>,
        prepared: Option<&Prepared>,
        epilogue: &Epilogue<'_>,
        upcoming: &mut [Region; 2],
        tile: &mut Tile<'_>,
    ) {
        let (width, depth, size) = (self.kernel.panel_cols, k.len(), self.out.size());
        let height = match prepared {
            Some(_) => GROUP,
            None => PANEL_ROWS * WIDEST_PANEL / width,
        };
        let (starts_part, is_last) = (k.start.is_multiple_of(self.part), k.end == self.k);
        let ends_split = !sums.is_empty() && (is_last || k.end.is_multiple_of(self.part));
        for (top, mut totals) in (0..).step_by(height).zip(totals.chunks_mut(height * width)) {
            let a = &a[top..a.len().min(top + height)];
            let are_unset = starts_part
                && depth > 0
                && prepared.is_none()
                && self.kernel.blocks != Blocks::Folded;
            if starts_part && !are_unset {
                self.start_totals(tile, top, &cols, totals);
            }
            if is_last {
                let corner = tile.out[top][cols.start * size..].as_ptr();
                let results = Region::new(corner, [a.len(), cols.len() * size], self.n * size);
                upcoming[1] =
                    results.over(a.len().div_ceil(PANEL_ROWS) * depth.div_ceil(self.kernel.span));
            }
            let job = Job { a, b, depth, totals, are_unset, upcoming };
            match prepared {
                Some(prepared) => {
                    prepared.run(job, first_row + top, self.c.is_some() && k.start == 0)
                }
                None => self.kernel.run(job),
            }
            if ends_split {
                let sums = &mut sums[top * width..][..totals.len()];
                sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum += *total);
                totals = sums;
            }
            if is_last {
                epilogue.finish(totals, top, cols.clone(), &mut tile.out[top..top + a.len()]);
            }
        }
    }

    /// Sets the totals of a panel, from the tile's row `top` on, to +0 or to `c`.
    fn start_totals(&self, tile: &Tile<'_>, top: usize, cols: &Range<usize>, totals: &mut [f32]) {
        totals.fill(0.0);
        let Some((c, items)) = self.c else { return };
        for (row, line) in
            (tile.rows.start + top..).zip(totals.chunks_exact_mut(self.kernel.panel_cols))
        {
            let start = tile.item * items + row * self.n + tile.cols.start + cols.start;
            c.widen(start, &mut line[..cols.len()]);
        }
    }
}
