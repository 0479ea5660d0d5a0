//! The products of a linear layer whose parameters, tape and scaling state a framework owns.

use dlpark::Managed;
use dlpark::ffi::DLManagedTensor;
use dlpark::python::from_dlpack;
use pyo3::prelude::*;
use samebits_core::ensure;
use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_engine::debug::SessionInternals;
use samebits_engine::nn::Pass;
use samebits_engine::nn::hosted::{self, Factor, Gauge, Pair};
use samebits_engine::{Error, Quantized, Result, convert, recipe};

use crate::debug::Session;
use crate::device::{Device, is_host, open};
use crate::export::Exported;
use crate::import;
use crate::recipe::Recipe;
use crate::run::run;
use crate::tensor::{Tensor, dtype_named};

/// Values, or codes with their scales.
type Side = Option<(Tensor, Option<Tensor>)>;

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct KeptWeight(pub hosted::KeptWeight);

#[pymethods]
impl KeptWeight {
    /// Each copy's codes, scales and block.
    fn copies(&self) -> Vec<(Tensor, Tensor, String)> {
        let parts = |copy: &Quantized| {
            (Tensor(copy.codes().clone()), Tensor(copy.scale().clone()), copy.block().to_string())
        };
        self.0.copies().map(parts).collect()
    }
}

fn as_matrix(x: &samebits_engine::Tensor) -> Result<samebits_engine::Tensor> {
    let (width, rows) = x.shape().split_last().unwrap_or((&1, &[]));
    x.reshape(&[rows.iter().product(), *width])
}

/// The input as a matrix, and the shape of the output.
fn matrix_for(
    x: &Tensor,
    weight: Option<&Tensor>,
    kept: Option<&hosted::KeptWeight>,
) -> Result<(samebits_engine::Tensor, Vec<usize>)> {
    let codes = kept.and_then(|kept| kept.copies().next()).map(Quantized::codes);
    let shape = weight.map(|weight| &weight.0).or(codes).ok_or_else(no_weight)?.shape();
    ensure!(shape.len() == 2, Shape, "Linear: the weight is {shape:?}; expected a matrix");
    weight
        .iter()
        .try_for_each(|weight| ensure_dtype("Linear", "the weight", weight.0.dtype(), FLOATS))?;
    hosted::ensure_width("Linear", &x.0, shape[1])?;
    Ok((as_matrix(&x.0)?, [&x.0.shape()[..x.0.shape().len() - 1], &shape[..1]].concat()))
}

fn no_weight() -> Error {
    Error::Option("Linear: this pass needs the weight's values".into())
}

fn side(factor: Option<Factor>) -> Side {
    factor.map(|factor| match factor {
        Factor::Plain(values) => (Tensor(values), None),
        Factor::Fp8(it) => (Tensor(it.codes().clone()), Some(Tensor(it.scale().clone()))),
    })
}

/// Those that the pass has taken, if any.
fn amaxes(gauges: &[Gauge], like: &samebits_engine::Tensor) -> Result<Option<Tensor>> {
    gauges[0].amax.as_ref().map(|_| Gauge::amaxes(gauges, like.device()).map(Tensor)).transpose()
}

/// One pass. Pairs are for the input and the weight, and `given` comes from `given_scales`.
#[pyclass(frozen)]
pub struct Product {
    product: hosted::Product,
    recipe: Option<recipe::Recipe>,
}

#[pymethods]
impl Product {
    #[new]
    #[pyo3(signature = (recipe, calibrating=false, is_first_microbatch=None, session=None, name="", repeats=false))]
    fn new(
        py: Python<'_>,
        recipe: Option<&Recipe>,
        calibrating: bool,
        is_first_microbatch: Option<bool>,
        session: Option<Session>,
        name: &str,
        repeats: bool,
    ) -> PyResult<Self> {
        let recipe = recipe.map(|recipe| recipe.recipe.clone());
        let mut pass = match recipe.clone() {
            Some(recipe::Recipe::Delayed(recipe)) if calibrating => Pass::calibrating(recipe),
            Some(recipe) if !calibrating => Pass::fp8(recipe),
            _ => Pass::default(),
        };
        pass = is_first_microbatch.into_iter().fold(pass, Pass::is_first_microbatch);
        if let Some(Session(session)) = session {
            pass = pass.debug(&if repeats { session.for_recomputation() } else { session });
        }
        run(py, || Ok(Self { product: hosted::Product::named(&pass, name)?, recipe }))
    }

