//! What each format and scaling scheme makes of a row of values.

use samebits_core::{Encoding, Tiling, e8m0_value};
use samebits_engine::{
    Block, CastOptions, DType, Device, Format, Overflow, Result, ScaleRule, Scheme, Tensor, cast,
    decode, dequantize, quantize,
};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::pasted;

#[derive(Clone, Copy)]
enum Scaling {
    None(Overflow),
    By(Block, ScaleRule),
}

const SCALINGS: [(&str, Scaling); 7] = [
    ("No scale", Scaling::None(Overflow::Saturate)),
    ("No scale, unclamped", Scaling::None(Overflow::Nonsaturating)),
    ("Tensor, f32", Scaling::By(Block::Tensor, ScaleRule::F32)),
    ("Tensor, pow2", Scaling::By(Block::Tensor, ScaleRule::Pow2)),
    ("1x128, f32", Scaling::By(Block::Tile(1, 128), ScaleRule::F32)),
    ("MXFP8, e8m0-ceil", Scaling::By(Block::Tile(1, 32), ScaleRule::E8m0Ceil)),
    ("MXFP8, e8m0-floor", Scaling::By(Block::Tile(1, 32), ScaleRule::E8m0Floor)),
];

/// For each value: its code, its scale, and the value that those stand for.
struct Rounded {
    codes: Vec<u8>,
    scales: Vec<f32>,
    results: Vec<f32>,
}

fn round(x: &Tensor, format: Format, scaling: Scaling) -> Result<Rounded> {
    let len = x.shape()[0];
    let (codes, scales, results) = match scaling {
        Scaling::None(overflow) => {
            let codes = cast(x, format, &CastOptions::default().overflow(overflow))?;
            let results = decode(&codes, DType::F32, &CastOptions::default())?;
            (codes, vec![1.0; len], results)
        }
        Scaling::By(block, rule) => {
            let quantized = quantize(x, Scheme::new(format, block, rule))?;
            let grid: Vec<f32> = match rule.scale_dtype() {
                DType::U8 => quantized.scale().to_vec()?.into_iter().map(e8m0_value).collect(),
                _ => quantized.scale().to_vec()?,
            };
            let width = Tiling::new(block, 1, len)?.block_cols;
            let scales = (0..len).map(|index| grid[index / width]).collect();
            (quantized.codes().clone(), scales, dequantize(&quantized, DType::F32)?)
        }
    };
    Ok(Rounded { codes: codes.to_vec()?, scales, results: results.to_vec()? })
}

/// Numbers go as text, since JSON has no infinity, NaN or -0.
fn text(value: f32) -> String {
    let text = format!("{value:?}");
    text.strip_suffix(".0").unwrap_or(&text).into()
}

/// The error of `results`, relative in the 2-norm. Infinities and NaN that stay so add none.
fn error(values: &[f32], results: &[f32]) -> String {
    let (mut error, mut norm) = (0.0, 0.0);
    for (&value, &result) in values.iter().zip(results) {
        if value.is_finite() && result.is_finite() {
            error += (f64::from(result) - f64::from(value)).powi(2);
            norm += f64::from(value).powi(2);
        } else if text(value) != text(result) {
            return format!("→ {}", text(result));
        }
    }
    match 100.0 * (error / norm).sqrt() {
        _ if error == 0.0 => "exact".into(),
        ..0.01 => "<0.01%".into(),
        percent => format!("{percent:.2}%"),
    }
}

fn describe(values: &[f32], format: Format, Rounded { codes, scales, results }: &Rounded) -> Value {
    let encoding = Encoding::of_format(format);
    let rows = (0..values.len()).map(|index| {
        let bits = format!("{:08b}", codes[index]);
        let fraction = bits.len() - encoding.fraction_bits as usize;
        json!({
            "code": format!("0x{:02X}", codes[index]),
            "fields": [&bits[..1], &bits[1..fraction], &bits[fraction..]],
            "decoded": text(encoding.decode(codes[index].into()) as f32),
            "scale": text(scales[index]),
            "result": text(results[index]),
            "error": error(&values[index..=index], &results[index..=index]),
        })
    });
    json!({ "error": error(values, results), "rows": rows.collect::<Vec<_>>() })
}

/// The values in `input`, what could not be read, and a cell for each scheme and format.
#[wasm_bindgen]
pub fn explore(input: &str) -> Result<String, JsError> {
    let pasted::Pasted { values, problems } = pasted::read(input);
    let x = Device::open("reference")?.tensor(&values, &[values.len()])?;
    let mut schemes = Vec::new();
    for (name, scaling) in SCALINGS {
        let cell = |&format| Ok(describe(&values, format, &round(&x, format, scaling)?));
        let cells = Format::ALL.iter().map(cell).collect::<Result<Vec<_>>>()?;
        schemes.push(json!({ "name": name, "cells": cells }));
    }
    let formats: Vec<_> = Format::ALL.iter().map(Format::to_string).collect();
    let values: Vec<_> = values.into_iter().map(text).collect();
    Ok(json!({ "values": values, "problems": problems, "formats": formats, "schemes": schemes })
        .to_string())
}
