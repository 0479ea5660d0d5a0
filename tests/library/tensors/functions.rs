//! The mathematical functions and the random ones, against f64.

use std::f64::consts::{FRAC_2_SQRT_PI, TAU};

use rayon::prelude::*;
use samebits::{Device, Expr, Tensor};
use samebits_core::{Random, threefry};
use samebits_engine::graph::Pointwise;

use crate::common::{cpu, full};

const SPECIAL: [f32; 9] = [0.0, 1e-45, 0.5, 1.0, 2.0, 3.0, f32::MAX, f32::INFINITY, f32::NAN];

/// In units of the last place of f32. A zero must have the right sign.
fn error(found: f32, exact: f64) -> f64 {
    if exact.is_nan() || exact == 0.0 || found.is_infinite() {
        let is_same =
            found.to_bits() == (exact as f32).to_bits() || found.is_nan() && exact.is_nan();
        return if is_same { 0.0 } else { f64::INFINITY };
    }
    let binade = f64::from_bits(exact.to_bits() & 0x7FF << 52)
        .clamp(f32::MIN_POSITIVE.into(), f32::MAX.into());
    let error = (f64::from(found) - exact).abs() / (binade * f64::from(f32::EPSILON));
    if error.is_nan() { f64::INFINITY } else { error }
}

fn computed(name: &str, operands: Vec<Tensor>) -> Tensor {
    let function: Pointwise = name.parse().unwrap();
    function.of(operands.into_iter().map(Expr::from).collect()).eval().unwrap()
}

fn of_floats(device: &Device, name: &str, operands: &[&[f32]]) -> Vec<f32> {
    let tensors = operands.iter().map(|values| device.tensor(values, &[values.len()]).unwrap());
    computed(name, tensors.collect()).to_vec().unwrap()
}

fn special() -> impl Iterator<Item = f32> + Clone {
    SPECIAL.into_iter().flat_map(|value| [value, -value])
}

/// Newton's method doubles the bits of a guess, so one round judges it.
fn erfinv(x: f64, guess: f64) -> f64 {
    if x.abs() >= 1.0 || x == 0.0 {
        return if x.abs() <= 1.0 { x / (1.0 - x.abs()) } else { f64::NAN };
    }
    guess - (libm::erf(guess) - x) * (guess * guess).exp() / FRAC_2_SQRT_PI
}

