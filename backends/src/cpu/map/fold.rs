//! Combines terms in pairs. Work is only ever cut at a multiple of a power of two, where the order of
//! the pairs is cut too.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;
use samebits_core::op::{Fold, Per};
use samebits_core::{Combine, DType, Result, host};

use super::TASK;
use super::terms::{Evaluator, Patch, Scratch};
use crate::cpu::RUN;
use crate::cpu::convert::store;

/// The columns that go down the rows together.
const STRIP: usize = 256;

struct Job<'a> {
    terms: Evaluator<'a>,
    combine: Combine,
}

pub(in crate::cpu) fn fold(level: Level, op: Fold<'_>) -> Result<()> {
    let combine = op.terms.formula.combine().unwrap_or(Combine::Sum);
    let (job, [rows, cols]) =
        (Job { terms: Evaluator::new(level, &op.terms)?, combine }, op.terms.matrix());
    let lines_per_task =
        if op.per == Per::Row { (TASK / cols.max(1)).clamp(1, STRIP) } else { STRIP };
    let tasks = host::slice_mut::<u8>(op.out)?.par_chunks_mut(lines_per_task * size_of::<f32>());
    tasks.enumerate().for_each(|(task, out)| {
        let lines = task * lines_per_task..task * lines_per_task + out.len() / size_of::<f32>();
        let mut totals = [combine.identity(); STRIP];
        Scratch::with(|scratch| match op.per {
            _ if rows == 0 || cols == 0 => {}
            Per::Row if cols <= RUN => job.short_rows(lines.clone(), cols, scratch, &mut totals),
            Per::Row => lines
                .clone()
                .zip(&mut totals)
                .for_each(|(row, total)| *total = job.long_row(row, 0..cols, scratch)),
            Per::Column => totals = job.columns(0..rows, &lines, scratch),
        });
        let totals = &mut totals[..lines.len()];
        totals.iter_mut().for_each(|total| *total = (0.0 + *total) / op.divisor);
        store(level, totals, DType::F32, out);
    });
    Ok(())
}

/// The two halves that the last pair joins.
fn halves(range: &Range<usize>) -> [Range<usize>; 2] {
    let middle = range.start + range.len().next_power_of_two() / 2;
    [range.start..middle, middle..range.end]
}

/// Runs `work` on both halves, side by side if each has more than a task's `terms`.
fn on_halves<T: Send>(
    range: &Range<usize>,
    terms: usize,
    scratch: &mut Scratch,
    work: impl Fn(Range<usize>, &mut Scratch) -> T + Sync,
) -> (T, T) {
    let [first, second] = halves(range);
    if terms > 2 * TASK {
        rayon::join(|| work(first, scratch), || Scratch::with(|scratch| work(second, scratch)))
    } else {
        (work(first, scratch), work(second, scratch))
    }
}

impl Job<'_> {
    fn short_rows(
        &self,
        rows: Range<usize>,
        cols: usize,
        scratch: &mut Scratch,
        totals: &mut [f32],
    ) {
        let spare = &mut [0.0; RUN];
        for patch in self.terms.patches(rows.clone(), 0..cols) {
            let found = self.along_rows(self.terms.evaluate(&patch, scratch), cols, spare);
            totals[patch.rows.start - rows.start..][..found.len()].copy_from_slice(found);
        }
    }

    fn long_row(&self, row: usize, cols: Range<usize>, scratch: &mut Scratch) -> f32 {
        if cols.len() <= RUN {
            let (width, patch) = (cols.len(), Patch { rows: row..row + 1, cols });
            return self.along_rows(self.terms.evaluate(&patch, scratch), width, &mut [0.0; RUN])
                [0];
        }
        let (left, right) = on_halves(&cols, cols.len(), scratch, |cols, scratch| {
            self.long_row(row, cols, scratch)
        });
        self.combine.apply(left, right)
    }

    /// The total of each row of `terms`. While rows are even, a level is one loop over all of them.
    fn along_rows<'s>(
        &self,
        mut terms: &'s mut [f32],
        mut width: usize,
        mut spare: &'s mut [f32],
    ) -> &'s [f32] {
        let rows = terms.len() / width;
        while width > 1 {
            let (run, next) = if width.is_multiple_of(2) {
                (rows * width, rows * width / 2)
            } else {
                (width, width.div_ceil(2))
            };
            for (from, to) in
                terms[..rows * width].chunks_exact(run).zip(spare.chunks_exact_mut(next))
            {
                let (pairs, odd) = from.as_chunks::<2>();
                self.join(pairs.iter().map(|pair| (pair[0], pair[1])), to);
                to[pairs.len()..].copy_from_slice(odd);
            }
            (terms, spare, width) = (spare, terms, width.div_ceil(2));
        }
        &terms[..rows]
    }

    fn columns(
        &self,
        rows: Range<usize>,
        cols: &Range<usize>,
        scratch: &mut Scratch,
    ) -> [f32; STRIP] {
        let (width, mut totals) = (cols.len(), [0.0; STRIP]);
        if rows.len() * width > RUN {
            let (upper, lower) = on_halves(&rows, rows.len() * width, scratch, |rows, scratch| {
                self.columns(rows, cols, scratch)
            });
            self.join(upper.iter().copied().zip(lower.iter().copied()), &mut totals[..width]);
            return totals;
        }
        let terms = self.terms.evaluate(&Patch { rows: rows.clone(), cols: cols.clone() }, scratch);
        for step in (0..).map(|level| width << level).take_while(|&step| step < rows.len() * width)
        {
            for pair in terms.chunks_mut(2 * step).filter(|pair| pair.len() > step) {
                self.join(
                    pair[..width].iter().copied().zip(pair[step..].iter().copied()),
                    &mut totals,
                );
                pair[..width].copy_from_slice(&totals[..width]);
            }
        }
        totals[..width].copy_from_slice(&terms[..width]);
        totals
    }

    fn join(&self, pairs: impl Iterator<Item = (f32, f32)>, out: &mut [f32]) {
        let joined = out.iter_mut().zip(pairs);
        dispatch!(self.terms.level, _simd => match self.combine {
            Combine::Sum => for (out, (left, right)) in joined { *out = left + right },
            Combine::Max => for (out, (left, right)) in joined { *out = Combine::Max.apply(left, right) },
        });
    }
}
