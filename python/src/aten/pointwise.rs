//! Elementwise arithmetic. Operands are widened to f32, and the result is rounded once to their type.

use std::f64::consts::{LN_2, LOG2_E, PI};

use samebits_core::op::FLOATS;
use samebits_engine::{DType, Error, Expr, Result, Tensor, sharing};

use super::call::{Argument, Call, widened};
use super::{Op, Outcome};

pub type Formula<const N: usize> = fn([&Expr; N], &Call<'_>) -> Result<Expr>;

/// The ops that give floats for integers. PyTorch computes the others on integers itself.
const ALWAYS_FLOAT: &str = "div reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin \
    acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv sigmoid logit sinc xlogy copysign \
    deg2rad rad2deg ldexp";

/// `operands` decide the result's type and shape. `options` are numbers or text for the formula to read.
pub fn op<const N: usize>(
    name: &'static str,
    operands: &'static str,
    options: &str,
    formula: Formula<N>,
) -> Op {
    let mut names = operands.split(' ').map(|name| name.trim_end_matches('?'));
    let names: [_; N] = std::array::from_fn(|_| names.next().unwrap_or_default());
    let is_float = ALWAYS_FLOAT.split(' ').any(|listed| listed == name);
    let run = move |call: &Call<'_>| -> Outcome {
        let of_integers = (is_float && !call.has("rounding_mode")).then_some(call.default_type);
        let dtype = call.promoted(&names).or(of_integers).filter(|dtype| FLOATS.contains(dtype));
        let rounded = |dtype| each(call, names, |operands| Ok(formula(operands, call)?.to(dtype)));
        dtype.map(|dtype| Ok(vec![rounded(dtype)?])).transpose()
    };
    Op { name, arguments: format!("{operands} {options}").trim_end().into(), run: Box::new(run) }
}

/// Evaluates a formula in the memory order of its largest operand, which the result then has, as in PyTorch.
pub fn each<const N: usize>(
    call: &Call<'_>,
    names: [&str; N],
    formula: impl FnOnce([&Expr; N]) -> Result<Expr>,
) -> Result<Tensor> {
    let tensors = names.iter().filter_map(|name| call.lent(name).ok());
    let rank = tensors.clone().map(|tensor| tensor.shape().len()).max().unwrap_or(0);
    let with_rank = |tensor: &Tensor| {
        tensor.broadcast_to(&[&vec![1; rank - tensor.shape().len()], tensor.shape()].concat())
    };
    let distinct =
        |tensor: &&Tensor| sharing::span(tensor.shape(), tensor.strides()).min(tensor.len());
    let order = tensors.rev().max_by_key(distinct).map(with_rank).transpose()?;
    let order = order.as_ref().map(sharing::memory_order).filter(|order| !order.is_sorted());
    let mut operands = Vec::with_capacity(N);
    for name in names {
        operands.push(match (call.get(name), &order) {
            (Argument::Tensor(_), None) => widened(&call.tensor(name)?)?,
            (Argument::Tensor(_), Some(order)) => {
                widened(&with_rank(&call.tensor(name)?)?.permute(order)?)?
            }
            // An expression needs one tensor, to know its device.
            _ if operands.is_empty() && names.iter().all(|name| call.lent(name).is_err()) => {
                call.device.tensor(&[call.float(name)? as f32], &[])?.into()
            }
            _ => Expr::from(call.number(name).unwrap_or(f64::NAN)).to(DType::F32),
        });
    }
    let result = formula(std::array::from_fn(|at| &operands[at]))?.eval()?;
    order.map_or(Ok(result.clone()), |order| result.permute(&sharing::inverse(&order)))
}

/// `x` times an option, unless that is 1.
fn times(x: &Expr, call: &Call<'_>, option: &str) -> Expr {
    call.number(option).filter(|&factor| factor != 1.0).map_or(x.clone(), |factor| x * factor)
}

pub fn is_nan(x: &Expr) -> Expr {
    x.not_equal(x)
}

