//! Casts and quantizers with planted faults. They search a table, and share nothing with the checker's models.

use samebits::{Block, DType, Format, ScaleRule};
use samebits_conformance::case::Case;
use samebits_core::Tiling;
use samebits_engine::file::{HostTensor, Tensors};

use self::Fault::*;
use super::{Mutant, assert_caught, bf16, floats, verdict};
use crate::common::{fp8_value, option};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    TiesAway,
    TiesDown,
    Truncating,
    ViaHalf,
    ViaBf16,
    IgnoresLowBits,
    Flushing,
    NoClamp,
    ClampAt240,
    NanIsLargest,
    NoNegativeZero,
    NoCarry,
    OneBadBinade,
    LastUnwritten,
    ExponentPlusOne,
    OtherRule,
    NoAbs,
    SkipsLast,
    SkipsLane,
    Reciprocal,
    AmaxOver448,
    ScaleInBf16,
    GridTransposed,
    ZeroBlock,
    Epsilon,
    NanInAmax,
    FlushesInput,
    OnePercent,
}

static VALUES: std::sync::LazyLock<Vec<f32>> = std::sync::LazyLock::new(|| {
    (0..0x7F).map(|code| fp8_value(Format::E4m3, code) as f32).chain([480.0]).collect()
});

fn e4m3(fault: Option<Fault>, x: f32) -> u8 {
    let has = |it| fault == Some(it);
    if x.is_nan() {
        return 0x7F - u8::from(has(NanIsLargest));
    }
    let size = match x.abs() {
        it if has(ViaHalf) => half::f16::from_f32(it).to_f32(),
        it if has(ViaBf16) => bf16(it),
        it if has(IgnoresLowBits) => f32::from_bits(it.to_bits() & !0xFFFF),
        it => it,
    };
    let low = (VALUES.partition_point(|&it| it <= size) - 1).min(0x7E);
    let middle = (VALUES[low] + VALUES[low + 1]) / 2.0;
    let tie_goes_up = has(TiesAway) || (!has(TiesDown) && low % 2 == 1);
    let code = match low
        + usize::from(!has(Truncating) && (size > middle || (size == middle && tie_goes_up)))
    {
        it if has(Flushing) && it < 8 => 0,
        it if has(NoCarry) && it > low && it % 8 == 0 && it > 8 => it - 8,
        it if has(OneBadBinade) && (0x40..0x48).contains(&it) => it ^ 2,
        it if has(ClampAt240) => it.min(0x77),
        it => it.min(0x7E + usize::from(has(NoClamp))),
    };
    code as u8 | u8::from(x.is_sign_negative() && !(code == 0 && has(NoNegativeZero))) << 7
}

/// The multiplier, and the scale.
fn scale(fault: Option<Fault>, rule: ScaleRule, values: &[f32]) -> [f32; 2] {
    let has = |it| fault == Some(it);
    let seen = values[..values.len().saturating_sub(has(SkipsLast).into())].iter();
    let seen = seen.enumerate().filter(|it| !(has(SkipsLane) && it.0 == 21)).map(|it| it.1);
    let amax =
        match seen.map(|&x| if has(NoAbs) { x } else { x.abs() }).reduce(f32::max).unwrap_or(0.0) {
            it if it.is_nan() => 0.0,
            it if has(Epsilon) => it.max(1e-12),
            it => it.abs(),
        };
    if rule != ScaleRule::F32 {
        let rule = if has(OtherRule) { ScaleRule::E8m0Floor } else { rule };
        let byte =
            (rule.derive(Format::E4m3, amax).1 as u8 + u8::from(has(ExponentPlusOne))).min(254);
        let byte = if has(NanInAmax) && values.iter().any(|x| x.is_nan()) { 255 } else { byte };
        return [samebits_core::e8m0_multiplier(byte), byte.into()];
    }
    match rule.derive(Format::E4m3, amax).0 {
        _ if has(ZeroBlock) && amax == 0.0 => [f32::INFINITY, 0.0],
        it if has(Reciprocal) => [it, it],
        _ if has(AmaxOver448) && amax > 0.0 && amax.is_finite() => {
            [1.0 / (amax / 448.0), amax / 448.0]
        }
        it if has(ScaleInBf16) => [1.0 / bf16(1.0 / it), bf16(1.0 / it)],
        it if has(OnePercent) => [1.0 / (1.01 / it), 1.01 / it],
        it => [it, 1.0 / it],
    }
}

fn kernel(fault: Option<Fault>, case: &Case) -> Tensors {
    let (mut x, shape) = (floats(&case.tensors["x"]), &case.tensors["x"].shape);
    let mut results = Tensors::new();
    if case.op == "quantize" {
        let (rule, cols) =
            (option(case, "scale_rule", ScaleRule::F32), shape.last().copied().unwrap_or(1));
        let rows = shape.iter().rev().skip(1).product();
        let tiling = Tiling::new(option(case, "block", Block::Tensor), rows, cols).unwrap();
        let (mut members, block) =
            (vec![Vec::new(); tiling.blocks()], |at: usize| tiling.block_at(at / cols, at % cols));
        x.iter().enumerate().for_each(|(at, &it)| members[block(at)].push(it));
        let scales = Vec::from_iter(members.iter().map(|values| scale(fault, rule, values)));
        for (at, x) in x.iter_mut().enumerate() {
            *x *= if fault == Some(FlushesInput) && x.is_subnormal() {
                0.0
            } else {
                scales[block(at)][0]
            };
        }
        let [down, across] = tiling.grid();
        let stored = (0..scales.len()).map(|at| {
            scales[if fault == Some(GridTransposed) { at % down * across + at / down } else { at }]
                [1]
        });
        let stored = match rule.scale_dtype() {
            DType::U8 => {
                HostTensor::new(&Vec::from_iter(stored.map(|it| it as u8)), &tiling.grid())
            }
            _ => HostTensor::new(&Vec::from_iter(stored), &tiling.grid()),
        };
        results.insert("scale".into(), stored);
    }
    let mut codes = Vec::from_iter(x.into_iter().map(|x| e4m3(fault, x)));
    if fault == Some(LastUnwritten) && codes.len() % 4 > 0 {
        *codes.last_mut().unwrap() = 0;
    }
    results.insert("q".into(), HostTensor::new(&codes, shape));
    results
}

