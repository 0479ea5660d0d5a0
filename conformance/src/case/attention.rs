//! Attention, as a case names it. It gives the gradients too, if it gets `dy`.

use samebits_core::{DType, Result, ensure};
use samebits_engine::nn::{Generator, hosted};
use samebits_engine::ops::attention::{Attention, Real, Tokens};

use super::arguments::Arguments;
use super::ops::Outputs;

fn tokens(arguments: &Arguments<'_>, side: &str) -> Result<Tokens> {
    let format = arguments.choice_or_default("qkv_format")?;
    let padding = arguments.values(&format!("padding_{side}"), &[DType::U8, DType::Bool])?;
    let ends = arguments.values(&format!("cu_seqlens_{side}"), &[DType::I64])?;
    ensure!(
        padding.is_none() || ends.is_none(),
        Option,
        "attention takes padding_{side} or cu_seqlens_{side}, and not both"
    );
    let real = match ends {
        Some(ends) => Real::from_offsets(format, &ends, None)?,
        None => padding.map_or(Real::All, Real::Unpadded),
    };
    Ok(Tokens { format, real })
}

pub(super) fn attention(arguments: &Arguments<'_>) -> Result<Outputs> {
    let seed = arguments.number("seed", "a 64-bit number that is not negative")?.unwrap_or(0);
    let probability = arguments.number("probability", "a number")?;
    let attention = Attention {
        tokens: [tokens(arguments, "q")?, tokens(arguments, "k")?],
        window: [arguments.count("before")?, arguments.count("after")?],
        bottom_right: arguments.flag("bottom_right")? == Some(true),
        scale: arguments.number("scale", "a number")?,
        mask: arguments.optional_tensor("mask")?,
        bias: arguments.optional_tensor("bias")?,
        bias_is_scaled: arguments.flag("pre_scale_bias")? == Some(true),
        slopes: arguments.values("slopes", &[DType::F32])?,
        dropout: probability.map(|share| hosted::draw_mask(&mut Generator::new(seed), share)),
        accumulate: arguments.choice_or_default("accumulate")?,
    };
    let qkv = [&arguments.tensor("q")?, &arguments.tensor("k")?, &arguments.tensor("v")?];
    let (y, totals) = attention.forward(qkv)?;
    let Some(dy) = arguments.optional_tensor("dy")? else { return Ok(vec![("y", y)]) };
    let ([dq, dk, dv], dbias) = attention.backward(qkv, (&y, &totals), &dy, true)?;
    let dbias = dbias.map(|dbias| ("dbias", dbias));
    Ok([("y", y), ("dq", dq), ("dk", dk), ("dv", dv)].into_iter().chain(dbias).collect())
}