/// Whether a remainder has the other sign than its divisor.
fn is_across(rest: &Expr, divisor: &Expr) -> Expr {
    rest.not_equal(0.0) & (rest.less(0.0) ^ divisor.less(0.0))
}

/// As Python's `//`.
fn floor_divided(a: &Expr, b: &Expr) -> Expr {
    let rest = a.fmod(b);
    let quotient = ((a - &rest) / b - is_across(&rest, b).to(DType::F32)).round();
    let signed = quotient.equal(0.0).select(quotient.copysign(a / b), &quotient);
    b.equal(0.0).select(a / b, signed)
}

/// The exponents that models use most are a step or two.
fn power(x: &Expr, y: &Expr, call: &Call<'_>) -> Expr {
    match call.number("exponent") {
        Some(1.0) => x * 1.0,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => 1.0 / x.sqrt(),
        Some(-1.0) => 1.0 / x,
        Some(-2.0) => 1.0 / (x * x),
        _ => x.pow(y),
    }
}

fn clamped(x: &Expr, [min, max]: [&Expr; 2], call: &Call<'_>) -> Result<Expr> {
    match (call.has("min"), call.has("max")) {
        (true, true) => Ok(x.maximum(min).minimum(max)),
        (true, false) => Ok(x.maximum(min)),
        (false, true) => Ok(x.minimum(max)),
        _ => Err(Error::Option("clamp: at least one of min and max must be given".into())),
    }
}

/// The larger plus `more` of their distance. Equal infinities have no distance.
fn log_of_sum(a: &Expr, b: &Expr, more: impl Fn(Expr) -> Expr) -> Expr {
    a.maximum(b) + more(a.equal(b).select(0.0, -(a - b).abs()))
}

fn finite(x: &Expr, call: &Call<'_>) -> Result<Expr> {
    let largest = match call.lent("self")?.dtype() {
        DType::Bf16 => samebits_engine::bf16::MAX.to_f64(),
        DType::F16 => samebits_engine::f16::MAX.to_f64(),
        _ => f32::MAX.into(),
    };
    let [nan, high, low] = [("nan", 0.0), ("posinf", largest), ("neginf", -largest)]
        .map(|(name, default)| call.number(name).unwrap_or(default));
    let bounded = x.equal(f32::INFINITY).select(high, x.equal(f32::NEG_INFINITY).select(low, x));
    Ok(is_nan(x).select(nan, bounded))
}

macro_rules! methods {
    ($operands:literal, $pattern:tt => $call:tt: $($name:ident)+) => {
        [$(op(stringify!($name), $operands, "", |$pattern, _| Ok(Expr::$name $call))),+]
    };
}

