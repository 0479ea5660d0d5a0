//! Cross-entropy. It needs no memory beyond its outputs and one value a row.

mod runs;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use fearless_simd::{Level, dispatch};
use samebits_core::host::{self, HostMemory};
use samebits_core::loss_math::{
    RowRange, half_gap, normalizer, power_of_two, reduce_losses, row_loss,
};
use samebits_core::op::{
    CrossEntropy, Labels, Logits, LossStage, LossTotals, Reduction, RowTotals,
};
use samebits_core::{CANONICAL_NAN, DType, Input, Output, Result};

use self::runs::{Softmax, fixed_sum, range_keys, sum_of_exps};
use super::convert::{Values, store};
use super::prefetch::{LEAD, Lookahead};
use super::{RUN, TASK};
use crate::threads;

/// Longer rows are shared among threads.
const SHARED_ROW: usize = 4 * TASK;

#[derive(Clone, Copy)]
struct Shard<'a> {
    values: Values<'a>,
    first_class: usize,
    cols: usize,
}

impl<'a> Shard<'a> {
    fn new(level: Level, Logits { values, first_class, cols }: Logits<'a>) -> Result<Self> {
        Ok(Self { values: Values::new(level, values)?, first_class, cols })
    }
}

struct Rows<'a> {
    level: Level,
    labels: Labels<'a>,
    targets: &'a [i64],
}

pub(super) fn cross_entropy(level: Level, op: CrossEntropy<'_>, memory: &HostMemory) -> Result<()> {
    let CrossEntropy { labels, stage, out } = op;
    let rows = Rows { level, labels, targets: host::slice(labels.target)? };
    match stage {
        LossStage::Range(logits) => {
            let shard = Shard::new(level, logits)?;
            let chunks = [1, rows_per_task(shard.cols, rows.targets.len())];
            threads::each_chunk(host::slice_mut(out)?, chunks, |row, keys| {
                rows.fold_range(shard, row, &mut keys[0]);
            });
            Ok(())
        }
        LossStage::Sums(logits, range) => {
            memory.record(labels.first_bad_target(rows.targets));
            let (shard, keys) = (Shard::new(level, logits)?, host::slice(range)?);
            let chunks = [1, rows_per_task(shard.cols, rows.targets.len())];
            threads::each_chunk(host::slice_mut(out)?, chunks, |row, sums| {
                rows.fold_sums(shard, row, keys[row], shard.values.lead(), &mut sums[0]);
            });
            Ok(())
        }
        LossStage::Loss(totals) => rows.loss(totals, host::slice_mut(out)?),
        LossStage::Gradient(logits, totals, incoming) => {
            rows.gradient(logits, totals, incoming, out)
        }
    }
}

/// Memory is read once: a row is summed while it is in the cache, and the next is fetched meanwhile.
pub(super) fn totals(level: Level, op: LossTotals<'_>, memory: &HostMemory) -> Result<()> {
    let LossTotals { labels, logits, range, sums } = op;
    let rows = Rows { level, labels, targets: host::slice(labels.target)? };
    memory.record(labels.first_bad_target(rows.targets));
    let shard = Shard::new(level, logits)?;
    let ahead = shard.values.lead().max(if shard.cols <= SHARED_ROW { shard.cols } else { 0 });
    let (per_task, sums) = (rows_per_task(shard.cols, rows.targets.len()), host::slice_mut(sums)?);
    let tasks = host::slice_mut(range)?.chunks_mut(per_task).zip(sums.chunks_mut(per_task));
    threads::each(tasks.enumerate(), |(task, (range, sums))| {
        for (row, (keys, sums)) in (task * per_task..).zip(range.iter_mut().zip(sums)) {
            rows.fold_range(shard, row, keys);
            rows.fold_sums(shard, row, *keys, ahead, sums);
        }
    });
    Ok(())
}

/// Reduces the runs of a row, each of which comes with its first position.
fn reduce_row(
    values: Values<'_>,
    row: Range<usize>,
    of_run: &(impl Fn(&[f32], usize) -> [u64; 2] + Sync),
    combine: fn(u64, u64) -> u64,
) -> [u64; 2] {
    let merge = |a: [u64; 2], b: [u64; 2]| [combine(a[0], b[0]), combine(a[1], b[1])];
    if row.len() > SHARED_ROW {
        let mut parts = vec![[0; 2]; row.len().div_ceil(TASK)];
        threads::each(row.clone().step_by(TASK).zip(&mut parts), |(start, part)| {
            *part = reduce_row(values, start..row.end.min(start + TASK), of_run, combine);
        });
        return parts.into_iter().fold([0; 2], merge);
    }
    let mut scratch = [0.0; RUN];
    let runs = row.clone().step_by(RUN).map(|start| start..row.end.min(start + RUN));
    runs.map(|run| of_run(values.run(run.clone(), &mut scratch), run.start)).fold([0; 2], merge)
}

/// A few long rows are one task, so that all threads can share each of them.
fn rows_per_task(cols: usize, rows: usize) -> usize {
    let are_shared = cols > SHARED_ROW && rows < threads::count();
    if are_shared { rows.max(1) } else { TASK.div_ceil(cols.max(1)) }
}

