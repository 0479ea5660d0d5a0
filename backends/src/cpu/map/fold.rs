//! Combines terms in pairs. Work is only ever cut at a multiple of a power of two, where the order of
//! the pairs is cut too.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use samebits_core::op::{Fold, Per};
use samebits_core::{Combine, DType, Result, host};

use super::TASK;
use super::terms::{Evaluator, Patch, Scratch};
use crate::cpu::RUN;
use crate::cpu::convert::store;
use crate::cpu::prefetch::Streams;
use crate::threads;

/// The columns that go down the rows together.
pub(super) const STRIP: usize = 256;

pub(super) struct Folder<'a> {
    pub terms: Evaluator<'a>,
    pub combine: Combine,
    pub per: Per,
}

pub(in crate::cpu) fn fold(level: Level, op: Fold<'_>) -> Result<()> {
    let combine = op.terms.formula.combine().unwrap_or(Combine::Sum);
    let job = Folder { terms: Evaluator::new(level, &op.terms)?, combine, per: op.per };
    let ([rows, cols], out) = (op.terms.matrix(), host::slice_mut::<u8>(op.out)?);
    let [lines, depth] = if op.per == Per::Row { [rows, cols] } else { [cols, rows] };
    let width = if op.per == Per::Row { (TASK / cols.max(1)).clamp(1, STRIP) } else { STRIP };
    let groups = (0..lines).step_by(width).map(|first| first..lines.min(first + width));
    let tasks = groups.zip(out.chunks_mut(width * size_of::<f32>()));
    let finish = |totals: &mut [f32], out: &mut [u8]| {
        totals.iter_mut().for_each(|total| *total = (0.0 + *total) / op.divisor);
        store(level, totals, DType::F32, out);
    };
    // Where there are few lines, the threads share each of them.
    let is_long = depth * width.min(lines) > 4 * TASK;
    let pieces = if is_long { 4 * threads::count() } else { 0 };
    if pieces <= 4 || tasks.len() >= pieces {
        threads::each(tasks, |(lines, out)| {
            finish(
                &mut Scratch::with(|scratch| job.totals(&lines, 0..depth, scratch))[..lines.len()],
                out,
            )
        });
        return Ok(());
    }
    let piece = depth.div_ceil(pieces).next_power_of_two();
    for (lines, out) in tasks {
        let mut totals = vec![[0.0; STRIP]; depth.div_ceil(piece)];
        threads::each((0..).step_by(piece).zip(&mut totals), |(start, totals)| {
            *totals = Scratch::with(|scratch| {
                job.totals(&lines, start..depth.min(start + piece), scratch)
            });
        });
        job.down_rows(totals.as_flattened_mut(), STRIP);
        finish(&mut totals[0][..lines.len()], out);
    }
    Ok(())
}

/// The two halves that the last pair joins.
fn halves(range: &Range<usize>) -> [Range<usize>; 2] {
    let middle = range.start + range.len().next_power_of_two() / 2;
    [range.start..middle, middle..range.end]
}

impl Folder<'_> {
    /// Of a stretch of each of these rows, or columns.
    pub fn totals(
        &self,
        lines: &Range<usize>,
        stretch: Range<usize>,
        scratch: &mut Scratch,
    ) -> [f32; STRIP] {
        let mut totals = [self.combine.identity(); STRIP];
        match self.per {
            _ if stretch.is_empty() => {}
            Per::Row if stretch.len() <= RUN => {
                for patch in self.terms.patches(lines.clone(), stretch.clone()) {
                    let found = self.along_rows(&patch, scratch);
                    totals[patch.rows.start - lines.start..][..found.len()].copy_from_slice(found);
                }
            }
            Per::Row => (lines.clone().zip(&mut totals))
                .for_each(|(row, total)| *total = self.long_row(row, stretch.clone(), scratch)),
            Per::Column => self.columns(stretch.clone(), lines, scratch, &mut totals),
        }
        totals
    }

    fn long_row(&self, row: usize, cols: Range<usize>, scratch: &mut Scratch) -> f32 {
        if cols.len() <= RUN {
            return self.along_rows(&Patch { rows: row..row + 1, cols }, scratch)[0];
        }
        let [left, right] = halves(&cols).map(|cols| self.long_row(row, cols, scratch));
        self.combine.apply(left, right)
    }

    /// The total of each row of a patch.
    fn along_rows<'s>(
        &self,
        patch: &Patch,
        Scratch { terms, spare, work }: &'s mut Scratch,
    ) -> &'s [f32] {
        let shape @ [rows, width] = [patch.rows.len(), patch.cols.len()];
        let (lent, upcoming) = self.terms.evaluate(patch, work, &mut terms[..rows * width], true);
        dispatch!(self.terms.level, simd => match self.combine {
            Combine::Sum => levels::<_, true>(simd, shape, lent, [terms, spare], upcoming, #[inline(always)] |a, b| a + b),
            Combine::Max => levels::<_, false>(simd, shape, lent, [terms, spare], upcoming, #[inline(always)] |a, b| {
                (a.simd_gt(b) | !a.simd_eq(a)).select(a, b)
            }),
        })
    }

    fn columns(
        &self,
        rows: Range<usize>,
        cols: &Range<usize>,
        scratch: &mut Scratch,
        totals: &mut [f32; STRIP],
    ) {
        let (width, len) = (cols.len(), rows.len() * cols.len());
        if len > RUN {
            let ([upper, lower], mut others) = (halves(&rows), [0.0; STRIP]);
            self.columns(upper, cols, scratch, totals);
            self.columns(lower, cols, scratch, &mut others);
            return self.join(&mut totals[..width], &others);
        }
        let terms = &mut scratch.terms[..len];
        self.terms.evaluate(&Patch { rows, cols: cols.clone() }, &mut scratch.work, terms, false);
        self.down_rows(terms, width);
        totals[..width].copy_from_slice(&terms[..width]);
    }

    /// Leaves the total of each column in the first row.
    fn down_rows(&self, terms: &mut [f32], width: usize) {
        let len = terms.len();
        for step in (0..).map(|level| width << level).take_while(|&step| step < len) {
            for pair in terms.chunks_mut(2 * step).filter(|pair| pair.len() > step) {
                let (upper, lower) = pair.split_at_mut(step);
                self.join(&mut upper[..width], lower);
            }
        }
    }

    fn join(&self, left: &mut [f32], right: &[f32]) {
        let pairs = left.iter_mut().zip(right);
        dispatch!(self.terms.level, _simd => match self.combine {
            Combine::Sum => for (left, right) in pairs { *left += right },
            Combine::Max => for (left, right) in pairs { *left = Combine::Max.apply(*left, *right) },
        });
    }
}

