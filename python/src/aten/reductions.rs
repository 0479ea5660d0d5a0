//! Sums and extremes over axes, softmax and LayerNorm.

use samebits_core::ensure;
use samebits_core::op::{FLOATS, product};
use samebits_engine::ops::layers::norm::{NormRule, Normalization, bias_gradient};
use samebits_engine::{DType, Expr, Result, Tensor, convert};

use super::call::{Call, rounded, widened};
use super::{Op, Outcome};

/// `shape` with these axes at length 1.
fn kept(shape: &[usize], axes: &[usize]) -> Vec<usize> {
    shape
        .iter()
        .enumerate()
        .map(|(axis, &len)| if axes.contains(&axis) { 1 } else { len })
        .collect()
}

fn reduction(
    name: &'static str,
    options: &str,
    reduce: fn(Expr, &[usize], &Call<'_>) -> Expr,
) -> Op {
    let run = move |call: &Call<'_>| -> Outcome {
        let Ok(lent) = call.lent("self") else { return Ok(None) };
        let dtype = call.dtype("dtype").unwrap_or(lent.dtype());
        if !FLOATS.contains(&dtype) {
            return Ok(None);
        }
        let (x, axes) = (call.tensor("self")?, call.axes("dim", lent.shape().len())?);
        let terms =
            if x.dtype() == dtype { widened(&x)? } else { widened(&x)?.to(dtype).to(DType::F32) };
        let total = reduce(terms, &axes, call).to(dtype).eval()?;
        Ok(Some(vec![if call.flag("keepdim") {
            total.reshape(&kept(x.shape(), &axes))?
        } else {
            total
        }]))
    };
    Op { name, arguments: format!("self {options}").trim_end().into(), run: Box::new(run) }
}

fn norm(x: Expr, axes: &[usize], call: &Call<'_>) -> Expr {
    match call.number("ord").or(call.number("p")).unwrap_or(2.0) {
        0.0 => x.not_equal(0.0).to(DType::F32).sum(axes),
        1.0 => x.abs().sum(axes),
        2.0 => (&x * &x).sum(axes).sqrt(),
        f64::INFINITY => x.abs().max(axes),
        f64::NEG_INFINITY => x.abs().min(axes),
        order => x.abs().pow(order).sum(axes).pow(1.0 / order),
    }
}

/// The axis of a softmax.
struct Line {
    axes: Vec<usize>,
    whole: Vec<usize>,
    /// With one value for each line.
    shape: Vec<usize>,
}

impl Line {
    fn of(x: &Tensor, call: &Call<'_>) -> Result<Self> {
        let axes = call.axes("dim", x.shape().len())?;
        Ok(Self { shape: kept(x.shape(), &axes), whole: x.shape().into(), axes })
    }

    fn sum(&self, terms: &Expr) -> Expr {
        terms.sum(&self.axes).reshape(&self.shape)
    }
}

/// `finish` gets x less its line's maximum, and that maximum.
fn softmax(call: &Call<'_>, finish: fn(Expr, &Expr, &Line) -> Expr) -> Result<Vec<Tensor>> {
    let x = call.tensor("self")?;
    let dtype = if call.flag("half_to_float") {
        DType::F32
    } else {
        call.dtype("dtype").unwrap_or(x.dtype())
    };
    if x.is_empty() {
        return rounded(&x.into(), dtype);
    }
    let (line, x) = (Line::of(&x, call)?, widened(&x)?);
    let max = x.max(&line.axes).reshape(&line.shape);
    rounded(&finish(x - &max, &max, &line), dtype)
}

fn probabilities(gaps: Expr, line: &Line) -> Expr {
    // So that it is computed once.
    let weights = gaps.exp().reshape(&line.whole);
    &weights / line.sum(&weights)
}

fn softmax_gradient(
    call: &Call<'_>,
    formula: fn(&Expr, &Expr, &Line) -> Expr,
) -> Result<Vec<Tensor>> {
    let (dy, y) = (call.tensor("grad_output")?, call.tensor("output")?);
    let dx = formula(&widened(&dy)?, &widened(&y)?, &Line::of(&y, call)?);
    rounded(&dx, call.dtype("input_dtype").unwrap_or(dy.dtype()))
}

/// A LayerNorm's input as rows, with its weight.
struct Rows {
    rule: NormRule,
    x: Tensor,
    gamma: Tensor,
    /// That of the input, and how many of its axes are not normalised.
    shape: Vec<usize>,
    leading: usize,
}

