//! Launches the stages of cross-entropy. Scratch is at most one f32 a row.

use samebits_core::Result;
use samebits_core::loss_math::{LOSS_SHRINK, Smoothing};
use samebits_core::op::{self, CrossEntropy, LossStage, Reduction, RowTotals};
use samebits_cuda::Address;
use samebits_cuda::args::{
    Labels, Logits, LossGradientArgs, LossRangeArgs, LossReduceArgs, LossRowsArgs, LossSumsArgs,
    LossTargetsArgs,
};
use samebits_cuda::constants::{FAULT_TARGET, LOSS_SEGMENT_BYTES};
use samebits_cuda::kernels::{self, THREADS};

use super::context::Memory;
use super::{Cuda, address, out_address};

/// The shard, and the threads that cover it: a warp for each segment of each row.
fn shard(logits: op::Logits<'_>, rows: usize) -> Result<(Logits, usize)> {
    let segments = (logits.cols * logits.values.dtype.size()).div_ceil(LOSS_SEGMENT_BYTES);
    let shard = Logits {
        values: address(logits.values)?,
        rows: rows as u32,
        cols: logits.cols as u32,
        first_class: logits.first_class as u32,
        segments: segments as u32,
    };
    Ok((shard, rows * segments * 32))
}

impl Cuda {
    pub(super) fn launch_loss(&self, op: &CrossEntropy<'_>) -> Result<()> {
        let (rows, reduction, out) =
            (op.labels.target.len, op.labels.reduction, out_address(&op.out)?);
        let Smoothing { alpha, confidence, per_class } = op.labels.smoothing();
        let labels = Labels {
            target: address(op.labels.target)?,
            ignore_index: op.labels.ignore_index,
            rows: rows as u32,
            vocabulary: op.labels.vocabulary as u32,
            alpha,
            confidence,
            per_class,
        };
        match op.stage {
            LossStage::Range(values) => {
                let (logits, threads) = shard(values, rows)?;
                let args = LossRangeArgs { logits, range: out };
                self.launch_threads(&kernels::loss_range(values.values.dtype), threads, args)
            }
            LossStage::Sums(values, range) => {
                let (status, divisor) = (self.status.address(), Address::NONE);
                let args = LossTargetsArgs { labels, status, divisor, fault: FAULT_TARGET };
                self.launch(&kernels::loss_targets(), 1, args)?;
                let (logits, threads) = shard(values, rows)?;
                let args = LossSumsArgs { labels, logits, range: address(range)?, sums: out };
                self.launch_threads(&kernels::loss_sums(values.values.dtype), threads, args)
            }
            LossStage::Loss(totals) => self.loss(labels, reduction, totals, out),
            LossStage::Gradient(values, totals, incoming) => {
                let ((logits, threads), mut scratch) = (shard(values, rows)?, Vec::new());
                let args = LossGradientArgs {
                    labels,
                    logits,
                    range: address(totals.range)?,
                    sums: address(totals.sums)?,
                    incoming: incoming.map_or(Ok(self.one.address), address)?,
                    divisor: self.divisor(labels, reduction, &mut scratch)?,
                    out,
                    incoming_stride: incoming.is_some_and(|incoming| incoming.len > 1).into(),
                };
                self.launch_threads(&kernels::loss_gradient(values.values.dtype), threads, args)
            }
        }
    }

    fn divisor(
        &self,
        labels: Labels,
        reduction: Reduction,
        scratch: &mut Vec<Memory>,
    ) -> Result<Address> {
        if reduction != Reduction::Mean {
            return Ok(self.one.address);
        }
        let divisor = self.scratch(size_of::<f32>(), scratch)?;
        self.launch(
            &kernels::loss_targets(),
            1,
            LossTargetsArgs { labels, divisor, status: Address::NONE, fault: FAULT_TARGET },
        )?;
        Ok(divisor)
    }

    fn loss(
        &self,
        labels: Labels,
        reduction: Reduction,
        totals: RowTotals<'_>,
        out: Address,
    ) -> Result<()> {
        let (range, sums, mut len) =
            (address(totals.range)?, address(totals.sums)?, labels.rows as usize);
        let write_rows = |out, factor| {
            let args = LossRowsArgs { labels, range, sums, out, factor };
            self.launch_threads(&kernels::loss_rows(), labels.rows as usize, args)
        };
        if reduction == Reduction::None {
            return write_rows(out, 1.0);
        }
        if len == 0 {
            return self.context.clear(out, size_of::<f32>());
        }
        let mut scratch = Vec::new();
        let divisor = self.divisor(labels, reduction, &mut scratch)?;
        let mut x = self.scratch(len * size_of::<f32>(), &mut scratch)?;
        write_rows(x, LOSS_SHRINK)?;
        while x != out {
            let blocks = len.div_ceil(THREADS);
            let next = if blocks == 1 {
                out
            } else {
                self.scratch(blocks * size_of::<f32>(), &mut scratch)?
            };
            self.launch(
                &kernels::loss_reduce(),
                blocks,
                LossReduceArgs { x, out: next, divisor, len: len as u64 },
            )?;
            (x, len) = (next, blocks);
        }
        Ok(())
    }
}