const MX: &str = "quantize block=1x32 scale_rule=e8m0-ceil multiple=32 max_size=256";
const ROWS: &str = "quantize block=row scale_rule=f32 max_size=300";

#[test]
fn planted_faults_are_caught_and_named() {
    let mutants = [
        Mutant(TiesAway, "cast", "rounds ties away from zero"),
        Mutant(TiesDown, "cast", "rounds ties toward zero"),
        Mutant(Truncating, "cast", "truncates"),
        Mutant(ViaHalf, "cast", "rounds twice: first to f16"),
        Mutant(ViaBf16, "cast", "rounds twice: first to bf16"),
        Mutant(IgnoresLowBits, "cast", "low 16 bits"),
        Mutant(Flushing, "cast", "flushes subnormals"),
        Mutant(NoClamp, "cast", "does not saturate"),
        Mutant(ClampAt240, "cast", "240 for the largest"),
        Mutant(NanIsLargest, "cast", "turns NaN into a number"),
        Mutant(NoNegativeZero, "cast", "gives +0"),
        Mutant(NoCarry, "cast", "loses the carry"),
        Mutant(LastUnwritten, "cast", "its place in the array"),
        Mutant(OneBadBinade, "cast", ""),
        Mutant(TiesAway, MX, "rounds ties away from zero"),
        Mutant(Flushing, MX, "flushes subnormals"),
        Mutant(Truncating, MX, "truncates"),
        Mutant(ViaBf16, MX, "rounds twice"),
        Mutant(NoClamp, MX, "does not saturate"),
        Mutant(ExponentPlusOne, MX, "off by one"),
        Mutant(OtherRule, MX, "e8m0-floor"),
        Mutant(NoAbs, MX, "without the absolute value"),
        Mutant(SkipsLast, MX, "last element"),
        Mutant(SkipsLane, MX, ""),
        Mutant(GridTransposed, MX, "transposed"),
        Mutant(NanInAmax, MX, "the scale NaN"),
        Mutant(FlushesInput, MX, "subnormals of f32"),
        Mutant(TiesAway, ROWS, "rounds ties away from zero"),
        Mutant(Reciprocal, ROWS, "stores the multiplier"),
        Mutant(ScaleInBf16, ROWS, "scale to bf16"),
        Mutant(ZeroBlock, ROWS, "block of zeros"),
        Mutant(Epsilon, ROWS, "epsilon"),
        Mutant(OnePercent, ROWS, ""),
    ];
    assert_caught(&mutants, kernel, |stated, case| {
        let mut own = stated.split(' ').filter_map(|pair| pair.split_once('=')).take(2);
        let is_plain = |(name, value): (&String, &String)| {
            ["block", "scale_rule"].contains(&name.as_str())
                || ["e4m3", "saturate"].contains(&value.as_str())
        };
        case.tensors.len() == 1
            && case.options.iter().all(is_plain)
            && own.all(|(name, it)| case.options[name] == it)
    });
}

#[test]
fn a_verdict_has_the_smallest_input_and_the_ranges_that_nothing_explains() {
    let text = |fault| verdict("cast", &|case| kernel(Some(fault), case)).to_string();
    let ties = text(TiesAway);
    assert!(
        ties.ends_with(
            "0.0009765625 (0x3A800000)\n    expected 0 (0x00)\n    found    0.001953125 (0x01)"
        ),
        "{ties}"
    );
    assert!(
        text(OneBadBinade)
            .contains("\n    1.9375 to 2.125 gives 2.5 (0x42), and should give 2 (0x40)\n")
    );
    assert!(text(NoClamp).contains("it gives the results of: ml_dtypes; JAX; ONNX saturate=0\n"));
    let [jax, torch] = ["JAX", "pytorch"]
        .map(|it| verdict(&format!("cast convention={it}"), &|case| kernel(Some(NoClamp), case)));
    assert!(jax.passed && !torch.passed);
    let other = verdict(ROWS, &|case| kernel(Some(AmaxOver448), case));
    assert!(other.to_string().contains("takes amax / M"), "{other}");
}

#[test]
#[ignore = "a long sweep"]
fn a_sweep_finds_one_wrong_input_among_all() {
    let odd = 0x4049_0FDB_u32.to_le_bytes();
    let kernel = |case: &Case| {
        let mut results = super::ours(case);
        let found = case.tensors["x"].bytes.as_chunks().0.iter().position(|&it| it == odd);
        found.into_iter().for_each(|at| results.get_mut("q").unwrap().bytes[at] += 1);
        results
    };
    assert!(verdict("cast", &kernel).passed);
    let text = verdict("cast exhaustive=true", &kernel).to_string();
    assert!(text.contains("FAILED; 1 of 4295") && text.contains("3.1415927 gives 3.5"), "{text}");
}
