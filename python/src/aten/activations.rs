//! Activations, each beside its gradient.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use samebits_engine::{Error, Expr, Result};

use super::Op;
use super::call::Call;
use super::pointwise::{op, sign};

const CUBIC: f64 = 0.044_715;

fn sigmoid(x: &Expr) -> Expr {
    1.0 / ((-x).exp() + 1.0)
}

fn softplus(x: &Expr) -> Expr {
    x.exp().log1p()
}

/// The share of x that GELU lets through, and its slope.
fn gelu_gate(x: &Expr, call: &Call<'_>) -> Result<[Expr; 2]> {
    match call.text("approximate") {
        "none" => Ok([
            ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5,
            (x * x * -0.5).exp() * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0),
        ]),
        // (1 + tanh z) / 2 is σ(2z).
        "tanh" => {
            let (linear, square) = (FRAC_2_SQRT_PI * SQRT_2, x * x);
            let gate = sigmoid(&(x * (&square * (linear * CUBIC) + linear)));
            let slope = &gate * (1.0 - &gate) * (square * (3.0 * linear * CUBIC) + linear);
            Ok([gate, slope])
        }
        other => {
            Err(Error::Option(format!("gelu: approximate is {other:?}; expected none or tanh")))
        }
    }
}

fn is_inside(x: &Expr, low: f64, high: f64) -> Expr {
    !(x.less_equal(low) | x.greater_equal(high))
}

fn hard_sigmoid(x: &Expr) -> Expr {
    (x + 3.0).maximum(0.0).minimum(6.0)
}

fn elu_options(call: &Call<'_>) -> Result<[f64; 3]> {
    Ok([call.float("alpha")?, call.float("scale")?, call.float("input_scale")?])
}

