//! The state of delayed scaling, whose tensors a framework owns.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use safetensors::{Dtype, SafeTensors};
use samebits_core::ensure;
use samebits_engine::nn::hosted::{self, History, Step, Update};
use samebits_engine::recipe::{self, DelayedScaling, Direction};
use samebits_engine::{DType, Error, Result};

use crate::device::open;
use crate::recipe::Recipe;
use crate::run::run;
use crate::tensor::Tensor;

const FORMAT: &str = "samebits-scaling";
const VERSIONS: [&str; 2] = ["1", "2"];

/// A history with its recipe.
fn checked(
    recipe: &Recipe,
    direction: Direction,
    [scale, amax]: [Tensor; 2],
) -> Result<(&DelayedScaling, History)> {
    let recipe::Recipe::Delayed(recipe) = &recipe.recipe else {
        return Err(Error::Option("only delayed scaling has scaling state".into()));
    };
    Ok((recipe, History::new(scale.0, amax.0, direction, "")?))
}

/// The same, with the recipe's length.
fn fitted(
    recipe: &Recipe,
    direction: Direction,
    state: [Tensor; 2],
) -> Result<(&DelayedScaling, History)> {
    let (recipe, history) = checked(recipe, direction, state)?;
    Ok((recipe, history.resized(recipe.amax_history_len)?))
}

/// The results of many histories on one device, as one vector. Each that is given amaxes takes a step, and
/// has its next scales, amaxes and length there. Each then has its multipliers.
#[pyfunction]
pub fn rescale(
    py: Python<'_>,
    direction: &str,
    histories: Vec<(Py<Recipe>, [Tensor; 2], Option<Tensor>)>,
) -> PyResult<Tensor> {
    let results = run(py, || {
        let direction = direction.parse()?;
        let updates = histories.iter().map(|(recipe, state, latest)| {
            let (recipe, history) = checked(recipe.get(), direction, state.clone())?;
            let rows = history.amax.shape()[0].max(recipe.amax_history_len);
            let step = latest.clone().map_or(Step::None, |latest| Step::Raising(Some(latest.0)));
            Ok(Update { history: history.resized(rows)?, recipe, direction, step })
        });
        hosted::rescaled_flat(&updates.collect::<Result<Vec<_>>>()?).map(Tensor)
    });
    results.map_err(|error| histories.iter().fold(error, |error, it| it.0.get().cause_of(error)))
}

/// From the scales and their amax history: each tensor's multiplier, or 0 if it has no history.
#[pyfunction]
pub fn given_scales(
    py: Python<'_>,
    recipe: &Recipe,
    direction: &str,
    state: [Tensor; 2],
) -> PyResult<Tensor> {
    run(py, || fitted(recipe, direction.parse()?, state)?.1.given().map(Tensor))
}

/// The next scales and history, of the recipe's length, given vectors of amaxes that passes have taken.
#[pyfunction]
pub fn update_scales(
    py: Python<'_>,
    recipe: &Recipe,
    direction: &str,
    state: [Tensor; 2],
    amaxes: Vec<Tensor>,
) -> PyResult<[Tensor; 2]> {
    let updated = run(py, || {
        let direction = direction.parse()?;
        let (recipe, mut history) = fitted(recipe, direction, state)?;
        amaxes.iter().try_for_each(|amaxes| history.record(&amaxes.0))?;
        let History { scale, amax } = history.next(recipe, direction, None)?;
        Ok([scale, amax].map(Tensor))
    });
    updated.map_err(|error| recipe.cause_of(error))
}

/// The tensors of a module's `_extra_state`, which is the bytes of a safetensors file.
#[pyfunction]
pub fn scaling_tensors(py: Python<'_>, bytes: &[u8]) -> PyResult<BTreeMap<String, Tensor>> {
    run(py, || from_bytes(bytes))
}

fn from_bytes(bytes: &[u8]) -> Result<BTreeMap<String, Tensor>> {
    let device = open("cpu")?;
    let damaged = |error| {
        Error::Malformed(format!(
            "the scaling state is damaged, or is not one of samebits: {error}"
        ))
    };
    let metadata = SafeTensors::read_metadata(bytes)
        .map_err(damaged)?
        .1
        .metadata()
        .clone()
        .unwrap_or_default();
    let [format, version] =
        ["format", "version"].map(|key| metadata.get(key).map_or("none", String::as_str));
    ensure!(
        format == FORMAT && VERSIONS.contains(&version),
        Malformed,
        "the scaling state is {format} {version}, and this samebits reads {FORMAT} 1 and 2"
    );
    let upload = |(name, view): (String, safetensors::tensor::TensorView<'_>)| {
        ensure!(view.dtype() == Dtype::F32, Type, "{name} is {}; expected F32", view.dtype());
        Ok((name, Tensor(device.tensor_from_bytes(view.data(), DType::F32, view.shape())?)))
    };
    SafeTensors::deserialize(bytes).map_err(damaged)?.tensors().into_iter().map(upload).collect()
}
