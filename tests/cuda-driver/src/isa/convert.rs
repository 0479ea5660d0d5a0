//! `cvt`. The common conversions are one vectorised step; the rest pass exactly through f64.

use super::types::{for_any_integer, unsupported};
use super::{Decoder, Parsed, Type, moves};
use crate::machine::{Flow, Slot, Value};
use crate::numbers::{BF16, E4M3, E5M2, F16, F32, F64, Format, Rounding};
use crate::ptx::Action;

/// Evaluates `$body` with the format as a constant, so that its fields fold away.
macro_rules! for_format {
    ($format:expr, $name:ident in [$($known:ident),*], $body:expr) => {
        match $format {
            $($known => {
                const $name: Format = $known;
                $body;
                Ok(())
            })*
            _ => unsupported(),
        }
    };
}

const NEEDS_ROUNDING: &str = "this conversion needs a rounding modifier";

pub fn convert(d: &mut Decoder) -> Parsed {
    d.allows_wider = true;
    let (result, input) = (d.take_type()?, d.take_type()?);
    let from = d.source(1, input.bits())?;
    let operand = d.operand(0)?;
    let (to, has_high_word) = d.write_part(operand, result.bits())?;
    if [result, input].contains(&Type::Float(BF16)) || result == Type::Pair(BF16) {
        let is_f32_to_bf16 =
            input == Type::Float(F32) && matches!(result, Type::Float(_) | Type::Pair(_));
        d.needs_sm(if is_f32_to_bf16 || result == Type::Float(F32) { 80 } else { 90 })?;
    }
    match (result, input) {
        (Type::Pair(result), _) => to_pair(d, result, input, to, from),
        (Type::Float(result), Type::Float(input)) => between_floats(d, result, input, to, from),
        (Type::Float(result), _) => integer_to_float(d, result, input, to, from),
        (_, Type::Float(input)) => float_to_integer(d, result, input, to, from),
        _ => between_integers(d, result, input, to, from),
    }?;
    if has_high_word {
        moves::extend(d, to, result.is_signed());
    }
    Ok(())
}

fn between_integers(d: &mut Decoder, result: Type, input: Type, to: Slot, from: Slot) -> Parsed {
    if d.take("sat") {
        let bits = result.bits() - u32::from(result.is_signed());
        let (lowest, highest) = (-(i128::from(result.is_signed()) << bits), (1i128 << bits) - 1);
        let clamped = d.symbols.temporary();
        for_any_integer!(input, T, {
            d.emit1(clamped, from, move |a: T| i128::from(a).clamp(lowest, highest) as u64);
            Ok(())
        })?;
        return between_integers(d, result, Type::Unsigned(64), to, clamped);
    }
    for_any_integer!(
        input,
        T,
        for_any_integer!(result, R, {
            d.emit1(to, from, |a: T| R::from_raw(a.raw()));
            Ok(())
        })
    )
}

/// A step that stores a code of this format.
fn emit_code<T: Value>(
    d: &mut Decoder,
    format: Format,
    (to, from): (Slot, Slot),
    code: impl Fn(T) -> u64 + Send + Sync + 'static,
) -> Parsed {
    match format {
        F64 => d.emit1(to, from, code),
        F32 | F16 | BF16 => d.emit1(to, from, move |a| code(a) as u32),
        _ => return unsupported(),
    }
    Ok(())
}

fn integer_to_float(d: &mut Decoder, result: Format, input: Type, to: Slot, from: Slot) -> Parsed {
    let rounding = d.take_rounding("").ok_or(NEEDS_ROUNDING)?;
    if result == F32 && rounding == Rounding::NearestEven {
        return for_any_integer!(input, T, {
            d.emit1(to, from, |a: T| a as f32);
            Ok(())
        });
    }
    let (extended, is_signed) = (d.symbols.temporary(), input.is_signed());
    between_integers(d, Type::Unsigned(64), input, extended, from)?;
    emit_code(d, result, (to, extended), move |a: i64| {
        let negative = is_signed && a < 0;
        result.round(negative, if negative { a.unsigned_abs() } else { a as u64 }, 0, rounding)
    })
}

