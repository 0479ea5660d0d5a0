//! The arithmetic of AdamW: over many tensors in one launch where a backend can, or else formula by formula.

use samebits_core::op::{self, ADAM_SCHEDULE};
use samebits_core::{DType, Function, Result};

use super::AdamW;
use super::optimizer::Moments;
use crate::device::Internals;
use crate::ops::cast::as_type;
use crate::ops::copy::Strided;
use crate::ops::terms::Terms;
use crate::{Device, Tensor, math};

/// One parameter's part in a step. Its fields are those of [`op::Stepped`].
#[derive(Debug)]
#[allow(missing_docs, reason = "the descriptor explains them")]
pub struct Stepping {
    pub weight: Tensor,
    pub master: Option<Tensor>,
    pub gradient: Tensor,
    pub moments: Option<[Tensor; 2]>,
    pub schedule: Tensor,
    pub maximizes: bool,
    pub out: [Tensor; 3],
    pub rounded: Option<Tensor>,
}

impl Stepping {
    fn descriptor(&mut self) -> Result<op::Stepped<'_>> {
        let ([weight, first, second], moments) = (&mut self.out, self.moments.as_ref());
        Ok(op::Stepped {
            weight: self.weight.input()?,
            master: self.master.as_ref().map(Tensor::input).transpose()?,
            gradient: self.gradient.input()?,
            moments: moments.map(|[a, b]| Result::<_>::Ok([a.input()?, b.input()?])).transpose()?,
            schedule: self.schedule.unaligned_input()?,
            maximizes: self.maximizes,
            out: [weight.output()?, first.output()?, second.output()?],
            rounded: self.rounded.as_mut().map(Tensor::output).transpose()?,
        })
    }
}

/// Gives whether the device has taken them all, in one launch. If not, nothing has been written.
pub fn step_together(device: &Device, parameters: &mut [Stepping]) -> Result<bool> {
    let Some(fused) = device.backend().fused() else { return Ok(false) };
    let parameters = parameters.iter_mut().map(Stepping::descriptor).collect::<Result<_>>()?;
    fused.adam(device.check(op::Adam(parameters))?)
}

/// The numbers of a step, after so many earlier ones: those of [`op::Stepped::schedule`].
pub fn adam_schedule(optimizer: &AdamW, earlier: u64) -> [f32; ADAM_SCHEDULE] {
    let AdamW { learning_rate, betas: [beta1, beta2], eps, weight_decay, .. } = *optimizer;
    let steps = earlier.saturating_add(1);
    let schedule = [
        1.0 - learning_rate * weight_decay,
        1.0 / (1.0 - math::power(beta2, steps)).sqrt(),
        learning_rate / (1.0 - math::power(beta1, steps)),
        beta1,
        1.0 - beta1,
        beta2,
        1.0 - beta2,
        eps,
    ];
    schedule.map(|value| value as f32)
}

impl AdamW {
    pub(crate) fn schedule(&self, device: &Device, earlier: u64) -> Result<Tensor> {
        device.tensor(&adam_schedule(self, earlier), &[ADAM_SCHEDULE])
    }

    /// The next f32 weight, and the next moments.
    pub(crate) fn stepped(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        moments: Option<&Moments>,
        schedule: &Tensor,
    ) -> Result<(Tensor, Moments)> {
        let (device, steps) = (weight.device(), moments.map_or(1, |it| it.steps.saturating_add(1)));
        if device.backend().fused().is_some() {
            let fresh = || device.empty(DType::F32, weight.shape());
            let widened = |it: &Tensor| as_type(it.clone(), DType::F32);
            let old =
                moments.map(|it| Result::<_>::Ok([widened(&it.first)?, widened(&it.second)?]));
            let mut alone = [Stepping {
                weight: weight.clone(),
                master: None,
                gradient: gradient.clone(),
                moments: old.transpose()?,
                schedule: schedule.clone(),
                maximizes: false,
                out: [fresh()?, fresh()?, fresh()?],
                rounded: None,
            }];
            if step_together(device, &mut alone)? {
                let [Stepping { out: [weight, first, second], .. }] = alone;
                return Ok((weight, Moments { first, second, steps }));
            }
        }
        let blend = |function, old: Option<&Tensor>, beta: f64| {
            let [rows, cols] = gradient.as_matrix();
            let terms = Terms::over(gradient.device(), function, [1, 1, rows, cols])
                .each(old)
                .each(gradient);
            terms.constants([beta as f32, (1.0 - beta) as f32]).store(DType::F32, gradient.shape())
        };
        let first = blend(Function::Blend, moments.map(|it| &it.first), self.betas[0])?;
        let second = blend(Function::SecondMoment, moments.map(|it| &it.second), self.betas[1])?;
        let terms = Terms::of(Function::AdamStep, weight).each(&first).each(&second);
        let weight = (0..3)
            .fold(terms, |terms, offset| terms.laid(schedule, Strided { offset, strides: [0; 4] }))
            .constants([self.eps as f32])
            .store(DType::F32, weight.shape())?;
        Ok((weight, Moments { first, second, steps }))
    }
}