#[rustfmt::skip]
pub fn ops() -> Vec<Op> {
    let unary = methods!("self", [x] => (x): abs sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos
        sinh cosh tanh asinh acosh atanh erf erfc erfinv floor trunc);
    let binary = methods!("self other", [a, b] => (a, b): maximum minimum atan2 hypot fmod copysign);
    let composed = [
        op("add", "self other", "alpha?", |[a, b], call| Ok(a + times(b, call, "alpha"))),
        op("sub", "self other", "alpha?", |[a, b], call| Ok(a - times(b, call, "alpha"))),
        op("rsub", "self other", "alpha?", |[a, b], call| Ok(b - times(a, call, "alpha"))),
        op("mul", "self other", "", |[a, b], _| Ok(a * b)),
        op("div", "self other", "rounding_mode?", |[a, b], call| match call.text("rounding_mode") {
            "" => Ok(a / b),
            "trunc" => Ok((a / b).trunc()),
            "floor" => Ok(floor_divided(a, b)),
            other => Err(Error::Option(format!("div: rounding_mode is {other:?}; expected trunc or floor"))),
        }),
        op("floor_divide", "self other", "", |[a, b], _| Ok(floor_divided(a, b))),
        op("remainder", "self other", "", |[a, b], _| {
            let rest = a.fmod(b);
            Ok(is_across(&rest, b).select(&rest + b, &rest))
        }),
        op("neg", "self", "", |[x], _| Ok(-x)),
        op("reciprocal", "self", "", |[x], _| Ok(1.0 / x)),
        op("rsqrt", "self", "", |[x], _| Ok(1.0 / x.sqrt())),
        op("pow", "self exponent", "", |[x, y], call| Ok(power(x, y, call))),
        op("ldexp", "self other", "", |[x, y], _| Ok(x * (y * 0.5).floor().exp2() * (y - (y * 0.5).floor()).exp2())),
        op("addcmul", "self tensor1 tensor2", "value?", |[x, a, b], call| Ok(x + times(a, call, "value") * b)),
        op("addcdiv", "self tensor1 tensor2", "value?", |[x, a, b], call| Ok(x + times(a, call, "value") / b)),
        // The steps of PyTorch's Adam, each rounded as it is there, in two passes over memory.
        op("samebits::second_moment", "self gradient beta share", "", |[mean, g, beta, share], _| Ok(mean * beta + g * share * g)),
        op("samebits::adam_step", "self first second decay correction eps rate", "", |[weight, first, second, decay, correction, eps, rate], _| {
            Ok(weight * decay + first * rate / (second.sqrt() / correction + eps))
        }),
        op("lerp", "self end weight", "", |[a, b, weight], call| {
            let (from_start, from_end) = (a + weight * (b - a), b - (b - a) * (1.0 - weight));
            Ok(match call.number("weight") {
                Some(number) => if (number as f32).abs() < 0.5 { from_start } else { from_end },
                None => weight.abs().less(0.5).select(from_start, from_end),
            })
        }),
        op("clamp", "self min? max?", "", |[x, min, max], call| clamped(x, [min, max], call)),
        op("clamp_min", "self min", "", |[x, min], _| Ok(x.maximum(min))),
        op("clamp_max", "self max", "", |[x, max], _| Ok(x.minimum(max))),
        op("fmax", "self other", "", |[a, b], _| Ok(is_nan(a).select(b, is_nan(b).select(a, a.maximum(b))))),
        op("fmin", "self other", "", |[a, b], _| Ok(is_nan(a).select(b, is_nan(b).select(a, a.minimum(b))))),
        op("ceil", "self", "", |[x], _| Ok(-(-x).floor())),
        op("frac", "self", "", |[x], _| Ok(x - x.trunc())),
        op("round", "self", "decimals?", |[x], call| {
            let decimals = call.number("decimals").unwrap_or(0.0);
            let unit = samebits_engine::math::power(10.0, decimals.abs() as u64);
            Ok(if decimals < 0.0 { (x / unit).round() * unit } else { (x * unit).round() / unit })
        }),
        op("sign", "self", "", |[x], _| Ok(sign(x))),
        op("sgn", "self", "", |[x], _| Ok(sign(x))),
        op("heaviside", "self values", "", |[x, at_zero], _| Ok(x.equal(0.0).select(at_zero, x.greater(0.0).to(DType::F32)))),
        op("nan_to_num", "self", "nan? posinf? neginf?", |[x], call| finite(x, call)),
        op("atan", "self", "", |[x], _| Ok(x.atan2(1.0))),
        op("sinc", "self", "", |[x], _| Ok(x.equal(0.0).select(1.0, (x * PI).sin() / (x * PI)))),
        op("deg2rad", "self", "", |[x], _| Ok(x * (PI / 180.0))),
        op("rad2deg", "self", "", |[x], _| Ok(x * (180.0 / PI))),
        op("xlogy", "self other", "", |[x, y], _| Ok((x.equal(0.0) & !is_nan(y)).select(0.0, x * y.log()))),
        op("logaddexp", "self other", "", |[a, b], _| Ok(log_of_sum(a, b, |gap| gap.exp().log1p()))),
        op("logaddexp2", "self other", "", |[a, b], _| Ok(log_of_sum(a, b, |gap| (gap * LN_2).exp().log1p() * LOG2_E))),
    ];
    unary.into_iter().chain(binary).chain(composed).collect()
}

pub fn sign(x: &Expr) -> Expr {
    x.greater(0.0).to(DType::F32) - x.less(0.0).to(DType::F32)
}
