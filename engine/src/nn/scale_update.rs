//! The update of delayed scaling, on one rank or on many.

use samebits_core::op::ensure_dtype;
use samebits_core::{DType, Error, Result};

use super::State;
use crate::Tensor;
use crate::ops::layers::ensure_floats;
use crate::recipe::histories::Tracked;
use crate::recipe::rescale::rescaled;
use crate::recipe::{Direction, Recipe};

impl State<'_> {
    /// Sets the next scales from the amaxes that the passes since the last update have recorded, and
    /// rolls the histories. Only delayed scaling has anything to update. If a step leaves this out, the
    /// next one fails.
    pub fn update_scales(&mut self, recipe: &Recipe, direction: Direction) -> Result<()> {
        self.update(recipe, direction, None)
    }

    /// This rank's recorded amaxes, as one f32 vector. A layer that has not run has zeros.
    pub fn partial_amax(&self, direction: Direction) -> Result<Tensor> {
        let slots = [direction.slots()];
        let rows = self.products.iter().map(|(_, product)| {
            match &product.histories.by_direction[direction as usize] {
                Some(history) => history.settled()?.amax.slice(0, &slots),
                None => product.histories.device.zeros(DType::F32, &slots),
            }
        });
        let rows = rows.collect::<Result<Vec<_>>>()?;
        if rows.is_empty() {
            return Err(Error::Option(
                "partial_amax: these layers have no product to scale".into(),
            ));
        }
        Tensor::concatenate(&rows, 0)
    }

    /// [`State::update_scales`] with the maximum of all ranks' [`State::partial_amax`], unless the recipe
    /// has `reduce_amax` off.
    pub fn update_scales_with(
        &mut self,
        recipe: &Recipe,
        direction: Direction,
        reduced: &Tensor,
    ) -> Result<()> {
        ensure_dtype("update_scales", "the reduced amax", reduced.dtype(), &[DType::F32])?;
        ensure_floats(
            "update_scales",
            "the reduced amax",
            reduced,
            &[self.products.len() * direction.slots()],
        )?;
        self.update(recipe, direction, Some(reduced))
    }

    fn update(
        &mut self,
        recipe: &Recipe,
        direction: Direction,
        reduced: Option<&Tensor>,
    ) -> Result<()> {
        let Recipe::Delayed(recipe) = recipe else { return Ok(()) };
        recipe.validate()?;
        let (reduced, slots) = (reduced.filter(|_| recipe.reduce_amax), direction.slots());
        let (mut due, mut updates) = (Vec::new(), Vec::new());
        for (index, (_, product)) in self.products.iter_mut().enumerate() {
            if reduced.is_some() || product.histories.by_direction[direction as usize].is_some() {
                let row =
                    reduced.map(|reduced| reduced.slice(index * slots, &[slots])).transpose()?;
                updates.push(
                    product.histories.fitted(recipe, direction)?.update(recipe, direction, row),
                );
                due.push(product);
            }
        }
        // All or none, since a custom function may fail.
        for (product, next) in due.into_iter().zip(rescaled(&updates)?) {
            product.histories.by_direction[direction as usize] = Some(Tracked::new(next));
            product.waiting_since[direction as usize] = None;
        }
        Ok(())
    }
}