impl Rows {
    fn of(call: &Call<'_>) -> Result<Self> {
        let x = call.tensor("input")?;
        let (shape, normalized) = (x.shape().to_vec(), call.integers("normalized_shape"));
        let normalized = Vec::from_iter(normalized.iter().map(|&len| len as usize));
        ensure!(
            !normalized.is_empty() && shape.ends_with(&normalized),
            Shape,
            "layer_norm: the input is {shape:?}, and normalized_shape is {normalized:?}"
        );
        for (name, own) in
            ["weight", "bias"].into_iter().filter_map(|it| Some((it, call.lent(it).ok()?.shape())))
        {
            ensure!(
                own == normalized,
                Shape,
                "layer_norm: the {name} is {own:?}; expected {normalized:?}"
            );
        }
        let (leading, width) = (shape.len() - normalized.len(), product(&normalized));
        let ones = || call.device.tensor(&[1f32], &[])?.broadcast_to(&[width]);
        let gamma =
            call.optional("weight")?.map_or_else(ones, |weight| weight.reshape(&[width]))?;
        let eps = call.number("eps").unwrap_or(0.0);
        let rule =
            NormRule { normalization: Normalization::LayerNorm, eps, zero_centered_gamma: false };
        Ok(Self {
            rule,
            x: x.reshape(&[product(&shape[..leading]), width])?,
            gamma,
            shape,
            leading,
        })
    }
}

fn layer_norm(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let Rows { rule, x, gamma, shape, leading } = Rows::of(call)?;
    let beta = call.optional("bias")?.map(|bias| bias.reshape(gamma.shape())).transpose()?;
    let (y, saved) = rule.apply(&x, &gamma, beta.as_ref())?;
    let ((mean, factor), of_rows) =
        (saved.statistics(), kept(&shape, &Vec::from_iter(leading..shape.len())));
    let statistics = mean.into_iter().chain([factor]).map(|values| values.reshape(&of_rows));
    [y.reshape(&shape)].into_iter().chain(statistics).collect()
}

fn layer_norm_gradients(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let Rows { rule, x, gamma, shape, leading } = Rows::of(call)?;
    let statistic = |name| convert(&call.tensor(name)?.reshape(&x.shape()[..1])?, DType::F32);
    let dy = call.tensor("grad_out")?.reshape(x.shape())?;
    let [dx, dgamma] =
        rule.saved(&x, &gamma, [statistic("mean")?, statistic("rstd")?]).gradients(&dy)?;
    let like = |sums: Tensor, name| {
        convert(&sums, call.lent(name).map_or(x.dtype(), Tensor::dtype))?.reshape(&shape[leading..])
    };
    Ok(vec![dx.reshape(&shape)?, like(dgamma, "weight")?, like(bias_gradient(&dy)?, "bias")?])
}

#[rustfmt::skip]
pub fn ops() -> Vec<Op> {
    const SUMS: &str = "dim? keepdim? dtype?";
    const GRADIENT: &str = "grad_output output dim input_dtype";
    vec![
        reduction("sum", SUMS, |x, axes, _| x.sum(axes)),
        reduction("nansum", SUMS, |x, axes, _| x.equal(&x).select(&x, 0.0).sum(axes)),
        reduction("mean", SUMS, |x, axes, _| x.mean(axes)),
        reduction("amax", "dim keepdim", |x, axes, _| x.max(axes)),
        reduction("amin", "dim keepdim", |x, axes, _| x.min(axes)),
        reduction("max", "", |x, axes, _| x.max(axes)),
        reduction("min", "", |x, axes, _| x.min(axes)),
        reduction("norm", "p dim? keepdim? dtype?", norm),
        reduction("linalg_vector_norm", "ord dim keepdim dtype", norm),
        Op::of_floats("_softmax", "self dim half_to_float", |call| softmax(call, |gaps, _, line| probabilities(gaps, line))),
        Op::of_floats("_safe_softmax", "self dim dtype", |call| {
            softmax(call, |gaps, max, line| max.equal(f32::NEG_INFINITY).select(0.0, probabilities(gaps, line)))
        }),
        Op::of_floats("_log_softmax", "self dim half_to_float", |call| {
            softmax(call, |gaps, _, line| &gaps - line.sum(&gaps.exp()).log().reshape(&line.shape))
        }),
        Op::of_floats("_softmax_backward_data", GRADIENT, |call| {
            softmax_gradient(call, |dy, y, line| y * (dy - line.sum(&(dy * y))))
        }),
        Op::of_floats("_log_softmax_backward_data", GRADIENT, |call| {
            softmax_gradient(call, |dy, y, line| dy - y.exp() * line.sum(dy))
        }),
        Op::of_floats("native_layer_norm", "input normalized_shape weight bias eps", layer_norm),
        Op::of_floats("native_layer_norm_backward", "grad_out input normalized_shape mean rstd weight bias output_mask", layer_norm_gradients),
    ]
}
