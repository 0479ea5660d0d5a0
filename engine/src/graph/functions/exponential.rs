//! Powers, logarithms and the hyperbolic functions.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, LOG10_E};

use samebits_core::formula::SIGN;
use samebits_core::loss_math::{ROUNDER, power_of_two};

use super::pair::Pair;
use super::whole::trunc;
use super::{NEGLIGIBLE, Word, capped, odd, polynomial, scaled, small_to_float};

/// ln 2 in two parts. The first has 15 bits, so that its multiples are exact.
const LN_2_HIGH: f32 = 22_713.0 / 32_768.0;
const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;
/// Past this, exp is 0 or Inf.
const LIMIT: f32 = 110.0;
/// Past this, 1 is lost beside exp(x), and exp(-x) beside 1.
const DOMINANT: f32 = 20.0;

/// exp(x) as 2^`binades` · (1 + `lead` + `tail`).
pub(super) struct Power<'a> {
    pub binades: Word<'a>,
    lead: Word<'a>,
    tail: Word<'a>,
}

impl<'a> Power<'a> {
    /// `rough` is near `x`, and decides alone where the result is out of range, so `x` may be NaN there.
    pub fn of(x: Pair<'a>, rough: Word<'a>) -> Self {
        let limit = Pair::from(rough & SIGN | LIMIT.to_bits());
        let Pair { high, low } = limit.if_set(rough.abs().exceeds(LIMIT), x);
        let shifted = high * LOG2_E as f32 + ROUNDER;
        let (lead, small) =
            (high - (shifted - ROUNDER) * LN_2_HIGH, low - (shifted - ROUNDER) * LN_2_LOW);
        let rest = lead + small;
        let series = [2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0].map(f64::recip);
        let tail = small + rest * rest * polynomial(rest, &series);
        // Whatever bits a NaN has, the factors must not depend on them.
        let binades = high.is_nan().select(0u32, shifted.minus(ROUNDER));
        Self { binades, lead, tail }
    }

    pub fn fraction(&self) -> Pair<'a> {
        Pair::ordered_sum(1f32, self.lead).nudged(self.tail)
    }

    fn rounded(&self) -> Word<'a> {
        scaled(self.fraction().high, self.binades)
    }

    fn halved(&self) -> Word<'a> {
        scaled(self.fraction().high, self.binades.minus(1u32))
    }

    /// exp(x) - 1, while 2^`binades` is a normal number.
    fn less_one(&self) -> Pair<'a> {
        let factor = self.binades.plus(127u32) << 23;
        Pair::sum(factor - 1.0, factor * self.lead).nudged(factor * self.tail)
    }
}

fn power(x: Word<'_>) -> Power<'_> {
    Power::of(x.into(), x)
}

pub fn exp(x: Word<'_>) -> Word<'_> {
    power(x).rounded()
}

pub fn exp2(x: Word<'_>) -> Word<'_> {
    Power::of(Pair::from(x) * LN_2, x * LN_2 as f32).rounded()
}

pub fn expm1(x: Word<'_>) -> Word<'_> {
    let far = x.abs().exceeds(DOMINANT).select(exp(x) - 1.0, power(x).less_one().high);
    x.is_set().select(far, x)
}

pub fn sinh(x: Word<'_>) -> Word<'_> {
    let (power, is_large) = (power(x.abs()), x.abs().exceeds(DOMINANT));
    let excess = power.less_one();
    odd(
        x,
        NEGLIGIBLE,
        is_large.select(power.halved(), (excess + excess / (excess + 1.0)).high * 0.5),
    )
}

pub fn cosh(x: Word<'_>) -> Word<'_> {
    let half = power(x.abs()).halved();
    half + 0.25 / half
}

pub fn tanh(x: Word<'_>) -> Word<'_> {
    let excess = power(capped(x.abs() * 2.0, DOMINANT)).less_one();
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
    let magnitude = is_ordinary.select(Power::of(logarithm * y, rough).rounded(), edge);
    let magnitude = (size.equal(1f32) & !y.is_nan()).select(1f32, magnitude);
    let is_whole = trunc(y).equal(y);
    let is_odd = is_whole & !trunc(y * 0.5).equal(y * 0.5);
    let signed = is_odd.select(magnitude ^ x & SIGN, magnitude);
    let real = (x.less(0f32) & is_ordinary & !is_whole).select(f32::NAN, signed);
    (x.equal(1f32) | !y.is_set()).select(1f32, real)
}