/// Joins neighbours among the `lent` terms, or else in the first buffer, until each row is one term. While
/// rows are even, a level is one loop over all of them. Vectors may run past a row's end, where later rows
/// write again. A maximum need not be `IS_ORDERED`: the sign of its zero and its NaN are settled later.
#[inline(always)]
fn levels<'b, S: Simd, const IS_ORDERED: bool>(
    simd: S,
    [rows, mut width]: [usize; 2],
    mut lent: Option<&[f32]>,
    [mut from, mut to]: [&'b mut [f32]; 2],
    upcoming: &mut Streams,
    join: impl Fn(S::f32s, S::f32s) -> S::f32s,
) -> &'b [f32] {
    let lanes = S::f32s::LEN;
    let mut unfetched = rows * width;
    if let Some(terms) =
        lent.take_if(|terms| !width.is_multiple_of(8) || !terms.len().is_multiple_of(8 * lanes))
    {
        from[..terms.len()].copy_from_slice(terms);
    }
    // Three levels at once, in registers.
    while width.is_multiple_of(8) && rows * width >= 4 * lanes {
        let vectors = (rows * width).div_ceil(8 * lanes);
        let may_mix = !IS_ORDERED && width.is_multiple_of(8 * lanes);
        for (from, to) in lent
            .take()
            .unwrap_or(from)
            .chunks_exact(8 * lanes)
            .zip(to[..vectors * lanes].chunks_exact_mut(lanes))
        {
            if unfetched > 0 {
                upcoming.fetch(unfetched.min(8 * lanes));
                unfetched = unfetched.saturating_sub(8 * lanes);
            }
            let mut terms = [S::f32s::splat(simd, 0.0); 8];
            for (term, from) in terms.iter_mut().zip(from.chunks_exact(lanes)) {
                *term = S::f32s::from_slice(simd, from);
            }
            for count in [4, 2, 1] {
                for pair in 0..count {
                    let (left, right) = (terms[2 * pair], terms[2 * pair + 1]);
                    let (left, right) =
                        if may_mix { (left, right) } else { left.deinterleave(right) };
                    terms[pair] = join(left, right);
                }
            }
            terms[0].store_slice(to);
        }
        (from, to, width) = (to, from, width / 8);
    }
    upcoming.fetch(unfetched);
    while width > 1 {
        let (runs, run) = if width.is_multiple_of(2) { (1, rows * width) } else { (rows, width) };
        let (next, vectors) = (run.div_ceil(2), (run / 2).div_ceil(lanes));
        for index in 0..runs {
            let (from, to) = (&from[index * run..], &mut to[index * next..]);
            for (pair, to) in
                from.chunks_exact(2 * lanes).zip(to[..vectors * lanes].chunks_exact_mut(lanes))
            {
                let (first, second) = pair.split_at(lanes);
                let (left, right) = S::f32s::from_slice(simd, first)
                    .deinterleave(S::f32s::from_slice(simd, second));
                join(left, right).store_slice(to);
            }
            if !run.is_multiple_of(2) {
                to[next - 1] = from[run - 1];
            }
        }
        (from, to, width) = (to, from, width.div_ceil(2));
    }
    &from[..rows]
}
