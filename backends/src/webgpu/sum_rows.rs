//! Sums of chosen rows, as launches. `x` may be larger than a binding, so it goes by in windows.

use std::ops::Range;

use samebits_core::op::SumRows;
use samebits_core::{DType, Encoding, Result};
use samebits_shaders::Kernel;

use super::budget;
use super::recorder::Recorder;
use super::view::View;

/// The rows of a window bound an invocation's loop, which Mesa 22 would end at 65,535.
const MAX_WINDOW_ROWS: usize = 1 << 14;

impl Recorder<'_> {
    /// What the sums start from, as bits of `dtype` at every position.
    fn zero_of(&mut self, op: &SumRows<'_>, dtype: DType) -> Result<View> {
        if !op.from_negative_zero {
            return Ok(self.zero());
        }
        Ok(self.words(&[Encoding::of(dtype).sign_bit()])?.scalar())
    }

    pub fn sum_rows(&mut self, op: &SumRows<'_>) -> Result<()> {
        if op.out.len == 0 {
            return Ok(());
        }
        let (x, cols, room) = (View::of(op.x)?, op.cols, self.context.binding_bytes / 2);
        let window_rows =
            (room / (cols * op.x.dtype.size()).max(size_of::<u64>())).clamp(1, MAX_WINDOW_ROWS);
        let mut windows: Vec<_> =
            op.sources.iter().map(|&row| row as usize / window_rows).collect();
        windows.sort_unstable();
        windows.dedup();
        let out = View::of_output(&op.out)?.matrix(cols);
        if windows.is_empty() {
            let zero = self.zero_of(op, op.out.dtype)?;
            return self.map(Kernel::Copy, [1, 1, op.rows(), cols], &[out, zero], &[]);
        }

        let affordable = budget::SUBMISSION / 2 / budget::INTEGER_STEP / cols as u64;
        let list_room = (room / size_of::<u32>()).min(affordable as usize);
        let mut earlier = self.zero_of(op, DType::F32)?;
        for &window in &windows {
            let sources = window * window_rows..((window + 1) * window_rows).min(op.x.len / cols);
            let x = x.skip(sources.start * cols).reaching((sources.len() - 1) * cols);
            let is_last = windows.last() == Some(&window);
            let sums = if is_last {
                out.clone()
            } else {
                self.scratch(DType::F32, op.out.len)?.matrix(cols)
            };
            let mut first = 0;
            while first < op.rows() {
                let (rows, lists) = lists(op, first, &sources, list_room);
                let from_first = |view: &View| view.skip(first * view.layout.strides[2]);
                let views = [
                    from_first(&sums),
                    from_first(&earlier),
                    x.clone(),
                    self.words(&lists)?.whole(),
                ];
                self.stream.reserve(lists.len() as u64 * cols as u64 * budget::INTEGER_STEP)?;
                self.map(Kernel::SumRows, [1, 1, rows, cols], &views, &[cols as u32])?;
                first += rows;
            }
            earlier = sums;
        }
        Ok(())
    }
}

/// The kernel's lists for as many rows from `first` as fit in `room` words, and how many that is.
fn lists(op: &SumRows<'_>, first: usize, window: &Range<usize>, room: usize) -> (usize, Vec<u32>) {
    let (mut starts, mut entries) = (vec![0], Vec::new());
    for row in first..op.rows() {
        let sources = op.sources_of(row);
        let position = |bound: usize| sources.partition_point(|&source| (source as usize) < bound);
        let inside = &sources[position(window.start)..position(window.end)];
        if row > first && starts.len() + entries.len() + inside.len() >= room {
            break;
        }
        entries.extend(inside.iter().map(|source| source - window.start as u32));
        starts.push(entries.len() as u32);
    }
    let header = starts.len();
    (header - 1, starts.into_iter().map(|start| start + header as u32).chain(entries).collect())
}
