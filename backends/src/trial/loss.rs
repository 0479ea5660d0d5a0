//! The probes of cross-entropy. The reference supplies what the earlier stages give, so that a probe
//! launches the kernels of its own stage only.

use samebits_core::op::{self, Labels, Logits, LossStage, Op, Reduction, RowTotals};
use samebits_core::{Buffer, DType, Reference, Result, host};

use super::bench::{Bench, encode};

const IGNORED: i64 = -100;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Range,
    Sums,
    Loss(Reduction),
    /// That of the mean.
    Gradient,
}

fn labels(target: &Buffer, vocabulary: usize, reduction: Reduction) -> Labels<'_> {
    Labels {
        target: target.input(DType::I64),
        vocabulary,
        ignore_index: IGNORED,
        label_smoothing: 1e-4,
        reduction,
    }
}

impl Bench<'_> {
    /// It draws its inputs first, so each stage sees the same.
    pub fn loss(&mut self, stage: Stage, dtype: DType, shape: [usize; 2]) -> Result<Vec<Buffer>> {
        let [rows, cols] = shape;
        let values = self.elements(dtype, rows * cols, |random, index| {
            encode(dtype, random.bell() * (1 + index / cols % 32) as f32 / 3.0)
        })?;
        let target = |row| if row % 7 == 2 { IGNORED } else { self.random.below(cols) as i64 };
        let target = Vec::from_iter((0..rows).map(target));
        let (target, incoming) = (self.upload(&target)?, self.floats(DType::F32, 1, 4, 0)?);

        let earlier = |stage| {
            let results = Bench::new(&Reference::default()).loss(stage, dtype, shape)?;
            self.upload(host::slice::<u8>(results[0].input(DType::U8))?)
        };
        let logits = Logits { values: values.input(dtype), first_class: 0, cols };
        let run = |stage: LossStage<'_>, reduction, mut result: Buffer, dtype| {
            let op = op::CrossEntropy {
                labels: labels(&target, cols, reduction),
                stage,
                out: result.output(dtype),
            };
            self.backend.cross_entropy(op.checked(self.backend.id())?).map(|()| vec![result])
        };
        let zeros = |width: usize| self.upload(&vec![0u64; width * rows]);
        if stage == Stage::Range {
            return run(LossStage::Range(logits), Reduction::None, zeros(2)?, DType::I64);
        }
        let range = earlier(Stage::Range)?;
        let range = range.input(DType::I64);
        if stage == Stage::Sums {
            return run(LossStage::Sums(logits, range), Reduction::None, zeros(3)?, DType::I64);
        }
        let sums = earlier(Stage::Sums)?;
        let totals = RowTotals { range, sums: sums.input(DType::I64) };
        if let Stage::Loss(reduction) = stage {
            let result =
                self.poison(DType::F32, if reduction == Reduction::None { rows } else { 1 })?;
            return run(LossStage::Loss(totals), reduction, result, DType::F32);
        }
        let stage = LossStage::Gradient(logits, totals, Some(incoming.input(DType::F32)));
        run(stage, Reduction::Mean, self.poison(dtype, rows * cols)?, dtype)
    }

    /// Only the lowest bad row is reported. The shard has no columns, which leaves the check alone.
    pub fn bad_target(&mut self) -> Result<Vec<Buffer>> {
        let mut target = [4; 300];
        (target[3], target[170], target[290]) = (IGNORED, 3 << 32 | 1, 5);
        let (target, values) = (self.upload(&target)?, self.upload::<f32>(&[])?);
        let (range, mut sums) = (self.upload(&[0u64; 2 * 300])?, self.upload(&[0u64; 3 * 300])?);
        let logits = Logits { values: values.input(DType::F32), first_class: 0, cols: 0 };
        let op = op::CrossEntropy {
            labels: labels(&target, 5, Reduction::None),
            stage: LossStage::Sums(logits, range.input(DType::I64)),
            out: sums.output(DType::I64),
        };
        self.backend.cross_entropy(op.checked(self.backend.id())?).map(|()| vec![sums])
    }
}
