//! The reference's casts against NVIDIA's header, ml_dtypes, the float8 and half crates, and a search.

use float8::{F8E4M3, F8E5M2};
use rayon::prelude::*;
use samebits::{CastOptions, DType, Device, Format, Overflow, bf16, cast, convert, decode, f16};
use samebits_engine::file::HostTensor;

use crate::common::{
    self, NearestCode, assert_same, cases_of, doubles, fp8_value, option, out_dtype, reference,
    run, stored,
};

fn cast_bits(device: &Device, bits: &[u32], format: Format, overflow: Overflow) -> Vec<u8> {
    let x =
        device.tensor_from_bytes(bytemuck::cast_slice(bits), DType::F32, &[bits.len()]).unwrap();
    cast(&x, format, &CastOptions::default().overflow(overflow)).unwrap().to_vec().unwrap()
}

/// Every 4099th f32, which meets every exponent and every kind of fraction.
fn sample() -> Vec<u32> {
    (0..=u32::MAX).step_by(4099).collect()
}

/// The first f32 of each run that has one code, and that code.
fn runs(name: &str) -> Vec<(u32, u8)> {
    let text = std::fs::read_to_string(common::vectors(&format!("casts/{name}.csv"))).unwrap();
    let hex = |text: &str| u32::from_str_radix(&text.trim()[2..], 16).unwrap();
    let rows = text.lines().skip(1).map(|line| line.split_once(',').unwrap());
    rows.map(|(first, code)| (hex(first), hex(code) as u8)).collect()
}

#[needs_vectors::test]
fn casts_match_the_recorded_sweeps() {
    use Overflow::{Nonsaturating, Saturate};
    // The last field: whether the table's NaN byte is ours too.
    let tables = [
        ("cuda_e4m3_satfinite", Format::E4m3, Saturate, true),
        ("cuda_e4m3_nosat", Format::E4m3, Nonsaturating, true),
        ("cuda_e5m2_satfinite", Format::E5m2, Saturate, true),
        ("cuda_e5m2_nosat", Format::E5m2, Nonsaturating, true),
        ("ml_dtypes_float8_e4m3fnuz", Format::E4m3Fnuz, Nonsaturating, true),
        ("ml_dtypes_float8_e5m2fnuz", Format::E5m2Fnuz, Nonsaturating, true),
        ("ml_dtypes_float8_e4m3fn", Format::E4m3, Nonsaturating, false),
        ("ml_dtypes_float8_e5m2", Format::E5m2, Nonsaturating, false),
    ];
    let devices = common::every_backend();
    for (name, format, overflow, same_nan) in tables {
        let runs = runs(name);
        let check = |devices: &[Device], sorted_bits: &[u32]| {
            let mut run = 0;
            let expected = sorted_bits.iter().map(|&bits| {
                while runs.get(run + 1).is_some_and(|&(first, _)| first <= bits) {
                    run += 1;
                }
                if !same_nan && f32::from_bits(bits).is_nan() { 0x7F } else { runs[run].1 }
            });
            let expected: Vec<_> = expected.collect();
            for device in devices {
                let found = cast_bits(device, sorted_bits, format, overflow);
                if found != expected {
                    let at = found
                        .iter()
                        .zip(&expected)
                        .position(|(found, expected)| found != expected)
                        .unwrap();
                    panic!(
                        "{name} on {device:?}: {:08X} gave {:02X}, not {:02X}",
                        sorted_bits[at], found[at], expected[at]
                    );
                }
            }
        };
        let edges = runs
            .iter()
            .flat_map(|&(first, _)| [-2, -1, 0, 1].map(|step| first.wrapping_add_signed(step)));
        let mut bits: Vec<_> = edges.chain(sample()).collect();
        bits.sort();
        check(&devices, &bits);
        if common::full() {
            (0..1u32 << 12).into_par_iter().for_each(|chunk| {
                check(
                    &devices[..2],
                    &(0..1 << 20).map(|low| chunk << 20 | low).collect::<Vec<_>>(),
                );
            });
        }
    }
}

