//! Cross-entropy, whole or over vocabulary shards.

use samebits_core::op::{self, Labels, Logits, LossStage, Reduction, RowTotals};
use samebits_core::{DType, Error, Result, ensure};

use crate::Tensor;
use crate::device::Internals;

/// The options of [`cross_entropy`]. By default: the mean, no smoothing, and -100 is ignored.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LossOptions {
    label_smoothing: f64,
    reduction: Reduction,
    ignore_index: i64,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self { label_smoothing: 0.0, reduction: Reduction::Mean, ignore_index: -100 }
    }
}

impl LossOptions {
    /// The share of the target's probability, 0 to 1, that is spread over all classes.
    #[must_use]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// How row losses are combined.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The target of rows that get no loss and no gradient.
    #[must_use]
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }
}

/// One rank's columns of the logits, with the steps of a vocabulary-parallel loss.
///
/// Ranks exchange two `I64` tensors: they reduce [`range`](Self::range) by maximum, then
/// [`sums`](Self::sums) by wrapping addition. Neither depends on order, so the loss and the gradient
/// have the bits of the unsharded ones.
#[derive(Debug, Clone)]
pub struct VocabularyShard {
    logits: Tensor,
    target: Tensor,
    first_class: usize,
    vocabulary: usize,
    options: LossOptions,
}

impl VocabularyShard {
    /// `logits` holds the classes from `first_class` on, of `vocabulary` in all. Targets are global.
    pub fn new(
        logits: &Tensor,
        target: &Tensor,
        first_class: usize,
        vocabulary: usize,
        options: &LossOptions,
    ) -> Result<Self> {
        ensure!(
            logits.shape().split_last().is_some_and(|(_, leading)| leading == target.shape()),
            Shape,
            "cross_entropy: logits are {:?} and target is {:?}; expected [..., V] and [...]",
            logits.shape(),
            target.shape()
        );
        Ok(Self {
            logits: logits.clone(),
            target: target.clone(),
            first_class,
            vocabulary,
            options: *options,
        })
    }

    /// This shard's part of each row's largest and smallest logit, [rows, 2].
    pub fn range(&self) -> Result<Tensor> {
        self.run(LossStage::Range(self.columns()?), self.zeros_per_row(2)?)
    }

    /// This shard's part of each row's sums, [rows, 3], given the reduced `range`.
    pub fn sums(&self, range: &Tensor) -> Result<Tensor> {
        self.run(LossStage::Sums(self.columns()?, range.input()?), self.zeros_per_row(3)?)
    }

    fn totals(&self) -> Result<(Tensor, Tensor)> {
        let (device, mut range, mut sums) =
            (self.logits.device(), self.zeros_per_row(2)?, self.zeros_per_row(3)?);
        let (labels, logits) = (self.labels()?, self.columns()?);
        let op = op::LossTotals { labels, logits, range: range.output()?, sums: sums.output()? };
        device.backend().loss_totals(device.check(op)?)?;
        Ok((range, sums))
    }

    /// The f32 loss, from the reduced `range` and `sums`: a scalar, or of the target's shape.
    pub fn loss(&self, range: &Tensor, sums: &Tensor) -> Result<Tensor> {
        let totals = RowTotals { range: range.input()?, sums: sums.input()? };
        self.run(
            LossStage::Loss(totals),
            self.logits.device().empty(DType::F32, self.loss_shape())?,
        )
    }

    /// The gradient of this shard's logits, in their type. `incoming` is the f32 gradient of the
    /// loss, a scalar or of its shape; by default, 1.
    pub fn gradient(
        &self,
        range: &Tensor,
        sums: &Tensor,
        incoming: Option<&Tensor>,
    ) -> Result<Tensor> {
        if let Some(shape) = incoming.map(Tensor::shape) {
            ensure!(
                shape.is_empty() || shape == self.loss_shape(),
                Shape,
                "cross_entropy: the incoming gradient is {shape:?}, but the loss is {:?}",
                self.loss_shape()
            );
        }
        let totals = RowTotals { range: range.input()?, sums: sums.input()? };
        let stage =
            LossStage::Gradient(self.columns()?, totals, incoming.map(Tensor::input).transpose()?);
        self.run(stage, self.logits.device().empty(self.logits.dtype(), self.logits.shape())?)
    }

