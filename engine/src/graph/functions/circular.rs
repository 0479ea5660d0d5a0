//! Sine, cosine and tangent, and their inverses.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI, SQRT_2};

use samebits_core::formula::SIGN;
use samebits_core::loss_math::power_of_two;

use super::pair::Pair;
use super::{NEGLIGIBLE, Word, odd, polynomial, small_to_float};
use crate::graph::value::Value;

/// The bits of 2/π, after a word of zeros.
const TWO_OVER_PI: [u32; 8] =
    [0, 0xA2F9_836E, 0x4E44_1529, 0xFC27_57D1, 0xF534_DDC0, 0xDB62_9599, 0x3C43_9041, 0xFE51_63AB];

/// Whole quarter turns, modulo 4, and the radians that are left, at most π/4 either way.
pub(super) struct Angle<'a> {
    quarters: Word<'a>,
    rest: Pair<'a>,
}

impl<'a> Angle<'a> {
    /// From a share of the whole turn, in units of 2^-64.
    pub fn of_turn(Value { low, high }: Value<'a>) -> Self {
        let high = high.plus(1u32 << 29);
        let [first, second, third] =
            [high >> 10 & 0xF_FFFF, (high & 0x3FF) << 11 | low >> 21, low & 0x1F_FFFF]
                .map(small_to_float);
        let leading = Pair::sum(first * power_of_two(-20) - 0.5, second * power_of_two(-41));
        let share = Pair::sum(leading.high, leading.low + third * power_of_two(-62));
        Self { quarters: high >> 30, rest: share * FRAC_PI_2 }
    }

    /// Of a magnitude of any size. Only 96 bits of 2/π bear on the product's last turn (Payne and Hanek).
    fn of(x: Word<'a>) -> Self {
        let (start, significand) = ((x >> 23).minus(120u32), x & 0x7F_FFFF | 1 << 23);
        let word = |offset: usize| {
            let choose = |found, at: u32| {
                (start >> 5).same(at).select(TWO_OVER_PI[at as usize + offset], found)
            };
            (1..5).fold(Word::from(TWO_OVER_PI[offset]), choose)
        };
        let [first, second, third] =
            [0, 1, 2].map(|at| word(at) << start | word(at + 1) >> 1 >> (start ^ 31));
        let turn = Value { low: second, high: first }.times(significand.into());
        let Self { quarters, rest } =
            Self::of_turn(turn.plus(significand.times_high(third).into()));
        let is_small = x.less(FRAC_PI_4 as f32);
        // Inf and NaN leave NaN.
        let rest = Pair::from(x * 0.0 + x).if_set(is_small | !x.at_most(f32::MAX), rest);
        Self { quarters: is_small.select(0u32, quarters), rest }
    }

    fn sine_and_cosine_of_rest(&self) -> [Pair<'a>; 2] {
        let Pair { high: x, low } = self.rest;
        let Pair { high: square, low: square_low } = Pair::product(x, x);
        let sine = polynomial(square, &[-6.0, 120.0, -5040.0, 362_880.0].map(f64::recip));
        let cosine = polynomial(square, &[24.0, -720.0, 40320.0, -3_628_800.0].map(f64::recip));
        let leading = Pair::ordered_sum(1f32, square * -0.5);
        [
            Pair::ordered_sum(x, low * leading.high + x * square * sine),
            leading.nudged(square * square * cosine - (square_low * 0.5 + x * low)),
        ]
    }

    /// The sine, so many quarter turns further on.
    pub fn sine(&self, further: u32) -> Word<'a> {
        let ([sine, cosine], quarters) =
            (self.sine_and_cosine_of_rest(), self.quarters.plus(further));
        (quarters & 1).select(cosine.high, sine.high) ^ (quarters & 2) << 30
    }
}