    /// The output, the factors that are `wanted` for `backward`, the weight to keep, and the amaxes. A pass that
    /// takes the `kept` codes needs no weight.
    #[allow(clippy::too_many_arguments, clippy::type_complexity, reason = "they are Python's")]
    fn forward(
        &self,
        py: Python<'_>,
        x: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        out: &str,
        wanted: Pair<bool>,
        kept: Option<KeptWeight>,
        given: Option<Tensor>,
    ) -> PyResult<(Tensor, Pair<Side>, Option<KeptWeight>, Option<Tensor>)> {
        run(py, || {
            let mut kept = kept.map(|kept| kept.0);
            let (matrix, shape) = matrix_for(&x, weight.as_ref(), kept.as_ref())?;
            let mut gauges = Gauge::each_of(given.as_ref().map(|given| &given.0))?;
            let whole = || weight.clone().map(|weight| weight.0).ok_or_else(no_weight);
            let (rowwise, saved) =
                self.product.factors(&matrix, whole, wanted, &mut kept, &mut gauges)?;
            let bias = bias.as_ref().map(|bias| &bias.0);
            let y = self.product.output(&rowwise, bias, dtype_named(out)?)?;
            let (y, amaxes) = (Tensor(y.reshape(&shape)?), amaxes(&gauges, &y)?);
            Ok((y, saved.map(side), kept.map(KeptWeight), amaxes))
        })
    }

    /// The output alone, from kept codes. Host arrays come and go as DLPack capsules, since decoding
    /// calls this for every layer and token.
    fn infer(
        &self,
        device: &Device,
        kept: &KeptWeight,
        x: &Bound<'_, PyAny>,
        bias: Option<&Bound<'_, PyAny>>,
        out: Option<&str>,
    ) -> PyResult<Managed<DLManagedTensor>> {
        let lend = |capsule: &Bound<'_, PyAny>| from_dlpack(capsule.as_borrowed(), None, None);
        let (py, x, bias) = (x.py(), lend(x)?, bias.map(lend).transpose()?);
        let exported = run(py, || {
            let take = |lent| import::tensor(lent, None, &device.0);
            let (x, bias) = (Tensor(take(x)?), bias.map(take).transpose()?);
            let (matrix, shape) = matrix_for(&x, None, Some(&kept.0))?;
            let out = out.map_or(Ok(x.0.dtype()), dtype_named)?;
            let y =
                self.product.with_kept(&matrix, &kept.0, bias.as_ref(), out)?.reshape(&shape)?;
            Exported::new(
                &mut if is_host(&device.0) { y } else { y.to_device(&open("cpu")?)? },
                false,
            )
        })?;
        exported.managed()
    }

    /// The factors that `forward` would give, without its product.
    fn factors(
        &self,
        py: Python<'_>,
        x: Tensor,
        weight: Tensor,
        wanted: Pair<bool>,
        kept: Option<KeptWeight>,
        given: Option<Tensor>,
    ) -> PyResult<(Pair<Side>, Option<Tensor>)> {
        run(py, || {
            let ((matrix, _), mut kept) =
                (matrix_for(&x, Some(&weight), None)?, kept.map(|kept| kept.0));
            let mut gauges = Gauge::each_of(given.as_ref().map(|given| &given.0))?;
            let whole = || Ok(weight.0.clone());
            let (_, saved) =
                self.product.factors(&matrix, whole, wanted, &mut kept, &mut gauges)?;
            Ok((saved.map(side), amaxes(&gauges, &matrix)?))
        })
    }