/// The name, the bound, and the function of x and of our result.
type Unary = (&'static str, f64, fn(f64, f64) -> f64);

const UNARY: &[Unary] = &[
    ("exp", 1.0, |x, _| x.exp()),
    ("exp2", 1.0, |x, _| x.exp2()),
    ("expm1", 1.5, |x, _| x.exp_m1()),
    ("log", 1.0, |x, _| x.ln()),
    ("log2", 1.0, |x, _| x.log2()),
    ("log10", 1.0, |x, _| x.log10()),
    ("log1p", 1.5, |x, _| x.ln_1p()),
    ("sinh", 1.5, |x, _| x.sinh()),
    ("cosh", 1.5, |x, _| x.cosh()),
    ("tanh", 1.0, |x, _| x.tanh()),
    ("asinh", 1.0, |x, _| libm::asinh(x)),
    ("acosh", 1.0, |x, _| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
    ("atanh", 1.0, |x, _| libm::atanh(x)),
    ("sin", 1.0, |x, _| x.sin()),
    ("cos", 1.0, |x, _| x.cos()),
    ("tan", 1.5, |x, _| x.tan()),
    ("asin", 1.0, |x, _| x.asin()),
    ("acos", 1.0, |x, _| x.acos()),
    ("atan2", 1.0, |x, _| x.atan()),
    ("erf", 1.5, |x, _| libm::erf(x)),
    ("erfc", 1.5, |x, _| if x > 20.0 { 0.0 } else { libm::erfc(x) }),
    ("erfinv", 1.5, erfinv),
    ("round", 0.0, |x, _| x.round_ties_even()),
    ("floor", 0.0, |x, _| x.floor()),
    ("trunc", 0.0, |x, _| x.trunc()),
];

/// `--full` takes all 2^32 inputs.
#[test]
fn functions_of_one_argument_keep_their_bounds() {
    let (device, step) = (cpu(), if full() { 1 } else { 61 });
    for &(name, bound, exact) in UNARY {
        let piece = |index: u32| {
            let bits = (0..(1u32 << 16).div_ceil(step))
                .map(|at| index << 16 | (index + at * step) & 0xFFFF);
            Vec::from_iter(bits.map(f32::from_bits))
        };
        let pieces =
            (0..1u32 << 16).into_par_iter().step_by(if full() { 1 } else { 127 }).map(piece);
        let larger = |a: (f64, f32), b: (f64, f32)| if b.0 > a.0 { b } else { a };
        let worst_of = |x: Vec<f32>| {
            let found =
                of_floats(&device, name, &[&x[..], &[1.0]][..1 + usize::from(name == "atan2")]);
            let errors =
                x.iter().zip(found).map(|(&x, y)| (error(y, exact(x.into(), y.into())), x));
            errors.fold((0.0, 0.0), larger)
        };
        let worst = pieces.map(worst_of).reduce(|| worst_of(special().collect()), larger);
        println!("{name}: {:.3} at {:e}", worst.0, worst.1);
        assert!(worst.0 <= bound, "{name} is {} units off at {:e}", worst.0, worst.1);
    }
}

#[test]
fn functions_of_two_arguments_keep_their_bounds() {
    let mut random = Random::new(0);
    let mut pairs = Vec::from_iter(special().flat_map(|a| special().map(move |b| (a, b))));
    for _ in 0..if full() { 1 << 24 } else { 1 << 16 } {
        pairs.push((f32::from_bits(random.bits() as u32), f32::from_bits(random.bits() as u32)));
        pairs.push((random.in_binades(-2, 2), random.in_binades(-3, 7)));
        pairs.push((1.0 + random.in_binades(-23, -3), random.in_binades(3, 30).round()));
    }
    let (a, b): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    type Binary = (&'static str, f64, fn(f64, f64) -> f64);
    let functions: [Binary; 5] = [
        ("pow", 1.5, |a, b| if b == 0.0 || a == 1.0 { 1.0 } else { a.powf(b) }),
        ("atan2", 1.0, f64::atan2),
        ("hypot", 1.5, f64::hypot),
        ("fmod", 0.0, |a, b| a % b),
        ("copysign", 0.0, |a, b| if b.is_nan() { a.abs() } else { a.copysign(b) }),
    ];
    for (name, bound, exact) in functions {
        let mut worst = 0f64;
        for (&(a, b), y) in pairs.iter().zip(of_floats(&cpu(), name, &[&a, &b])) {
            worst = worst.max(error(y, exact(a.into(), b.into())));
            assert!(worst <= bound, "{name}({a:e}, {b:e}) is {y:e}, {worst} units off");
        }
        println!("{name}: {worst:.3}");
    }
}

#[test]
fn order_keys_compare_as_their_floats_do() {
    let x = Vec::from_iter(special());
    let keys: Vec<i32> =
        computed("order_key", vec![cpu().tensor(&x, &[x.len()]).unwrap()]).to_vec().unwrap();
    for (a, key) in x.iter().zip(&keys) {
        for (b, other) in x.iter().zip(&keys) {
            assert_eq!(key.cmp(other), a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));
        }
    }
}

#[test]
fn random_numbers_are_what_the_manual_makes_of_threefry() {
    let (device, key) = (cpu(), [0x1319_8A2E, 0x0370_7344]);
    let counters = Vec::from_iter((0..20_000i64).map(|index| index * 1_000_003));
    let drawn = |name| {
        let key = device.tensor(&[i64::from(key[1]) << 32 | i64::from(key[0])], &[]).unwrap();
        computed(name, vec![key, device.tensor(&counters, &[counters.len()]).unwrap()])
    };
    let words: Vec<i64> = drawn("random_bits").to_vec().unwrap();
    let [uniform, exponential, normal] = ["random_uniform", "random_exponential", "random_normal"]
        .map(|name| drawn(name).to_vec::<f32>().unwrap());
    for (index, &counter) in counters.iter().enumerate() {
        let [low, high] = threefry(key, [counter as u32, (counter >> 32) as u32]).map(u64::from);
        let bits = high << 32 | low;
        let fine = f64::from((((bits >> 24) as f64 + 0.5) / 2f64.powi(40)) as f32);
        let turn = ((bits & 0xFF_FFFF) as f64 + 0.5) / 2f64.powi(24);
        assert_eq!(words[index], bits as i64);
        assert_eq!(f64::from(uniform[index]), (bits >> 40) as f64 / 2f64.powi(24));
        assert!(error(exponential[index], -(-fine).ln_1p()) < 2.0);
        assert!(error(normal[index], (-2.0 * fine.ln()).sqrt() * (TAU * turn).sin()) < 4.0);
    }
}
