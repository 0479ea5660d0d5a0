//! Conversions, and the kernels that are no ops of PyTorch.

use samebits_core::op::FLOATS;
use samebits_engine::graph::Pointwise;
use samebits_engine::{DType, Result, Tensor, convert, sharing};

use super::call::Call;
use super::pointwise::each;
use super::{Op, Outcome};

/// A float becomes a narrow integer by way of i32, so it wraps there as in PyTorch.
fn converted(call: &Call<'_>) -> Outcome {
    let (Ok(x), Some(to)) = (call.lent("self"), call.dtype("dtype")) else { return Ok(None) };
    let is_ours = FLOATS.contains(&to) || FLOATS.contains(&x.dtype()) && to.is_integer();
    if !is_ours
        || to == x.dtype()
        || ["device", "layout", "memory_format"].iter().any(|it| call.has(it))
        || call.flag("pin_memory")
    {
        return Ok(None);
    }
    Ok(Some(vec![if to.is_integer() || x.dtype().is_integer() {
        let via =
            if to.is_integer() && to.size() < 4 && to != DType::Bool { DType::I32 } else { to };
        each(call, ["self"], |[x]| Ok(x.to(via).to(to)))?
    } else {
        let order = sharing::memory_order(x);
        convert(&call.tensor("self")?.permute(&order)?, to)?.permute(&sharing::inverse(&order))?
    }]))
}

/// One number for each element of `self`, whose row-major position is the counter.
fn draw(call: &Call<'_>) -> Result<Vec<Tensor>> {
    const DIGITS: u8 = 64;
    const ROW: usize = (DIGITS as usize).pow(2);
    let (like, function) = (call.lent("self")?, call.text("function").parse::<Pointwise>()?);
    let (len, key) = match *call.integers("key") {
        [key] => (like.len(), key.into()),
        _ => (like.len(), call.tensor("key")?.into()),
    };
    let starts = Vec::from_iter((0..len as i64).step_by(ROW));
    // A GPU is sent two digits' values, and not a row's.
    let digits = call.device.tensor(&Vec::from_iter(0..DIGITS), &[DIGITS.into()])?.to(DType::I64);
    let offsets = (digits.reshape(&[DIGITS.into(), 1]) * i64::from(DIGITS) + digits).eval()?;
    let positions = call.device.tensor(&starts, &[starts.len(), 1])?
        + sharing::leading(&offsets, &[len.min(ROW)])?;
    let rows = function.of(vec![key, positions]).eval()?;
    Ok(vec![sharing::leading(&rows, like.shape())?])
}

fn scatter_add(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let (x, index, source) = (call.tensor("self")?, call.tensor("index")?, call.tensor("source")?);
    let axis = call.axes("dim", x.shape().len())?.first().copied().unwrap_or(0);
    let sums = x.scatter_add(axis, index, source).eval()?;
    // A bad index is the error of a later call, and only a result that stays on a GPU is sure of one.
    if !call.flag("is_queued") {
        call.device.synchronize()?;
    }
    Ok(vec![sums])
}

pub fn ops() -> Vec<Op> {
    let arguments = "self dtype layout? device? pin_memory? non_blocking? memory_format?".into();
    vec![
        Op { name: "_to_copy", arguments, run: Box::new(converted) },
        Op::of_floats("samebits::draw", "self function key", draw),
        Op::of_floats("samebits::scatter_add", "self dim index source is_queued", scatter_add),
        Op::of_floats("samebits::order_key", "self", |call| {
            Ok(vec![each(call, ["self"], |[x]| Ok(Pointwise::OrderKey.of(vec![x.clone()])))?])
        }),
    ]
}
