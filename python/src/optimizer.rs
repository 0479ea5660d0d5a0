//! AdamW, for parameters and state that a framework owns.

use dlpark::python::from_dlpack;
use pyo3::prelude::*;
use samebits_core::op::ADAM_SCHEDULE;
use samebits_engine::nn::AdamW;
use samebits_engine::nn::hosted::{self, Stepping};

use crate::device::Device;
use crate::import;
use crate::run::run;
use crate::tensor::Tensor;

/// The learning rate, the betas, eps and the weight decay.
#[derive(FromPyObject)]
pub struct Settings(f64, [f64; 2], f64, f64);

impl From<Settings> for AdamW {
    fn from(Settings(learning_rate, betas, eps, weight_decay): Settings) -> Self {
        Self::default()
            .learning_rate(learning_rate)
            .betas(betas)
            .eps(eps)
            .weight_decay(weight_decay)
    }
}

/// The next f32 weight and moments.
#[pyfunction]
pub fn adamw(
    py: Python<'_>,
    weight: Tensor,
    gradient: Tensor,
    moments: [Tensor; 2],
    steps: u64,
    settings: Settings,
) -> PyResult<[Tensor; 3]> {
    let (optimizer, moments) = (settings.into(), moments.map(|moment| moment.0));
    run(py, || {
        Ok(hosted::adam_step(&optimizer, &weight.0, &gradient.0, moments, steps)?.map(Tensor))
    })
}

/// The bytes of a row of `adamw_in_place`'s schedules, after so many earlier steps.
#[pyfunction]
pub fn adamw_schedule(steps: u64, settings: Settings) -> Vec<u8> {
    hosted::adam_schedule(&settings.into(), steps).into_iter().flat_map(f32::to_le_bytes).collect()
}

/// Steps parameters on a card in one launch, and gives whether it could. Each has its gradient, its row of
/// the schedules, whether it maximizes, and the capsules of what is overwritten: the weight, its two
/// moments, and the master of a 16-bit weight.
#[pyfunction]
pub fn adamw_in_place(
    py: Python<'_>,
    device: &Device,
    schedules: Tensor,
    parameters: Vec<(Tensor, usize, bool, Vec<Bound<'_, PyAny>>)>,
) -> PyResult<bool> {
    let lend = |capsule: &Bound<'_, PyAny>| from_dlpack(capsule.as_borrowed(), None, None);
    let parameters = parameters.into_iter().map(|(gradient, row, maximizes, capsules)| {
        Ok((gradient.0, row, maximizes, capsules.iter().map(lend).collect::<PyResult<Vec<_>>>()?))
    });
    let parameters = parameters.collect::<PyResult<Vec<_>>>()?;
    run(py, || {
        let (schedules, mut all) = (schedules.0.reshape(&[schedules.0.len()])?, Vec::new());
        for (gradient, row, maximizes, lenders) in parameters {
            let mut tensors = lenders.into_iter().map(|it| import::read_and_written(it, &device.0));
            let mut next = || tensors.next().transpose();
            let (Some(weight), Some(first), Some(second), master) =
                (next()?, next()?, next()?, next()?)
            else {
                return Ok(false);
            };
            let (master, exact, rounded) = match master {
                Some((read, written)) => (Some(read), written, Some(weight.1)),
                None => (None, weight.1, None),
            };
            all.push(Stepping {
                weight: weight.0,
                master,
                gradient,
                moments: Some([first.0, second.0]),
                schedule: schedules.narrow(0, row * ADAM_SCHEDULE, ADAM_SCHEDULE)?,
                maximizes,
                out: [exact, first.1, second.1],
                rounded,
            });
        }
        hosted::step_together(&device.0, &mut all)
    })
}