    fn loss_shape(&self) -> &[usize] {
        if self.options.reduction == Reduction::None { self.target.shape() } else { &[] }
    }

    fn columns(&self) -> Result<Logits<'_>> {
        Ok(Logits {
            values: self.logits.input()?,
            first_class: self.first_class,
            cols: self.logits.as_matrix()[1],
        })
    }

    fn zeros_per_row(&self, width: usize) -> Result<Tensor> {
        self.logits.device().zeros(DType::I64, &[self.target.len(), width])
    }

    fn labels(&self) -> Result<Labels<'_>> {
        let LossOptions { label_smoothing, reduction, ignore_index } = self.options;
        let (target, vocabulary) = (self.target.input()?, self.vocabulary);
        Ok(Labels { target, vocabulary, ignore_index, label_smoothing, reduction })
    }

    fn run(&self, stage: LossStage<'_>, mut out: Tensor) -> Result<Tensor> {
        let labels = self.labels()?;
        let device = self.logits.device();
        device.backend().cross_entropy(device.check(op::CrossEntropy {
            labels,
            stage,
            out: out.output()?,
        })?)?;
        Ok(out)
    }
}

/// The forward pass of a loss, and the few values a row that its backward pass needs.
#[derive(Debug, Clone)]
pub struct CrossEntropy {
    shards: Vec<VocabularyShard>,
    range: Tensor,
    sums: Tensor,
    loss: Tensor,
}

impl CrossEntropy {
    /// The f32 loss: a scalar, or of the target's shape under [`Reduction::None`].
    pub fn loss(&self) -> &Tensor {
        &self.loss
    }

    /// The gradient of all logits, in their type. `incoming` is the f32 gradient of the loss, a
    /// scalar or of its shape; by default, 1.
    pub fn gradient(&self, incoming: Option<&Tensor>) -> Result<Tensor> {
        let pieces = self.shard_gradients(incoming)?;
        Tensor::concatenate(&pieces, pieces[0].shape().len().saturating_sub(1))
    }

    /// The same, as one tensor for each shard.
    pub fn shard_gradients(&self, incoming: Option<&Tensor>) -> Result<Vec<Tensor>> {
        self.shards.iter().map(|shard| shard.gradient(&self.range, &self.sums, incoming)).collect()
    }
}

/// The loss of f32, bf16 or f16 `logits` [..., V] against `I64` `target` [...].
///
/// A target outside the vocabulary is the error of the next read.
pub fn cross_entropy(
    logits: &Tensor,
    target: &Tensor,
    options: &LossOptions,
) -> Result<CrossEntropy> {
    cross_entropy_sharded(std::slice::from_ref(logits), target, options)
}

/// [`cross_entropy`] for logits that come as consecutive groups of columns, of any widths.
pub fn cross_entropy_sharded(
    logits: &[Tensor],
    target: &Tensor,
    options: &LossOptions,
) -> Result<CrossEntropy> {
    let vocabulary = logits.iter().map(|piece| piece.as_matrix()[1]).sum();
    let (mut shards, mut first_class) = (Vec::new(), 0);
    for piece in logits {
        shards.push(VocabularyShard::new(piece, target, first_class, vocabulary, options)?);
        first_class += piece.as_matrix()[1];
    }
    let (first, others) = shards
        .split_first()
        .ok_or_else(|| Error::Shape("cross_entropy: there are no shards".into()))?;
    let (range, sums) = if others.is_empty() {
        first.totals()?
    } else {
        let fold_range =
            |range, shard: &VocabularyShard| shard.run(LossStage::Range(shard.columns()?), range);
        let range = others.iter().try_fold(first.range()?, fold_range)?;
        let fold_sums = |sums, shard: &VocabularyShard| {
            shard.run(LossStage::Sums(shard.columns()?, range.input()?), sums)
        };
        let sums = others.iter().try_fold(first.sums(&range)?, fold_sums)?;
        (range, sums)
    };
    let loss = first.loss(&range, &sums)?;
    Ok(CrossEntropy { shards, range, sums, loss })
}

/// [`VocabularyShard::range`] and [`VocabularyShard::sums`] of a shard that is the only one, in fewer passes.
pub fn totals_of(shard: &VocabularyShard) -> Result<(Tensor, Tensor)> {
    shard.totals()
}
