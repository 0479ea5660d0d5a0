//! A formula's values, stored or combined.

mod fold;
mod fused;
mod loose;
mod noise;
mod terms;

use std::ops::Range;

use fearless_simd::Level;
use samebits_core::op::Map;
use samebits_core::{DType, Result, host};

pub(super) use self::fold::fold;
use self::terms::{Evaluator, Scratch};
use super::RUN;
use super::convert::store;

/// Terms in a task. They cost more than a cast's elements do.
const TASK: usize = 16 * RUN;

struct Job<'a> {
    terms: Evaluator<'a>,
    dtype: DType,
    strides: [usize; 4],
}

pub(super) fn map(level: Level, op: Map<'_>) -> Result<()> {
    let [rows, cols] = op.terms.matrix();
    if rows > 0 && cols > 0 {
        let job = Job {
            terms: Evaluator::new(level, &op.terms)?,
            dtype: op.out.dtype,
            strides: op.out_strides,
        };
        job.split(0..rows, 0..cols, host::slice_mut(op.out)?);
    }
    Ok(())
}

impl Job<'_> {
    /// Halves the rectangle until it is one task. `out` starts at its corner.
    fn split(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [u8]) {
        let size = self.dtype.size();
        let (corner, left) = (self.terms.offset(self.strides, rows.start), cols.start);
        let start_of =
            |row, col| (self.terms.offset(self.strides, row) - corner + col - left) * size;
        if rows.len() * cols.len() > TASK {
            let (mut first, mut second) =
                ((rows.clone(), cols.clone()), (rows.clone(), cols.clone()));
            if rows.len() > 1 {
                (first.0.end, second.0.start) =
                    (rows.start + rows.len() / 2, rows.start + rows.len() / 2);
            } else {
                (first.1.end, second.1.start) = (left + cols.len() / 2, left + cols.len() / 2);
            }
            let (near, far) = out.split_at_mut(start_of(second.0.start, second.1.start));
            rayon::join(
                || self.split(first.0, first.1, near),
                || self.split(second.0, second.1, far),
            );
            return;
        }
        let strips = cols.clone().step_by(RUN).map(|start| start..cols.end.min(start + RUN));
        Scratch::with(|scratch| {
            for patch in strips.flat_map(|strip| self.terms.patches(rows.clone(), strip)) {
                let (terms, width) = (self.terms.evaluate(&patch, scratch), patch.cols.len());
                let (start, run) = (
                    start_of(patch.rows.start, patch.cols.start),
                    if self.strides[2] == width { terms.len() } else { width },
                );
                for (row, terms) in terms.chunks_exact(run).enumerate() {
                    let out = &mut out[start + row * self.strides[2] * size..][..run * size];
                    if self.dtype.is_integer() {
                        loose::store(terms, self.dtype, out);
                    } else {
                        store(self.terms.level, terms, self.dtype, out);
                    }
                }
            }
        });
    }
}