#[rustfmt::skip]
pub fn ops() -> Vec<Op> {
    const GRADIENT: &str = "grad_output self";
    vec![
        op("sigmoid", "self", "", |[x], _| Ok(sigmoid(x))),
        op("sigmoid_backward", "grad_output output", "", |[dy, y], _| Ok(dy * (1.0 - y) * y)),
        op("tanh_backward", "grad_output output", "", |[dy, y], _| Ok(dy * (1.0 - y * y))),
        op("logit", "self", "eps?", |[x], call| {
            let p = call.number("eps").map_or(x.clone(), |eps| x.less(eps).select(eps, x.minimum(1.0 - eps)));
            Ok((&p / (1.0 - &p)).log())
        }),
        op("logit_backward", GRADIENT, "eps?", |[dy, x], call| {
            let (eps, outside) = call.number("eps").map_or((0.0, f64::NAN), |eps| (eps, 0.0));
            Ok((x.less(eps) | x.greater(1.0 - eps)).select(outside, dy / (x * (1.0 - x))))
        }),
        op("relu", "self", "", |[x], _| Ok(x.maximum(0.0))),
        op("threshold", "self", "threshold value", |[x], call| Ok(x.less_equal(call.float("threshold")?).select(call.float("value")?, x))),
        op("threshold_backward", GRADIENT, "threshold", |[dy, x], call| Ok(x.less_equal(call.float("threshold")?).select(0.0, dy))),
        op("leaky_relu", "self", "negative_slope", |[x], call| Ok(x.greater(0.0).select(x, x * call.float("negative_slope")?))),
        op("leaky_relu_backward", GRADIENT, "negative_slope self_is_result", |[dy, x], call| {
            let slope = call.float("negative_slope")?;
            let unknown = || Error::Option("leaky_relu: in place, a negative slope has no gradient".into());
            (slope >= 0.0 || !call.flag("self_is_result")).then(|| x.greater(0.0).select(dy, dy * slope)).ok_or_else(unknown)
        }),
        op("_prelu_kernel", "self weight", "", |[x, slope], _| Ok(x.greater(0.0).select(x, x * slope))),
        op("silu", "self", "", |[x], _| Ok(x / ((-x).exp() + 1.0))),
        op("silu_backward", GRADIENT, "", |[dy, x], _| {
            let gate = sigmoid(x);
            Ok(dy * &gate * (x * (1.0 - &gate) + 1.0))
        }),
        op("gelu", "self", "approximate", |[x], call| gelu_gate(x, call).map(|[gate, _]| x * gate)),
        op("gelu_backward", GRADIENT, "approximate", |[dy, x], call| gelu_gate(x, call).map(|[gate, slope]| dy * (gate + x * slope))),
        op("mish", "self", "", |[x], _| Ok(x * softplus(x).tanh())),
        op("mish_backward", GRADIENT, "", |[dy, x], _| {
            let gate = softplus(x).tanh();
            Ok(dy * (&gate + x * sigmoid(x) * (1.0 - &gate * &gate)))
        }),
        op("softplus", "self", "beta threshold", |[x], call| {
            let (scaled, beta) = (x * call.float("beta")?, call.float("beta")?);
            Ok(scaled.greater(call.float("threshold")?).select(x, softplus(&scaled) / beta))
        }),
        op("softplus_backward", GRADIENT, "beta threshold", |[dy, x], call| {
            let scaled = x * call.float("beta")?;
            Ok(scaled.greater(call.float("threshold")?).select(dy, dy * sigmoid(&scaled)))
        }),
        op("elu", "self", "alpha scale input_scale", |[x], call| {
            let [alpha, scale, input_scale] = elu_options(call)?;
            Ok(x.greater(0.0).select(x * scale, (x * input_scale).expm1() * (alpha * scale)))
        }),
        op("elu_backward", "grad_output self_or_result", "alpha scale input_scale is_result", |[dy, x], call| {
            let [alpha, scale, input_scale] = elu_options(call)?;
            let slope = if call.flag("is_result") { x + alpha * scale } else { (x * input_scale).exp() * (alpha * scale) };
            Ok(dy * x.greater(0.0).select(scale, slope * input_scale))
        }),
        op("celu", "self", "alpha", |[x], call| {
            let alpha = call.float("alpha")?;
            Ok(x.greater(0.0).select(x, (x / alpha).expm1() * alpha))
        }),
        op("hardtanh", "self", "min_val max_val", |[x], call| Ok(x.maximum(call.float("min_val")?).minimum(call.float("max_val")?))),
        op("hardtanh_backward", GRADIENT, "min_val max_val", |[dy, x], call| {
            Ok(is_inside(x, call.float("min_val")?, call.float("max_val")?).select(dy, 0.0))
        }),
        op("hardsigmoid", "self", "", |[x], _| Ok(hard_sigmoid(x) / 6.0)),
        op("hardsigmoid_backward", GRADIENT, "", |[dy, x], _| Ok(is_inside(x, -3.0, 3.0).select(dy / 6.0, 0.0))),
        op("hardswish", "self", "", |[x], _| Ok(x * hard_sigmoid(x) / 6.0)),
        op("hardswish_backward", GRADIENT, "", |[dy, x], _| {
            Ok(is_inside(x, -3.0, 3.0).select(dy * (x / 3.0 + 0.5), x.less(0.0).select(0.0, dy)))
        }),
        op("hardshrink", "self", "lambd", |[x], call| Ok(x.abs().less_equal(call.float("lambd")?).select(0.0, x))),
        op("hardshrink_backward", "grad_out self", "lambd", |[dy, x], call| Ok(x.abs().less_equal(call.float("lambd")?).select(0.0, dy))),
        op("softshrink", "self", "lambd", |[x], call| {
            let lambda = call.float("lambd")?;
            Ok(x.abs().less_equal(lambda).select(0.0, x - sign(x) * lambda))
        }),
        op("softshrink_backward", GRADIENT, "lambd", |[dy, x], call| Ok(x.abs().less_equal(call.float("lambd")?).select(0.0, dy))),
        op("native_dropout_backward", "grad_output mask", "scale", |[dy, kept], call| Ok(dy * kept * call.float("scale")?)),
    ]
}
