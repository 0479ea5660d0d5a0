//! Powers, logarithms and the hyperbolic functions.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, LOG10_E};

use samebits_core::formula::exponential::{self, LN_2_HIGH, LN_2_LOW};
use samebits_core::formula::{Recorded, SIGN};
use samebits_core::loss_math::power_of_two;

use super::pair::Pair;
use super::whole::trunc;
use super::{NEGLIGIBLE, Word, capped, odd, polynomial, small_to_float};

type Power<'a> = exponential::Power<Recorded<'a>>;

/// Past this, 1 is lost beside exp(x), and exp(-x) beside 1.
const DOMINANT: f32 = 20.0;

/// `rough` is near `x`, and decides alone where the result is out of range, so `x` may be NaN there.
pub(super) fn power_of<'a>(x: Pair<'a>, rough: Word<'a>) -> Power<'a> {
    Power::of([x.high, x.low], rough)
}

fn power(x: Word<'_>) -> Power<'_> {
    power_of(x.into(), x)
}

pub(super) fn fraction<'a>(power: &Power<'a>) -> Pair<'a> {
    let [high, low] = power.fraction();
    Pair::ordered_sum(high, low)
}

fn rounded<'a>(power: &Power<'a>) -> Word<'a> {
    power.scaled(power.binades)
}

fn halved<'a>(power: &Power<'a>) -> Word<'a> {
    power.scaled(power.binades.minus(1u32))
}

/// exp(x) - 1, while 2^`binades` is a normal number.
fn less_one<'a>(power: &Power<'a>) -> Pair<'a> {
    let factor = power.binades.plus(127u32) << 23;
    Pair::sum(factor - 1.0, factor * power.lead).nudged(factor * power.tail)
}

pub fn exp(x: Word<'_>) -> Word<'_> {
    x.exp()
}

pub fn exp2(x: Word<'_>) -> Word<'_> {
    rounded(&power_of(Pair::from(x) * LN_2, x * LN_2 as f32))
}

pub fn expm1(x: Word<'_>) -> Word<'_> {
    let far = x.abs().exceeds(DOMINANT).select(exp(x) - 1.0, less_one(&power(x)).high);
    x.is_set().select(far, x)
}

pub fn sinh(x: Word<'_>) -> Word<'_> {
    let (power, is_large) = (power(x.abs()), x.abs().exceeds(DOMINANT));
    let excess = less_one(&power);
    odd(
        x,
        NEGLIGIBLE,
        is_large.select(halved(&power), (excess + excess / (excess + 1.0)).high * 0.5),
    )
}

pub fn cosh(x: Word<'_>) -> Word<'_> {
    let half = halved(&power(x.abs()));
    half + 0.25 / half
}

pub fn tanh(x: Word<'_>) -> Word<'_> {
    let excess = less_one(&power(capped(x.abs() * 2.0, DOMINANT)));
    odd(x, NEGLIGIBLE, (excess / (excess + 2.0)).high)
}

/// ln x, for a positive finite x. It has about 28 bits, or 33 if it is to be `precise`.
pub(super) fn logarithm(x: Word<'_>, precise: bool) -> Pair<'_> {
    const LEAST: u32 = (FRAC_1_SQRT_2 as f32).to_bits();
    let is_subnormal = x.less(f32::MIN_POSITIVE);
    let moved = is_subnormal.select(x * power_of_two(24), x).plus(1f32.to_bits() - LEAST);
    let binades = small_to_float(moved >> 23) - is_subnormal.select(151f32, 127f32);
    let fraction = (moved & 0x7F_FFFF).plus(LEAST);
    // ln f = 2 atanh(s).
    let s = Pair::from(fraction - 1.0) / Pair::sum(fraction, 1f32);
    let series = [3.0, 5.0, 7.0, 9.0, 11.0].map(f64::recip);
    let atanh = if precise {
        s + s
            * (s * s)
            * (Pair::from(series[0]).nudged((s * s).high * polynomial((s * s).high, &series[1..])))
    } else {
        s.nudged(s.high * (s.high * s.high) * polynomial(s.high * s.high, &series))
    };
    Pair { high: binades * LN_2_HIGH, low: binades * LN_2_LOW } + atanh.each(|part| part + part)
}

pub(super) fn logarithm_of_pair(x: Pair<'_>) -> Pair<'_> {
    logarithm(x.high, false) + x.low / x.high
}

/// `found` for a positive finite x, and otherwise the logarithm's limit, or NaN.
fn at_edges<'a>(x: Word<'a>, found: Word<'a>) -> Word<'a> {
    let edge = x.is_set().select(x.exceeds(0f32).select(x, f32::NAN), f32::NEG_INFINITY);
    (x.exceeds(0f32) & x.at_most(f32::MAX)).select(found, edge)
}

pub fn log(x: Word<'_>) -> Word<'_> {
    at_edges(x, logarithm(x, false).high)
}

pub fn log2(x: Word<'_>) -> Word<'_> {
    at_edges(x, (logarithm(x, false) * LOG2_E).high)
}

pub fn log10(x: Word<'_>) -> Word<'_> {
    at_edges(x, (logarithm(x, false) * LOG10_E).high)
}

pub fn log1p(x: Word<'_>) -> Word<'_> {
    let found = at_edges(x + 1.0, logarithm_of_pair(Pair::sum(x, 1f32)).high);
    x.abs().less(power_of_two(-24)).select(x, found)
}

/// ln(x + √(x² + `sign`)).
fn area(x: Word<'_>, sign: f64) -> Word<'_> {
    let is_large = x.exceeds(1.0 / NEGLIGIBLE);
    let sum = Pair::from(x).if_set(is_large, (Pair::product(x, x) + sign).sqrt() + x);
    at_edges(sum.high, (logarithm_of_pair(sum) + Pair::from(LN_2).if_set(is_large, 0.0)).high)
}

pub fn asinh(x: Word<'_>) -> Word<'_> {
    odd(x, NEGLIGIBLE, area(x.abs(), 1.0))
}

pub fn acosh(x: Word<'_>) -> Word<'_> {
    x.less(1f32).select(f32::NAN, area(x, -1.0))
}

pub fn atanh(x: Word<'_>) -> Word<'_> {
    let ratio = Pair::sum(1f32, x.abs()) / Pair::sum(1f32, -x.abs());
    let edge = x.abs().equal(1f32).select(f32::INFINITY, f32::NAN);
    odd(x, NEGLIGIBLE, x.abs().less(1f32).select(logarithm_of_pair(ratio).high * 0.5, edge))
}

/// With the special cases of C.
pub fn pow<'a>(x: Word<'a>, y: Word<'a>) -> Word<'a> {
    let (size, logarithm) = (x.abs(), logarithm(x.abs(), true));
    let rough = at_edges(size, logarithm.high) * y;
    let edge = rough.exceeds(0f32).select(f32::INFINITY, rough.less(0f32).select(0f32, f32::NAN));
    let is_ordinary = size.exceeds(0f32) & size.at_most(f32::MAX);
    let magnitude = is_ordinary.select(rounded(&power_of(logarithm * y, rough)), edge);
    let magnitude = (size.equal(1f32) & !y.is_nan()).select(1f32, magnitude);
    let is_whole = trunc(y).equal(y);
    let is_odd = is_whole & !trunc(y * 0.5).equal(y * 0.5);
    let signed = is_odd.select(magnitude ^ x & SIGN, magnitude);
    let real = (x.less(0f32) & is_ordinary & !is_whole).select(f32::NAN, signed);
    (x.equal(1f32) | !y.is_set()).select(1f32, real)
}
