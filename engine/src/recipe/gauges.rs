//! What passes between a history of delayed scaling and one pass of a product.

use samebits_core::{DType, Function, Output, Result};

use super::{Direction, Role};
use crate::ops::copy::Strided;
use crate::ops::terms::Terms;
use crate::{Device, Tensor};

/// f32 vectors, for the tensors of one direction.
#[derive(Debug, Clone, Default)]
pub struct Gauges {
    /// The multipliers from their history. Each is 0, or all are missing, if there is none.
    pub given: Option<Tensor>,
    /// The amaxes of those that are quantized, once a pass has taken them. One that is not finite is 0.
    pub amaxes: Option<Tensor>,
}

impl Role {
    fn slot(self) -> usize {
        usize::from(self == Self::Weight)
    }
}

impl Gauges {
    /// Before a pass.
    pub fn new(given: Option<Tensor>) -> Self {
        Self { given, amaxes: None }
    }

    /// One tensor's multiplier, as [1, 1].
    pub(crate) fn given(&self, role: Role) -> Result<Option<Tensor>> {
        self.given.as_ref().map(|given| given.slice(role.slot(), &[1, 1])).transpose()
    }

    /// The weight's.
    pub fn given_for_weight(&self) -> Result<Option<Tensor>> {
        self.given(Role::Weight)
    }

    fn amaxes_on(&mut self, role: Role, device: &Device) -> Result<&mut Tensor> {
        let direction =
            if role == Role::Gradient { Direction::Backward } else { Direction::Forward };
        let fresh = || device.empty(DType::F32, &[direction.slots() - 1]);
        let amaxes = self.amaxes.take().map_or_else(fresh, Ok)?;
        Ok(self.amaxes.insert(amaxes))
    }

    /// Where a tensor's amax goes. A pass that fills one fills all.
    pub(super) fn slot(&mut self, role: Role, device: &Device) -> Result<Output<'_>> {
        Ok(Output { len: 1, ..self.amaxes_on(role, device)?.output()?.skip(role.slot()) })
    }

    /// Fills it, with 0 for a tensor whose amax has not been taken.
    pub(crate) fn note(
        &mut self,
        role: Role,
        amax: Option<&Tensor>,
        device: &Device,
    ) -> Result<()> {
        let terms = Terms::over(device, Function::Finite, [1; 4]).each(amax);
        terms.store_in(self.amaxes_on(role, device)?, Strided::rows(role.slot(), 1))
    }
}
