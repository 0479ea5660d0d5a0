//! Takes a few rows through all passes while they are in the cache, and fetches the next rows meanwhile.

use bytemuck::cast_slice;
use fearless_simd::Level;
use samebits_core::op::{Pass, Passes, Per};
use samebits_core::{DType, Result, host};

use super::fold::{Folder, STRIP};
use super::terms::{Evaluator, Scratch};
use super::{Mapper, TASK};
use crate::cpu::convert::store;
use crate::cpu::{RUN, TASK as LONG_TASK};
use crate::threads;

/// Terms that go through all passes together, unless a row has more.
const BLOCK: usize = 4 * RUN;

enum Job<'a> {
    Fold(Folder<'a>, f32),
    Map(Mapper<'a>),
}

/// Whether the rows fit the cache, and are enough to keep the threads busy.
pub(in crate::cpu) fn suit(op: &Passes<'_>) -> bool {
    let [rows, cols] = op.0[0].terms.matrix();
    op.0.iter().all(|pass| (1..=LONG_TASK).contains(&pass.terms.shape[3]))
        && (cols <= TASK || rows >= threads::count())
}

pub(in crate::cpu) fn passes(level: Level, Passes(passes): Passes<'_>) -> Result<()> {
    let [rows, cols] = passes[0].terms.matrix();
    let height = (BLOCK / cols).clamp(1, STRIP);
    let task_rows = (LONG_TASK / (height * cols)).max(1) * height;
    let (mut jobs, mut outs, mut loops) = (Vec::new(), Vec::new(), 0);
    for pass in passes {
        let (strides, Pass { terms, earlier, divisor, out }) = (pass.out_strides(), pass);
        let (evaluator, dtype) = (Evaluator::new(level, &terms)?.reading(earlier), out.dtype);
        let (job, width, own_loops) = match terms.formula.combine() {
            Some(combine) => {
                (Job::Fold(Folder { terms: evaluator, combine, per: Per::Row }, divisor), 1, 2)
            }
            None => (Job::Map(Mapper { terms: evaluator, dtype, strides }), terms.shape[3], 1),
        };
        loops += if terms.shape[3] == cols { own_loops } else { 0 };
        jobs.push((job, terms.shape[3], width * dtype.size()));
        outs.push(host::slice_mut::<u8>(out)?.chunks_mut(task_rows * width * dtype.size()));
    }
    let tasks = (0..rows)
        .step_by(task_rows)
        .map(|top| (top, Vec::from_iter(outs.iter_mut().filter_map(Iterator::next))));
    threads::each(tasks, |(first, mut outs)| {
        Scratch::with(|scratch| {
            for top in (first..rows.min(first + task_rows)).step_by(height) {
                let block = top..rows.min(top + height);
                let (last, (_, _, row_bytes)) = (outs.len() - 1, &jobs[outs.len() - 1]);
                let next_out = outs[last].as_ptr().wrapping_add((block.end - first) * row_bytes);
                let (Job::Fold(Folder { terms, .. }, _) | Job::Map(Mapper { terms, .. })) =
                    &jobs[0].0;
                terms.begin_passes(
                    &block,
                    (next_out, row_bytes / jobs[last].1),
                    loops,
                    &mut scratch.work,
                );
                for (index, ((job, cols, row_bytes), out)) in jobs.iter().zip(&mut outs).enumerate()
                {
                    let out = &mut out[(top - first) * row_bytes..][..block.len() * row_bytes];
                    scratch.work.begin_formula();
                    match job {
                        Job::Fold(folder, divisor) => {
                            let totals =
                                &mut folder.totals(&block, 0..*cols, scratch)[..block.len()];
                            totals.iter_mut().for_each(|total| *total = (0.0 + *total) / divisor);
                            store(level, totals, DType::F32, out);
                        }
                        Job::Map(mapper) => mapper.fill(block.clone(), 0..*cols, out, scratch),
                    }
                    if index < last {
                        scratch.work.row_values[index][..block.len()]
                            .copy_from_slice(cast_slice(out));
                    }
                }
            }
        });
    });
    Ok(())
}
