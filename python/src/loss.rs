//! The steps of the loss, for a whole vocabulary or for one rank's part.

use pyo3::prelude::*;
use samebits_engine::{DType, Error, LossOptions};

use crate::run::run;
use crate::tensor::Tensor;

#[pyclass(frozen)]
pub struct VocabularyShard(samebits_engine::VocabularyShard);

#[pymethods]
impl VocabularyShard {
    /// Unless the results stay `queued` on a GPU, targets are checked here, so that the error is this call's.
    #[new]
    #[allow(clippy::too_many_arguments, reason = "they are Python's arguments")]
    fn new(
        py: Python<'_>,
        logits: Tensor,
        target: Tensor,
        queued: bool,
        first_class: usize,
        vocabulary: usize,
        label_smoothing: f64,
        reduction: &str,
        ignore_index: i64,
    ) -> PyResult<Self> {
        run(py, || {
            let target = match target.0.dtype() {
                DType::I64 => target.0,
                DType::I32 => target.0.to(DType::I64).eval()?,
                dtype => {
                    return Err(Error::Type(format!(
                        "cross_entropy: target is {dtype}; expected i64 or i32"
                    )));
                }
            };
            let targets: Vec<i64> = if queued { Vec::new() } else { target.to_vec()? };
            let options = LossOptions::default()
                .label_smoothing(label_smoothing)
                .reduction(reduction.parse()?)
                .ignore_index(ignore_index);
            let shard = samebits_engine::VocabularyShard::new(
                &logits.0,
                &target,
                first_class,
                vocabulary,
                &options,
            )?;
            match targets.iter().position(|&class| {
                class != ignore_index && !(0..vocabulary as i64).contains(&class)
            }) {
                Some(row) => Err(Error::TargetOutOfRange { row, target: targets[row], vocabulary }),
                None => Ok(Self(shard)),
            }
        })
    }

    fn range(&self, py: Python<'_>) -> PyResult<Tensor> {
        run(py, || self.0.range().map(Tensor))
    }

    fn totals(&self, py: Python<'_>) -> PyResult<(Tensor, Tensor)> {
        run(py, || {
            samebits_engine::ops::loss::totals_of(&self.0)
                .map(|(range, sums)| (Tensor(range), Tensor(sums)))
        })
    }

    fn sums(&self, py: Python<'_>, range: Tensor) -> PyResult<Tensor> {
        run(py, || self.0.sums(&range.0).map(Tensor))
    }

    fn loss(&self, py: Python<'_>, range: Tensor, sums: Tensor) -> PyResult<Tensor> {
        run(py, || self.0.loss(&range.0, &sums.0).map(Tensor))
    }

    fn gradient(
        &self,
        py: Python<'_>,
        range: Tensor,
        sums: Tensor,
        incoming: Option<Tensor>,
    ) -> PyResult<Tensor> {
        run(py, || {
            self.0
                .gradient(&range.0, &sums.0, incoming.as_ref().map(|incoming| &incoming.0))
                .map(Tensor)
        })
    }
}
