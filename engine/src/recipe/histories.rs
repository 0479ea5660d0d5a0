//! The histories of one layer's product, with what its passes have recorded since the last update.

use samebits_core::{Block, Result};

use super::gauges::Gauges;
use super::history::History;
use super::rescale::{Step, Update, rescaled};
use super::{DelayedScaling, Direction};
use crate::{Device, Tensor, amax};

/// That of one direction.
#[derive(Debug, Clone)]
pub(crate) struct Tracked {
    history: History,
    /// Amaxes that have yet to raise its first row.
    latest: Option<Tensor>,
    /// What it gives a pass, if that is known.
    gauges: Option<Gauges>,
}

impl From<History> for Tracked {
    fn from(history: History) -> Self {
        Self { history, latest: None, gauges: None }
    }
}

impl Tracked {
    /// From an update.
    pub fn new((history, given): (History, Tensor)) -> Self {
        Self { history, latest: None, gauges: Some(Gauges::new(Some(given))) }
    }

    /// With all that has been recorded.
    pub fn settled(&self) -> Result<History> {
        let mut history = self.history.clone();
        self.latest.iter().try_for_each(|latest| history.record(latest)).map(|()| history)
    }

    /// With `reduced` in place of what has been recorded.
    pub fn update<'a>(
        self,
        recipe: &'a DelayedScaling,
        direction: Direction,
        reduced: Option<Tensor>,
    ) -> Update<'a> {
        let step = reduced.map_or(Step::Raising(self.latest), Step::Replacing);
        Update { history: self.history, recipe, direction, step }
    }
}

/// Each is made when it is first needed.
#[derive(Debug, Clone)]
pub(crate) struct Histories {
    pub device: Device,
    pub by_direction: [Option<Tracked>; 2],
}

impl Histories {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), by_direction: [None, None] }
    }

    /// With the recipe's length.
    pub fn fitted(&self, recipe: &DelayedScaling, direction: Direction) -> Result<Tracked> {
        let length = recipe.amax_history_len;
        Ok(match self.by_direction[direction as usize].clone() {
            Some(old) if old.history.amax.shape()[0] == length => old,
            Some(old) => Tracked { history: old.history.resized(length)?, gauges: None, ..old },
            None => {
                let history = History::empty(&self.device, length, direction)?;
                Tracked { history, latest: None, gauges: Some(Gauges::default()) }
            }
        })
    }

    pub fn gauges(&self, recipe: &DelayedScaling, direction: Direction) -> Result<Gauges> {
        recipe.validate()?;
        if self.by_direction[direction as usize].is_none() {
            return Ok(Gauges::default());
        }
        match self.fitted(recipe, direction)? {
            Tracked { gauges: Some(known), .. } => Ok(known),
            Tracked { history, .. } => {
                let asked = rescaled(&[Update { history, recipe, direction, step: Step::None }])?;
                Ok(Gauges::new(asked.into_iter().next().map(|(_, given)| given)))
            }
        }
    }

    pub fn record(
        &mut self,
        recipe: &DelayedScaling,
        direction: Direction,
        amaxes: Tensor,
    ) -> Result<()> {
        let (tracked, count) = (self.fitted(recipe, direction)?, amaxes.len());
        let latest = match &tracked.latest {
            Some(earlier) => {
                amax(&Tensor::join_flat([earlier, &amaxes], &[2, count])?, Block::Column)?
                    .reshape(&[count])?
            }
            None => amaxes,
        };
        self.by_direction[direction as usize] = Some(Tracked { latest: Some(latest), ..tracked });
        Ok(())
    }
}
