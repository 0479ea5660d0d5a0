//! A formula's values, stored or combined.

mod fold;
mod fused;
mod loose;
mod noise;
pub(super) mod passes;
mod terms;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::{Level, dispatch};
use samebits_core::op::Map;
use samebits_core::{CANONICAL_NAN, DType, Result, host};

pub(super) use self::fold::fold;
use self::terms::{Evaluator, Patch, Scratch};
use super::RUN;
use super::convert::{Values, store};
use crate::threads;

/// Terms in a task. They cost more than a cast's elements do.
const TASK: usize = 16 * RUN;

struct Mapper<'a> {
    terms: Evaluator<'a>,
    dtype: DType,
    strides: [usize; 4],
}

/// The input `updated`, if any, is what the result's memory holds before.
pub(super) fn map(level: Level, op: Map<'_>, updated: Option<usize>) -> Result<()> {
    let [rows, cols] = op.terms.matrix();
    if rows == 0 || cols == 0 {
        return Ok(());
    }
    let terms = Evaluator::new(level, &op.terms)?.updating(updated);
    let job = Mapper { terms, dtype: op.out.dtype, strides: op.out_strides };
    let (height, mut out, mut done) = (TASK.div_ceil(cols), host::slice_mut(op.out)?, 0);
    let width = if cols > 2 * TASK { TASK } else { cols };
    let patches = (0..rows).step_by(height).flat_map(|top| {
        let rows = top..rows.min(top + height);
        (0..cols)
            .step_by(width)
            .map(move |left| Patch { rows: rows.clone(), cols: left..cols.min(left + width) })
    });
    let tasks = patches.map(|patch| {
        let [start, end] = [
            job.start(patch.rows.start, patch.cols.start),
            job.start(patch.rows.end - 1, patch.cols.end),
        ];
        let (own, rest) =
            std::mem::take::<&mut [u8]>(&mut out)[start - done..].split_at_mut(end - start);
        (out, done) = (rest, end);
        (patch, own)
    });
    threads::each(tasks, |(Patch { rows, cols }, out)| {
        Scratch::with(|scratch| job.fill(rows, cols, out, scratch));
    });
    Ok(())
}

impl Mapper<'_> {
    /// Where a position is in the result, in bytes.
    fn start(&self, row: usize, col: usize) -> usize {
        (Evaluator::offset(self.strides, self.terms.place(row)) + col) * self.dtype.size()
    }

    /// `out` starts at the rectangle's corner.
    fn fill(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [u8],
        Scratch { work, terms, .. }: &mut Scratch,
    ) {
        let (level, dtype, size) = (self.terms.level, self.dtype, self.dtype.size());
        let (corner, pitch) = (self.start(rows.start, cols.start), self.strides[2] * size);
        for patch in self.terms.patches(rows, cols) {
            let (out, width) = (
                &mut out[self.start(patch.rows.start, patch.cols.start) - corner..],
                patch.cols.len(),
            );
            let len = patch.rows.len() * width;
            let run = if self.strides[2] == width { len } else { width };
            if let Some(old) = self.terms.updated(work) {
                for (row, old) in old[..len].chunks_exact_mut(run).enumerate() {
                    Values::of_bytes(level, &out[row * pitch..], dtype).widen(0, old);
                }
            }
            work.next_out =
                Some((out[len * size..].as_ptr(), size)).filter(|_| self.terms.is_long());
            if dtype == DType::F32 && run == len {
                let out = cast_slice_mut(&mut out[..len * size]);
                self.terms.evaluate(&patch, work, out, false);
                settle_nans(level, out);
                continue;
            }
            self.terms.evaluate(&patch, work, &mut terms[..len], false);
            for (row, terms) in terms[..len].chunks_exact(run).enumerate() {
                let out = &mut out[row * pitch..][..run * size];
                if dtype.is_integer() {
                    loose::store(terms, dtype, out);
                } else {
                    store(level, terms, dtype, out);
                }
            }
        }
    }
}

/// They are rare, and looking takes no store.
fn settle_nans(level: Level, values: &mut [f32]) {
    let magnitudes = values.iter().map(|value| value.abs().to_bits() as i32);
    if dispatch!(level, _simd => magnitudes.fold(0, i32::max)) > f32::INFINITY.to_bits() as i32 {
        values.iter_mut().filter(|x| x.is_nan()).for_each(|x| *x = f32::from_bits(CANONICAL_NAN));
    }
}
