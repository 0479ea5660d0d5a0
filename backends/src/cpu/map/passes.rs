//! Takes a few rows through all passes while they are in the cache, and fetches the next rows meanwhile.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::Level;
use samebits_core::op::{Pass, Passes, Per};
use samebits_core::{DType, Result, host};

use super::fold::{Folder, STRIP};
use super::terms::{Evaluator, Line, Scratch};
use super::{Mapper, TASK};
use crate::cpu::convert::store;
use crate::cpu::{RUN, TASK as LONG_TASK};
use crate::threads;

/// Terms that go through all passes together, unless a row has more.
const BLOCK: usize = 16 * RUN;

enum Job<'a> {
    Fold(Folder<'a>, f32),
    Map(Mapper<'a>),
}

/// Whether the rows fit the cache, and are enough to keep the threads busy.
pub(in crate::cpu) fn suit(op: &Passes<'_>) -> bool {
    let [rows, cols] = op.0[op.0.len() - 1].terms.matrix();
    op.0.iter().all(|pass| (1..=LONG_TASK).contains(&pass.terms.shape[3]))
        && (cols <= TASK || rows >= threads::count())
}

pub(in crate::cpu) fn passes(level: Level, Passes(passes): Passes<'_>) -> Result<()> {
    let [rows, cols] = passes[passes.len() - 1].terms.matrix();
    let height = (BLOCK / cols).clamp(1, STRIP);
    let task_rows = (LONG_TASK / (height * cols)).max(1) * height;
    let widths = Vec::from_iter(passes.iter().map(Pass::width));
    let (mut jobs, mut outs, mut loops) = (Vec::new(), Vec::new(), 0);
    for (pass, &width) in passes.into_iter().zip(&widths) {
        let (strides, Pass { terms, earlier, divisor, out }) = (pass.out_strides(), pass);
        let earlier = earlier.map(|pass| pass.map(|pass| [pass, widths[pass]]));
        let (evaluator, dtype) = (Evaluator::new(level, &terms)?.reading(earlier), out.dtype);
        let (own_loops, job) = match terms.formula.combine() {
            Some(combine) => (
                2 - usize::from(evaluator.is_identity()),
                Job::Fold(Folder { terms: evaluator, combine, per: Per::Row }, divisor),
            ),
            None => (1, Job::Map(Mapper { terms: evaluator, dtype, strides })),
        };
        loops += if terms.shape[3] == cols { own_loops } else { 0 };
        jobs.push((job, terms.shape[3], width * dtype.size()));
        outs.push(host::slice_mut::<u8>(out)?.chunks_mut(task_rows * width * dtype.size()));
    }
    let tasks = (0..rows)
        .step_by(task_rows)
        .map(|top| (top, Vec::from_iter(outs.iter_mut().filter_map(Iterator::next))));
    let last = jobs.len() - 1;
    let (Job::Fold(Folder { terms: leader, .. }, _) | Job::Map(Mapper { terms: leader, .. })) =
        &jobs[0].0;
    threads::each(tasks, |(first, mut outs)| {
        Scratch::with(|scratch| {
            for top in (first..rows.min(first + task_rows)).step_by(height) {
                let (block, row_bytes) = (top..rows.min(top + height), jobs[last].2);
                let next_out = outs[last].as_ptr().wrapping_add((block.end - first) * row_bytes);
                leader.begin_passes(&block, (next_out, row_bytes / cols), loops, &mut scratch.work);
                for (index, ((job, cols, row_bytes), out)) in jobs.iter().zip(&mut outs).enumerate()
                {
                    let out = &mut out[(top - first) * row_bytes..][..block.len() * row_bytes];
                    if index == last {
                        job.run(level, &block, *cols, out, scratch);
                        break;
                    }
                    let mut results = std::mem::take(&mut scratch.work.results[index]);
                    results.resize(results.len().max(out.len().div_ceil(64)), Line::default());
                    let bytes = &mut cast_slice_mut(&mut results)[..out.len()];
                    job.run(level, &block, *cols, bytes, scratch);
                    if widths[index] == 1 {
                        out.copy_from_slice(bytes);
                    }
                    scratch.work.results[index] = results;
                }
            }
        });
    });
    Ok(())
}

impl Job<'_> {
    fn run(
        &self,
        level: Level,
        rows: &Range<usize>,
        cols: usize,
        out: &mut [u8],
        scratch: &mut Scratch,
    ) {
        scratch.work.begin_formula();
        match self {
            Self::Fold(folder, divisor) => {
                let totals = &mut folder.totals(rows, 0..cols, scratch)[..rows.len()];
                totals.iter_mut().for_each(|total| *total = (0.0 + *total) / divisor);
                store(level, totals, DType::F32, out);
            }
            Self::Map(mapper) => mapper.fill(rows.clone(), 0..cols, out, scratch),
        }
    }
}