/// A slot that holds the input as an f64, rounded to a whole number if asked.
fn widened(d: &mut Decoder, input: Format, from: Slot, whole: Option<Rounding>) -> Parsed<Slot> {
    let wide = d.symbols.temporary();
    match input {
        F64 => d.emit1(wide, from, |a: u64| a),
        F32 => d.emit1(wide, from, |a: f32| f64::from(a)),
        _ => {
            for_format!(input, FORMAT in [F16, BF16], d.emit1(wide, from, |a| f64::from(FORMAT.widen(a))))?
        }
    }
    match whole {
        None => {}
        Some(Rounding::NearestEven) => d.emit1(wide, wide, f64::round_ties_even),
        Some(Rounding::TowardZero) => d.emit1(wide, wide, f64::trunc),
        Some(Rounding::Down) => d.emit1(wide, wide, f64::floor),
        Some(Rounding::Up) => d.emit1(wide, wide, f64::ceil),
    }
    Ok(wide)
}

fn float_to_integer(d: &mut Decoder, result: Type, input: Format, to: Slot, from: Slot) -> Parsed {
    let rounding = d.take_rounding("i").ok_or(NEEDS_ROUNDING)?;
    // These conversions always saturate.
    d.take("sat");
    let whole = widened(d, input, from, Some(rounding))?;
    let nan = u64::from(input == F64 || result.bits() == 64) << (result.bits() - 1);
    for_any_integer!(result, R, {
        d.emit1(to, whole, move |a: f64| if a.is_nan() { R::from_raw(nan) } else { a as R });
        Ok(())
    })
}

fn between_floats(d: &mut Decoder, result: Format, input: Format, to: Slot, from: Slot) -> Parsed {
    let whole = if result == input { d.take_rounding("i") } else { None };
    let is_exact =
        result.fraction_bits >= input.fraction_bits && result.exponent_bits >= input.exponent_bits;
    let rounding =
        if is_exact { Rounding::NearestEven } else { d.take_rounding("").ok_or(NEEDS_ROUNDING)? };
    let clamps = result != BF16 && d.take("sat");
    if !clamps && input == F32 && result.bits() == 16 && rounding == Rounding::NearestEven {
        let saturate = d.take("satfinite");
        return for_format!(result, FORMAT in [F16, BF16], d.emit1(to, from, move |a| FORMAT.narrow(a, saturate)));
    }
    if !clamps && result == F32 && input.bits() == 16 {
        return for_format!(input, FORMAT in [F16, BF16], d.emit1(to, from, |a| FORMAT.widen(a)));
    }
    let wide = widened(d, input, from, whole)?;
    if clamps {
        d.emit1(wide, wide, |a: f64| if a > 0.0 { a.min(1.0) } else { 0.0 });
    }
    emit_code(d, result, (to, wide), move |a| result.round_f64(a, rounding))
}

/// The first input goes to the upper half.
fn to_pair(d: &mut Decoder, result: Format, input: Type, to: Slot, from: Slot) -> Parsed {
    let is_fp8 = result.bits() == 8 || matches!(input, Type::Pair(format) if format.bits() == 8);
    d.needs_sm(if is_fp8 { 89 } else { 80 })?;
    if result.bits() == 16 && input == Type::Float(F32) && d.take("rz") {
        let (low, code) =
            (d.source(2, 32)?, move |a: f32| result.round_f64(a.into(), Rounding::TowardZero));
        d.emit2(to, from, low, move |high, low| (code(high) << 16 | code(low)) as u32);
        return Ok(());
    }
    d.require("rn")?;
    let saturate = input.bits() == 32 && d.take("satfinite");
    if result.bits() == 8 && !saturate {
        return Err("a conversion to FP8 needs .satfinite".into());
    }
    if is_fp8 {
        d.act(Action::Effect(Box::new(|issue| {
            issue.cluster.counts.cvt_fp8 += 1;
            Ok(Flow::Next)
        })))?;
    }
    match (result, input) {
        (_, Type::Float(F32)) => {
            let low = d.source(2, 32)?;
            for_format!(result, FORMAT in [F16, BF16, E4M3, E5M2], d.emit2(to, from, low, #[inline(always)] move |high, low| {
                FORMAT.narrow(high, saturate) << FORMAT.bits() | FORMAT.narrow(low, saturate)
            }))
        }
        (_, Type::Pair(F16)) => {
            for_format!(result, FORMAT in [E4M3, E5M2], d.emit1(to, from, #[inline(always)] |pair: u32| {
                FORMAT.narrow(F16.widen(pair >> 16), true) << 8 | FORMAT.narrow(F16.widen(pair), true)
            }))
        }
        (F16, Type::Pair(input)) => {
            for_format!(input, FORMAT in [E4M3, E5M2], d.emit1(to, from, #[inline(always)] |pair: u32| {
                F16.narrow(FORMAT.widen(pair >> 8), false) << 16 | F16.narrow(FORMAT.widen(pair), false)
            }))
        }
        _ => unsupported(),
    }
}
