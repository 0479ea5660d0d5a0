//! Updates of many tensors at once.

use super::{Checker, FLOATS, Op};
use crate::{DType, Input, MAX_DIMENSION, Output, Result, ensure};

/// The most tensors that share a history.
pub const MAX_SLOTS: usize = 3;

/// How a history takes a step.
#[derive(Debug, Clone, Copy)]
pub struct HistoryStep<'a> {
    /// The `F32` amaxes of its first tensors. They raise those of the first row.
    pub latest: Option<Input<'a>>,
    /// Whether they replace those.
    pub replaces: bool,
    /// Whether the next scale follows the first row, and not the largest of all rows.
    pub follows_latest: bool,
    /// What that amax is mapped to.
    pub target: f32,
}

/// The state of delayed scaling for some tensors, in `F32`.
#[derive(Debug, Clone, Copy)]
pub struct History<'a> {
    /// A multiplier for each.
    pub scale: Input<'a>,
    /// [rows, tensors]. The first row is being gathered, and the others run from the oldest to the latest.
    pub amaxes: Input<'a>,
    /// The rows that count: the first, and the last `length` - 1.
    pub length: usize,
    /// Without one it stays as it is.
    pub step: Option<HistoryStep<'a>>,
}

impl History<'_> {
    /// Its share of the results. After a step, that starts with the next `scale`, the next `amaxes` and
    /// the `length`. It ends with each tensor's multiplier, or 0 if no amax has led to one.
    pub fn results(&self) -> usize {
        self.scale.len + self.step.map_or(0, |_| self.scale.len + self.amaxes.len + 1)
    }
}

/// Delayed scaling's update. An amax that is not finite counts as 0.
#[derive(Debug)]
pub struct Rescale<'a> {
    /// What is updated.
    pub histories: Vec<History<'a>>,
    /// The `F32` results of one after another.
    pub out: Output<'a>,
}

impl Op for Rescale<'_> {
    const NAME: &'static str = "delayed scaling";

    fn validate(&self, check: &Checker) -> Result<()> {
        for &History { scale, amaxes, length, step } in &self.histories {
            let (slots, latest) = (scale.len, step.and_then(|step| step.latest));
            let rows = amaxes.len / slots.max(1);
            ensure!(
                (1..=MAX_SLOTS).contains(&slots)
                    && (1..=rows).contains(&length)
                    && amaxes.len <= MAX_DIMENSION
                    && latest.is_none_or(|latest| latest.len <= slots),
                Shape,
                "delayed scaling: {} amaxes are no history of {length} for {slots} tensors",
                amaxes.len
            );
            check.input("the scales", scale, &[DType::F32], slots)?;
            check.input("the history", amaxes, &[DType::F32], rows * slots)?;
            latest.iter().try_for_each(|&it| check.input("amax", it, &[DType::F32], it.len))?;
        }
        let len = self.histories.iter().map(History::results).sum();
        check.output("the result", &self.out, &[DType::F32], len)
    }
}

/// The length of [`Stepped::schedule`].
pub const ADAM_SCHEDULE: usize = 8;

/// One parameter of [`Adam`]. Each element is read before its results are written.
#[derive(Debug)]
pub struct Stepped<'a> {
    /// f32, bf16 or f16.
    pub weight: Input<'a>,
    /// The `F32` values behind it. Each counts only if it rounds to the weight.
    pub master: Option<Input<'a>>,
    /// f32, bf16 or f16.
    pub gradient: Input<'a>,
    /// `F32`. Missing ones are +0.
    pub moments: Option<[Input<'a>; 2]>,
    /// `F32`: the last three inputs of [`crate::Function::AdamStep`]; for each moment, the shares of the old
    /// and of the new; and epsilon. A graph can so follow a scheduler.
    pub schedule: Input<'a>,
    /// Whether the gradient counts as negated.
    pub maximizes: bool,
    /// The next weight, first moment and second moment, in `F32`.
    pub out: [Output<'a>; 3],
    /// The next weight, in a type of 16 bits.
    pub rounded: Option<Output<'a>>,
}

/// A step of AdamW.
#[derive(Debug)]
pub struct Adam<'a>(pub Vec<Stepped<'a>>);

impl Op for Adam<'_> {
    const NAME: &'static str = "AdamW";

    fn validate(&self, check: &Checker) -> Result<()> {
        self.0.iter().try_for_each(|it| {
            let (len, exact) = (it.weight.len, &[DType::F32]);
            check.input("weight", it.weight, FLOATS, len)?;
            check.input("gradient", it.gradient, FLOATS, len)?;
            check.input("the schedule", it.schedule, exact, ADAM_SCHEDULE)?;
            for state in it.moments.into_iter().flatten().chain(it.master) {
                check.input("the state", state, exact, len)?;
            }
            it.out.iter().try_for_each(|out| check.output("a result", out, exact, len))?;
            it.rounded.iter().try_for_each(|out| check.output("a result", out, &FLOATS[1..], len))
        })
    }
}