#[test]
fn casts_match_the_float8_crate() {
    let bits: Vec<_> =
        sample().into_iter().filter(|&bits| !f32::from_bits(bits).is_nan()).collect();
    let theirs = |cast: fn(f32) -> u8| {
        bits.iter().map(|&bits| cast(f32::from_bits(bits))).collect::<Vec<_>>()
    };
    let ours = |format| cast_bits(&reference(), &bits, format, Overflow::Saturate);
    assert!(ours(Format::E4m3) == theirs(|x| F8E4M3::from_f32(x).to_bits()));
    assert!(ours(Format::E5m2) == theirs(|x| F8E5M2::from_f32(x).to_bits()));

    let codes: Vec<u8> = (0..=255).collect();
    let decoders: [fn(u8) -> f32; 2] =
        [|c| F8E4M3::from_bits(c).to_f32(), |c| F8E5M2::from_bits(c).to_f32()];
    for (format, theirs) in [Format::E4m3, Format::E5m2].into_iter().zip(decoders) {
        let q = reference().tensor(&codes, &[256]).unwrap().reinterpret(format).unwrap();
        let ours = decode(&q, DType::F32, &CastOptions::default()).unwrap().to_bytes().unwrap();
        let theirs: Vec<_> = codes.iter().map(|&code| theirs(code)).collect();
        assert_eq!(ours, stored(&theirs, DType::F32, &[256]).bytes, "{format}");
    }
}

#[test]
fn conversions_match_the_half_crate_and_the_hosts_f64() {
    let x: Vec<f32> = sample().into_iter().map(f32::from_bits).collect();
    let converted = |x: &HostTensor, dtype| {
        let y = convert(&x.upload(&reference()).unwrap(), dtype).unwrap();
        pollster::block_on(HostTensor::read(&y)).unwrap()
    };
    for dtype in [DType::Bf16, DType::F16] {
        assert_same(
            "from f32",
            &stored(&x, dtype, &[x.len()]),
            &converted(&HostTensor::new(&x, &[x.len()]), dtype),
        );
    }
    for (name, case) in cases_of(&["convert"]) {
        let (x, dtype) = (&case.tensors["x"], out_dtype(&case));
        // The half crate rounds f64 twice; that direction is checked below.
        if x.dtype != DType::F64 || dtype == DType::F32 {
            let values: Vec<_> = doubles(x).into_iter().map(|x| x as f32).collect();
            assert_same(&name, &stored(&values, dtype, &x.shape), &converted(x, dtype));
        }
    }
    let just_above = |tie: f64| HostTensor::new(&[tie, tie + 1e-12], &[2]);
    assert_eq!(
        converted(&just_above(1.0 + 2f64.powi(-8)), DType::Bf16).values::<bf16>(),
        [0x3F80, 0x3F81].map(bf16::from_bits)
    );
    assert_eq!(
        converted(&just_above(1.0 + 2f64.powi(-11)), DType::F16).values::<f16>(),
        [0x3C00, 0x3C01].map(f16::from_bits)
    );
}

/// x · 2^k, clamped to where every FP8 format has long overflowed or underflowed.
fn scaled(x: f64, k: i32) -> f64 {
    let steps = [k.clamp(-2100, 2100) / 3; 3];
    let y =
        steps.iter().fold(x * 2f64.powi(k.clamp(-2100, 2100) % 3), |y, &step| y * 2f64.powi(step));
    if x.is_finite() { y.clamp(-1e300, 1e300) } else { x }
}

#[test]
fn scaled_casts_and_decodes_round_once() {
    for (name, case) in cases_of(&["cast", "decode"]) {
        let format = option(&case, "format", Format::E4m3);
        let k = case
            .tensors
            .get("log2_scale")
            .map_or(option(&case, "log2_scale", 0), |k| k.values::<i32>()[0]);
        if option(&case, "check_range", true) && !(-32..=31).contains(&k) {
            continue;
        }
        let result = run(&case, &reference());
        if case.op == "cast" {
            let (nearest, x) = (NearestCode::new(format), &case.tensors["x"]);
            let saturates = option(&case, "overflow", Overflow::Saturate) == Overflow::Saturate;
            let codes: Vec<_> =
                doubles(x).into_iter().map(|x| nearest.code(scaled(x, k), saturates)).collect();
            assert_same(&name, &HostTensor::new(&codes, &x.shape), &result["q"]);
        } else {
            // Four significant bits: even at 2^-135 what f32 drops cannot make or break a bf16 tie.
            let values: Vec<_> =
                (0..=255).map(|code| scaled(fp8_value(format, code), k) as f32).collect();
            assert_same(&name, &stored(&values, out_dtype(&case), &[256]), &result["y"]);
        }
    }
}
