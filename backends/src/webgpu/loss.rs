//! The stages of cross-entropy, as launches. Positions are (0, 0, row, column).

use samebits_core::loss_math::{FIXED_BITS, LOSS_SHRINK, power_of_two};
use samebits_core::op::{CrossEntropy, Labels, Logits, LossStage, Reduction, RowTotals};
use samebits_core::{DType, Input, Result};
use samebits_shaders::constants::{FAULT_TARGET, WORKGROUP_SIZE};
use samebits_shaders::{Kernel, Merge};

use super::elementwise::flat;
use super::recorder::{Launch, Recorder};
use super::view::View;

/// Logits or labels that one invocation folds before it touches the shared total.
const RUN: usize = 32;

/// A tensor with `width` 64-bit values for each row, which lies along `axis`.
fn per_row(input: Input<'_>, width: usize, axis: usize) -> Result<View> {
    let mut strides = [0; 4];
    strides[axis] = width;
    Ok(View::of(input)?.strided(strides).reaching(width - 1).as_words())
}

fn args(labels: &Labels<'_>, first_class: usize, mode: u32) -> [u32; 8] {
    let smoothing = labels.smoothing();
    [
        labels.vocabulary as u32,
        labels.ignore_index as u32,
        (labels.ignore_index >> 32) as u32,
        first_class as u32,
        smoothing.alpha.to_bits(),
        smoothing.confidence.to_bits(),
        smoothing.per_class.to_bits(),
        mode,
    ]
}

impl Recorder<'_> {
    /// Records the first bad label as a fault of this kind. The last of the `args` is left to this.
    pub fn check_labels(
        &mut self,
        labels: &View,
        rows: usize,
        mut args: [u32; 8],
        fault: u32,
    ) -> Result<()> {
        // One workgroup can find the first and record it.
        let is_short = rows <= RUN * WORKGROUP_SIZE as usize;
        let run = if is_short { rows.div_ceil(WORKGROUP_SIZE as usize) } else { 1 };
        for &mode in &[0, fault][usize::from(is_short)..] {
            args[7] = mode;
            let (views, extent) = (&[self.status(), labels.clone()], [1, 1, rows, 1]);
            self.visit(
                &Launch { kernel: Kernel::LossCheck, extent, views, args: &args },
                [run, 1],
            )?;
        }
        Ok(())
    }

    pub fn cross_entropy(&mut self, op: CrossEntropy<'_>) -> Result<()> {
        let (labels, out) = (&op.labels, op.out.as_input());
        let (rows, target) = (labels.target.len, per_row(labels.target, 1, 2)?);
        if out.len == 0 {
            return Ok(());
        }
        match op.stage {
            LossStage::Range(Logits { values, cols, .. }) => {
                let views = &[per_row(out, 2, 2)?, View::of(values)?.matrix(cols)];
                let extent = [1, 1, rows, cols];
                self.visit(
                    &Launch {
                        kernel: Kernel::LossRange(Merge::Subgroup),
                        extent,
                        views,
                        args: &[],
                    },
                    [1, RUN],
                )
            }
            LossStage::Sums(Logits { values, first_class, cols }, range) => {
                self.check_labels(&target, rows, args(labels, 0, 0), FAULT_TARGET)?;
                let logits = View::of(values)?.matrix(cols);
                let views = &[per_row(out, 3, 2)?, target, per_row(range, 2, 2)?, logits];
                let (extent, args) = ([1, 1, rows, cols], &args(labels, first_class, 0));
                self.visit(
                    &Launch { kernel: Kernel::LossSums(Merge::Subgroup), extent, views, args },
                    [1, RUN],
                )
            }
            LossStage::Loss(totals) => self.loss(labels, totals, View::of(out)?),
            LossStage::Gradient(logits, totals, incoming) => {
                self.gradient(labels, logits, totals, incoming, View::of(out)?)
            }
        }
    }

    /// The divisor of the loss and of the gradient, except that 0 stands for 1.
    fn divisor(&mut self, labels: &Labels<'_>) -> Result<View> {
        let count = self.zeros(DType::I64, 1)?.scalar().as_words();
        if labels.reduction == Reduction::Mean {
            let (views, args) =
                (&[count.clone(), per_row(labels.target, 1, 2)?], &args(labels, 0, 0));
            let extent = [1, 1, labels.target.len, 1];
            self.visit(
                &Launch { kernel: Kernel::LossCount(Merge::Subgroup), extent, views, args },
                [RUN, 1],
            )?;
        }
        Ok(count)
    }

    fn loss(&mut self, labels: &Labels<'_>, totals: RowTotals<'_>, out: View) -> Result<()> {
        let rows = labels.target.len;
        let write_rows = |recorder: &mut Self, out: View, factor: f32| {
            let target = per_row(labels.target, 1, 3)?;
            let views = [out, target, per_row(totals.range, 2, 3)?, per_row(totals.sums, 3, 3)?];
            recorder.map(Kernel::LossRows, flat(rows), &views, &args(labels, 0, factor.to_bits()))
        };
        if labels.reduction == Reduction::None {
            return write_rows(self, out, 1.0);
        }
        // A fold adds its total to +0, which changes nothing, since no row's loss is -0.
        let losses = self.scratch(DType::F32, rows)?;
        write_rows(self, losses.clone(), LOSS_SHRINK)?;
        let views = [out, self.sum(losses, rows)?, self.divisor(labels)?];
        self.map(Kernel::LossDivide, flat(1), &views, &[LOSS_SHRINK.to_bits()])
    }

    fn gradient(
        &mut self,
        labels: &Labels<'_>,
        logits: Logits<'_>,
        totals: RowTotals<'_>,
        incoming: Option<Input<'_>>,
        out: View,
    ) -> Result<()> {
        let rows = labels.target.len;
        let incoming = match incoming {
            Some(each) if each.len > 1 => View::of(each)?,
            Some(shared) => View::of(shared)?.scalar(),
            None => self.one(),
        };
        let (weight, normalizer) =
            (self.scratch(DType::F32, rows)?, self.scratch(DType::F32, rows)?);
        let views = [weight.clone(), incoming, self.divisor(labels)?];
        self.map(Kernel::LossDivide, flat(rows), &views, &[1.0f32.to_bits()])?;
        let views = [normalizer.clone(), self.one(), per_row(totals.sums, 3, 3)?];
        self.map(
            Kernel::LossDivide,
            flat(rows),
            &views,
            &[power_of_two(-(FIXED_BITS as i32)).to_bits()],
        )?;

        let views = [
            out.matrix(logits.cols),
            per_row(labels.target, 1, 2)?,
            per_row(totals.range, 2, 2)?,
            View::of(logits.values)?.matrix(logits.cols),
            normalizer.strided([0, 0, 1, 0]),
            weight.strided([0, 0, 1, 0]),
        ];
        let args = args(labels, logits.first_class, 0);
        self.map(Kernel::LossGradient, [1, 1, rows, logits.cols], &views, &args)
    }
}