impl Rows<'_> {
    /// The class and range of a row, or else what fills its loss and gradient.
    fn counted(&self, row: usize, keys: [u64; 2]) -> Result<(usize, RowRange), f32> {
        if self.targets[row] == self.labels.ignore_index {
            return Err(0.0);
        }
        let range = RowRange::from_keys(keys);
        let class = self.labels.class(self.targets[row]).filter(|_| range.max.is_finite());
        class.map(|class| (class, range)).ok_or(f32::from_bits(CANONICAL_NAN))
    }

    fn fold_range(&self, Shard { values, cols, .. }: Shard<'_>, row: usize, keys: &mut [u64; 2]) {
        let of_run = |x: &[f32], _| dispatch!(self.level, _simd => range_keys(x));
        let found = reduce_row(values, row * cols..(row + 1) * cols, &of_run, u64::max);
        *keys = [keys[0].max(found[0]), keys[1].max(found[1])];
    }

    /// It prefetches the logits that lie `ahead` by so many.
    fn fold_sums(
        &self,
        shard: Shard<'_>,
        row: usize,
        keys: [u64; 2],
        ahead: usize,
        sums: &mut [u64; 3],
    ) {
        let Shard { values, first_class, cols } = shard;
        let Ok((class, range)) = self.counted(row, keys) else { return };
        let smoothed = self.labels.smoothing().alpha > 0.0 && range.min.is_finite();
        // In two steps, because 2^-128 is subnormal.
        let (max, to_fraction) = (range.max, power_of_two(2 - range.gap_exponent()) * 0.25);
        let of_run = |x: &[f32], start| {
            dispatch!(self.level, simd => [
                sum_of_exps(simd, max, x, values.lookahead(start + ahead), values.element_size()),
                if smoothed { fixed_sum(x, move |x| half_gap(max, x) * to_fraction) } else { 0 },
            ])
        };
        let [exps, gaps] =
            reduce_row(values, row * cols..(row + 1) * cols, &of_run, u64::wrapping_add);
        let own_column = class.checked_sub(first_class).filter(|&col| col < cols);
        let target = own_column.map_or(0, |col| values.get(row * cols + col).to_bits());
        for (sum, term) in sums.iter_mut().zip([exps, gaps, target.into()]) {
            *sum = sum.wrapping_add(term);
        }
    }

    fn loss(&self, totals: RowTotals<'_>, out: &mut [u8]) -> Result<()> {
        let (keys, sums) = (host::slice(totals.range)?, host::slice(totals.sums)?);
        let (vocabulary, smoothing) = (self.labels.vocabulary, self.labels.smoothing());
        let mut losses = host::zeroed::<f32>(self.targets.len())?;
        threads::each_chunk(&mut losses, [1, RUN], |row, loss| {
            loss[0] = match self.counted(row, keys[row]) {
                Ok((_, range)) => row_loss(range, sums[row], vocabulary, smoothing),
                Err(fill) => fill,
            };
        });
        if self.labels.reduction != Reduction::None {
            losses = vec![reduce_losses(&mut losses, self.labels.divisor(self.targets))];
        }
        store(self.level, &losses, DType::F32, out);
        Ok(())
    }

    fn gradient(
        &self,
        logits: Logits<'_>,
        totals: RowTotals<'_>,
        incoming: Option<Input<'_>>,
        out: Output<'_>,
    ) -> Result<()> {
        let (keys, sums) = (host::slice(totals.range)?, host::slice::<[u64; 3]>(totals.sums)?);
        let incoming = incoming.map_or(Ok(&[1.0f32][..]), host::slice)?;
        let (divisor, smoothing) = (self.labels.divisor(self.targets), self.labels.smoothing());
        let (values, cols) = (Values::new(self.level, logits.values)?, logits.cols);
        let (dtype, size) = (out.dtype, out.dtype.size());
        // Then there is nothing to round, and no NaN but those of whole rows.
        let is_final = dtype == DType::F32 && incoming.iter().all(|weight| weight.is_finite());

        let fill_run =
            |row: usize, col: usize, run: &mut [f32], scratch: &mut [f32], next_out: Lookahead| {
                let (class, RowRange { max, .. }) = match self.counted(row, keys[row]) {
                    Ok(counted) => counted,
                    Err(fill) => return run.fill(fill),
                };
                let normalizer = normalizer(sums[row][0]);
                let weight = incoming[row % incoming.len()] / divisor as f32;
                let softmax = Softmax { max, normalizer, per_class: smoothing.per_class };
                let positions = row * cols + col..row * cols + col + run.len();
                let upcoming = [
                    (values.lookahead(positions.start + values.lead()), values.element_size()),
                    (next_out, size),
                ];
                let x = values.run(positions, scratch);
                dispatch!(self.level, simd => softmax.gradients(simd, weight, x, run, upcoming));
                if let Some(i) =
                    class.checked_sub(logits.first_class + col).filter(|&i| i < run.len())
                {
                    run[i] = (softmax.excess(x[i]) - smoothing.confidence) * weight;
                }
            };
        threads::each_chunk(host::slice_mut::<u8>(out)?, [TASK * size, 1], |task, mut out| {
            let (mut position, mut gradients, mut scratch) = (task * TASK, [0.0; RUN], [0.0; RUN]);
            while !out.is_empty() {
                let (row, col) = (position / cols, position % cols);
                let len = RUN.min(cols - col).min(out.len() / size);
                let (written, rest) = out.split_at_mut(len * size);
                let next_out = Lookahead(written.as_ptr().wrapping_add(LEAD));
                if is_final {
                    fill_run(row, col, cast_slice_mut(written), &mut scratch, next_out);
                } else {
                    fill_run(row, col, &mut gradients[..len], &mut scratch, next_out);
                    store(self.level, &gradients[..len], dtype, written);
                }
                (position, out) = (position + len, rest);
            }
        });
        Ok(())
    }
}
