//! Attention, and the steps before it.

use pyo3::prelude::*;
use samebits_engine::nn::hosted::{self, Geometry};
use samebits_engine::nn::{self, LayerOptions};
use samebits_engine::ops::attention::{self, QkvFormat, Real, Tokens};
use samebits_engine::ops::layers::rotary;
use samebits_engine::{Error, Result};

use crate::recipe::Recipe;
use crate::run::run;
use crate::steps::Draw;
use crate::tensor::Tensor;

#[pyclass(frozen)]
pub struct Rotary(nn::Rotary);

#[pymethods]
impl Rotary {
    /// From f32 angles of [positions, size].
    #[new]
    fn new(py: Python<'_>, angles: Tensor) -> PyResult<Self> {
        run(py, || {
            let shape = angles.0.shape().try_into();
            let shape = shape.map_err(|_| Error::Shape("rotary angles must be a matrix".into()))?;
            nn::Rotary::from_angles(angles.0.device(), &angles.0.to_vec()?, shape).map(Self)
        })
    }

    /// For tokens at these `I64` positions, which the host reads.
    fn at(&self, py: Python<'_>, positions: Tensor) -> PyResult<Turns> {
        run(py, || rotary::Turns::new(&self.0, &positions.0.to_vec()?).map(Turns))
    }

    /// The same, counted from `skipped`. Both stay on the device.
    fn after(&self, py: Python<'_>, positions: Tensor, skipped: Tensor) -> PyResult<Turns> {
        run(py, || rotary::Turns::after(&self.0, &positions.0, &skipped.0).map(Turns))
    }
}

#[pyclass(frozen)]
pub struct Turns(rotary::Turns);

#[pymethods]
impl Turns {
    fn turn(&self, py: Python<'_>, x: Tensor, sign: f32) -> PyResult<Tensor> {
        run(py, || self.0.turn(&x.0, sign).map(Tensor))
    }
}

/// The heads of queries, those of keys and values, and the size of each.
#[pyfunction]
pub fn attention_geometry(
    py: Python<'_>,
    hidden: usize,
    heads: usize,
    groups: Option<usize>,
    head_size: Option<usize>,
) -> PyResult<[usize; 3]> {
    let mut options = LayerOptions::default();
    (options.num_gqa_groups, options.kv_channels) = (groups, head_size);
    run(py, || Geometry::new(hidden, heads, &options).map(|it| [it.heads, it.groups, it.head_size]))
}

#[pyfunction]
pub fn alibi_slopes(heads: usize) -> Vec<f32> {
    attention::alibi_slopes(heads)
}

#[pyfunction]
pub fn through_fp8(
    py: Python<'_>,
    recipe: &Recipe,
    x: Tensor,
    is_gradient: bool,
) -> PyResult<Tensor> {
    run(py, || hosted::through_fp8(&recipe.recipe, &x.0, is_gradient).map(Tensor))
}

#[derive(FromPyObject)]
enum Padding {
    OnDevice(Tensor),
    Bytes(Vec<u8>),
}

/// A format, a padding mask, the running sums of the lengths, and where each sequence starts.
#[derive(FromPyObject)]
pub struct Side(String, Option<Padding>, Option<Vec<i64>>, Option<Vec<i64>>);

impl Side {
    fn tokens(self) -> Result<Tokens> {
        let format: QkvFormat = self.0.parse()?;
        let real = match (self.2, self.1) {
            (Some(ends), _) => Real::from_offsets(format, &ends, self.3.as_deref())?,
            (None, Some(Padding::OnDevice(mask))) => Real::Unmasked(mask.0),
            (None, Some(Padding::Bytes(bytes))) => Real::Unpadded(bytes),
            (None, None) => Real::All,
        };
        Ok(Tokens { format, real })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    sides: (Side, Side),
    window: [Option<usize>; 2],
    bottom_right: bool,
    scale: Option<f64>,
    mask: Option<Tensor>,
    bias: Option<Tensor>,
    bias_is_scaled: bool,
    slopes: Option<Vec<f32>>,
    probability: f64,
    draw: Option<Draw>,
    accumulate: String,
}

#[pyclass(frozen)]
pub struct Attention(attention::Attention);

#[pymethods]
impl Attention {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let Settings { sides, window, bottom_right, scale, bias_is_scaled, probability, .. } =
            settings;
        run(py, || {
            Ok(Self(attention::Attention {
                tokens: [sides.0.tokens()?, sides.1.tokens()?],
                window,
                bottom_right,
                scale,
                mask: settings.mask.map(|mask| mask.0),
                bias: settings.bias.map(|bias| bias.0),
                bias_is_scaled,
                slopes: settings.slopes,
                dropout: settings.draw.map(|draw| draw.mask(probability)),
                accumulate: settings.accumulate.parse()?,
            }))
        })
    }

    /// The result, and the totals that `backward` takes.
    fn forward(&self, py: Python<'_>, qkv: [Tensor; 3]) -> PyResult<(Tensor, Tensor)> {
        let qkv = qkv.each_ref().map(|each| &each.0);
        run(py, || self.0.forward(qkv).map(|(y, totals)| (Tensor(y), Tensor(totals))))
    }

    fn backward(
        &self,
        py: Python<'_>,
        qkv: [Tensor; 3],
        saved: (Tensor, Tensor),
        dy: Tensor,
        wants_bias: bool,
    ) -> PyResult<([Tensor; 3], Option<Tensor>)> {
        let (qkv, saved) = (qkv.each_ref().map(|each| &each.0), (&saved.0.0, &saved.1.0));
        let (gradients, dbias) = run(py, || self.0.backward(qkv, saved, &dy.0, wants_bias))?;
        Ok((gradients.map(Tensor), dbias.map(Tensor)))
    }
}
