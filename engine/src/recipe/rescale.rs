//! Updates many histories of delayed scaling: in one launch where a backend can, or else one by one.

use samebits_core::op::{self, HistoryStep, Rescale};
use samebits_core::{DType, Result};

use super::history::History;
use super::{AmaxAlgorithm, DelayedScaling, Direction};
use crate::Tensor;
use crate::device::Internals;

/// What a history takes in.
#[derive(Debug, Clone)]
pub enum Step {
    /// Nothing: it stays as it is, and only its multipliers are wanted.
    None,
    /// The amaxes of its first tensors, if any, which raise those that it has gathered.
    Raising(Option<Tensor>),
    /// The amaxes of all its tensors, in place of those.
    Replacing(Tensor),
}

/// One history's part in an update.
#[derive(Debug, Clone)]
pub struct Update<'a> {
    /// It has at least the recipe's length. Of a longer one, the first row and the last ones count.
    pub history: History,
    /// How it is updated.
    pub recipe: &'a DelayedScaling,
    /// Whose it is.
    pub direction: Direction,
    /// What it takes in.
    pub step: Step,
}

impl Update<'_> {
    fn descriptor(&self) -> Result<op::History<'_>> {
        let (latest, replaces) = match &self.step {
            Step::None => (None, false),
            Step::Raising(latest) => (latest.as_ref(), false),
            Step::Replacing(latest) => (Some(latest), true),
        };
        let step = HistoryStep {
            latest: latest.map(Tensor::unaligned_input).transpose()?,
            replaces,
            follows_latest: matches!(self.recipe.amax_compute_algo, AmaxAlgorithm::MostRecent),
            target: self.recipe.target(self.direction.role()),
        };
        Ok(op::History {
            scale: self.history.scale.unaligned_input()?,
            amaxes: self.history.amax.unaligned_input()?,
            length: self.recipe.amax_history_len,
            step: self.steps().then_some(step),
        })
    }

    fn steps(&self) -> bool {
        !matches!(self.step, Step::None)
    }

    /// The next history, of the recipe's length, and its multipliers.
    fn composed(&self) -> Result<(History, Tensor)> {
        let Self { recipe, direction, .. } = *self;
        let mut history = self.history.resized(recipe.amax_history_len)?;
        let next = match &self.step {
            Step::None => history,
            Step::Raising(latest) => {
                latest.iter().try_for_each(|latest| history.record(latest))?;
                history.next(recipe, direction, None)?
            }
            Step::Replacing(latest) => history.next(recipe, direction, Some(latest))?,
        };
        let given = next.given()?;
        Ok((next, given))
    }
}

/// The results of [`Rescale`], if one launch can give them.
fn fused(updates: &[Update<'_>]) -> Result<Option<Tensor>> {
    let Some(device) = updates.first().map(|first| first.history.scale.device()) else {
        return Ok(None);
    };
    let suits =
        |it: &Update<'_>| it.history.scale.is_on(device) && !(it.steps() && it.recipe.is_custom());
    let Some(fused) = device.backend().fused().filter(|_| updates.iter().all(suits)) else {
        return Ok(None);
    };
    let histories = updates.iter().map(Update::descriptor).collect::<Result<Vec<_>>>()?;
    let mut out = device.empty(DType::F32, &[histories.iter().map(op::History::results).sum()])?;
    Ok(fused.rescale(device.check(Rescale { histories, out: out.output()? })?)?.then_some(out))
}

/// Each next history with its multipliers. The histories have their recipes' lengths.
pub(crate) fn rescaled(updates: &[Update<'_>]) -> Result<Vec<(History, Tensor)>> {
    let Some(results) = fused(updates)? else {
        return updates.iter().map(Update::composed).collect();
    };
    let mut end = 0;
    let mut take = |shape: &[usize]| {
        end += op::product(shape);
        results.slice(end - op::product(shape), shape)
    };
    let each = updates.iter().map(|update| {
        let mut history = update.history.clone();
        if update.steps() {
            history =
                History { scale: take(history.scale.shape())?, amax: take(history.amax.shape())? };
            take(&[])?;
        }
        let given = take(history.scale.shape())?;
        Ok((history, given))
    });
    each.collect()
}

/// The same in one f32 vector, for histories on one device. After a step, each has its next scales, its next
/// amaxes in as many rows as before, and the recipe's length. It ends with its multipliers.
pub fn rescaled_flat(updates: &[Update<'_>]) -> Result<Tensor> {
    if let Some(results) = fused(updates)? {
        return Ok(results);
    }
    let mut pieces = Vec::new();
    for update in updates {
        let (next, given) = update.composed()?;
        if update.steps() {
            let History { scale, amax } = next.resized(update.history.amax.shape()[0])?;
            let length = scale.device().tensor(&[update.recipe.amax_history_len as f32], &[1])?;
            pieces.extend([scale, amax.reshape(&[amax.len()])?, length]);
        }
        pieces.push(given);
    }
    Tensor::concatenate(&pieces, 0)
}