pub fn sin(x: Word<'_>) -> Word<'_> {
    Angle::of(x.abs()).sine(0) ^ x & SIGN
}

pub fn cos(x: Word<'_>) -> Word<'_> {
    Angle::of(x.abs()).sine(1)
}

pub fn tan(x: Word<'_>) -> Word<'_> {
    let angle = Angle::of(x.abs());
    let ([sine, cosine], is_odd) = (angle.sine_and_cosine_of_rest(), angle.quarters & 1);
    odd(x, NEGLIGIBLE, ((-cosine).if_set(is_odd, sine) / sine.if_set(is_odd, cosine)).high)
}

/// The power of two that brings a magnitude near 1.
fn normaliser(x: Word<'_>) -> Word<'_> {
    let (least, most) = (f32::MIN_POSITIVE, power_of_two(126));
    let binade =
        x.less(least).select(least, x.less(most).select(x & f32::INFINITY.to_bits(), most));
    Word::from(254u32 << 23).minus(binade)
}

/// The angle of a point from its finite distances to the axes, which are not both 0.
fn angle<'a>(up: Pair<'a>, across: Pair<'a>, is_left: Word<'a>) -> Word<'a> {
    let is_steep = up.high.exceeds(across.high);
    let sides = [across.if_set(is_steep, up), up.if_set(is_steep, across)];
    let (rough, factor) = (sides[0].rounded() / sides[1].rounded(), normaliser(sides[1].high));
    let [short, long] = sides.map(|side| side.each(|part| part * factor));
    let is_wide = rough.exceeds((SQRT_2 - 1.0) as f32);
    let slope = (short - long).if_set(is_wide, short) / (short + long).if_set(is_wide, long);
    // Scaling can have cost a tiny side its bits.
    let slope = Pair::from(rough).if_set(rough.less(power_of_two(-60)), slope);
    let square = slope.high * slope.high;
    let series = [-3.0, 5.0, -7.0, 9.0, -11.0, 13.0, -15.0, 17.0, -19.0].map(f64::recip);
    let found = slope.nudged(slope.high * square * polynomial(square, &series));
    let found = found + Pair::from(FRAC_PI_4).if_set(is_wide, 0.0);
    let found = (-found + FRAC_PI_2).if_set(is_steep, found);
    is_left.select((-found + PI).high, found.high)
}

/// With the special cases of C.
pub fn atan2<'a>(y: Word<'a>, x: Word<'a>) -> Word<'a> {
    let is_infinite = |side: Word<'a>| side.abs().exceeds(f32::MAX);
    let is_far = is_infinite(x) | is_infinite(y);
    let [up, across] =
        [y, x].map(|side| is_far.select(is_infinite(side).select(1f32, 0f32), side.abs()));
    let across = up.is_set().select(across, 1f32);
    let found = angle(up.into(), across.into(), x.has_sign()) | y & SIGN;
    (x.is_nan() | y.is_nan()).select(f32::NAN, found)
}

/// √(1 - x²).
fn other_side(x: Word<'_>) -> Pair<'_> {
    (-Pair::product(x, x) + 1.0).sqrt()
}

pub fn asin(x: Word<'_>) -> Word<'_> {
    let found = angle(x.abs().into(), other_side(x), 0u32.into());
    odd(x, NEGLIGIBLE, x.abs().at_most(1f32).select(found, f32::NAN))
}

pub fn acos(x: Word<'_>) -> Word<'_> {
    x.abs().at_most(1f32).select(angle(other_side(x), x.abs().into(), x.has_sign()), f32::NAN)
}

pub fn hypot<'a>(x: Word<'a>, y: Word<'a>) -> Word<'a> {
    let factor = normaliser(x.abs().less(y.abs()).select(y, x).abs());
    let [a, b] = [x, y].map(|side| side * factor);
    let is_far = x.abs().exceeds(f32::MAX) | y.abs().exceeds(f32::MAX);
    is_far.select(f32::INFINITY, (a * a + b * b).sqrt() / factor)
}