    /// The gradients of input, weight and bias, and the amax of `dy`. Each gradient is made in its type,
    /// if it has one and its factor is there.
    fn backward(
        &self,
        py: Python<'_>,
        saved: Pair<Side>,
        dy: Tensor,
        types: [Option<String>; 3],
        given: Option<Tensor>,
    ) -> PyResult<([Option<Tensor>; 3], Option<Tensor>)> {
        run(py, || {
            let layouts = self.recipe.as_ref().map(hosted::saved_layouts);
            let factor = |index: usize| match (&saved[index], layouts) {
                (None, _) => Ok(None),
                (Some((values, None)), _) => Ok(Some(Factor::Plain(as_matrix(&values.0)?))),
                (Some((codes, Some(scale))), Some(layouts)) => {
                    let (block, format, _) = layouts[index];
                    let codes = codes.0.reinterpret(format)?;
                    Ok(Some(Factor::Fp8(Quantized::new(codes, scale.0.clone(), block)?)))
                }
                _ => Err(Error::Option("codes were saved for a pass without FP8".into())),
            };
            let [dx_type, dw_type, db_type] =
                types.each_ref().map(|name| name.as_deref().map(dtype_named).transpose());
            let (matrix, dx_type) = (as_matrix(&dy.0)?, dx_type?.unwrap_or(dy.0.dtype()));
            let mut gauges = Gauge::each_of::<1>(given.as_ref().map(|given| &given.0))?;
            let factors = [factor(0)?, factor(1)?];
            let [dx, dw] = self.product.gradients(&factors, &matrix, dx_type, &mut gauges[0])?;
            let rows = dy.0.shape().split_last().map_or(&[][..], |(_, rows)| rows);
            let dx = dx.map(|dx| dx.reshape(&[rows, &dx.shape()[1..]].concat())).transpose()?;
            let rounded = |(gradient, dtype): (samebits_engine::Tensor, _)| {
                if gradient.dtype() == dtype { Ok(gradient) } else { convert(&gradient, dtype) }
            };
            let dw = dw.zip(dw_type?).map(rounded).transpose()?;
            let db = db_type?.map(|dtype| rounded((hosted::bias_gradient(&matrix)?, dtype)));
            Ok(([dx, dw, db.transpose()?].map(|it| it.map(Tensor)), amaxes(&gauges, &matrix)?))
        })
    }
}

/// The steps for a weight whose master copy is spread over ranks.
#[pyclass(frozen)]
pub struct ShardedWeight(hosted::ShardedWeight);

#[pymethods]
impl ShardedWeight {
    #[new]
    fn new(
        py: Python<'_>,
        recipe: &Recipe,
        shape: [usize; 2],
        dtype: &str,
        given: Option<Tensor>,
    ) -> PyResult<Self> {
        run(py, || {
            let [_, Gauge { given, .. }] = Gauge::each_of(given.as_ref().map(|given| &given.0))?;
            let (recipe, dtype) = (recipe.recipe.clone(), dtype_named(dtype)?);
            Ok(Self(hosted::ShardedWeight { recipe, shape, dtype, given }))
        })
    }

    fn partial_amax(&self, py: Python<'_>, master: Tensor, start: usize) -> PyResult<Tensor> {
        run(py, || self.0.partial_amax(&master.0, start).map(Tensor))
    }

    fn codes(
        &self,
        py: Python<'_>,
        master: Tensor,
        start: usize,
        amax: Tensor,
    ) -> PyResult<Vec<Tensor>> {
        run(py, || Ok(self.0.codes(&master.0, start, &amax.0)?.into_iter().map(Tensor).collect()))
    }

    fn gathered(&self, py: Python<'_>, amax: Tensor, codes: Vec<Tensor>) -> PyResult<KeptWeight> {
        let codes: Vec<_> = codes.into_iter().map(|codes| codes.0).collect();
        run(py, || self.0.gathered(&amax.0, &codes).map(KeptWeight))
    }
}
