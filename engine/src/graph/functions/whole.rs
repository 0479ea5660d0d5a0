//! The functions that have no error: roundings to whole numbers, remainders, signs and order.

use samebits_core::formula::SIGN;
use samebits_core::loss_math::power_of_two;

use super::{Word, scaled, small_to_float};

/// From here up, an f32 has no fraction.
pub(super) const UNITS: f32 = power_of_two(23);

pub fn round(x: Word<'_>) -> Word<'_> {
    x.abs().less(UNITS).select((x.abs() + UNITS - UNITS) | x & SIGN, x)
}

pub fn floor(x: Word<'_>) -> Word<'_> {
    round(x).exceeds(x).select(round(x) - 1.0, round(x))
}

pub fn trunc(x: Word<'_>) -> Word<'_> {
    floor(x.abs()) | x & SIGN
}

/// A NaN counts as positive, since its sign differs between machines.
pub fn copysign<'a>(x: Word<'a>, sign: Word<'a>) -> Word<'a> {
    x.abs() | sign.is_nan().select(0u32, sign & SIGN)
}

/// An i32 that is ordered as the floats are. The zeros are equal, and NaN comes last.
pub fn order_key(x: Word<'_>) -> Word<'_> {
    x.is_nan().select(!SIGN, x.has_sign().select(Word::from(0u32).minus(x.abs()), x))
}

/// A magnitude that is not 0 as a significand of 24 bits, and the exponent field that goes with it.
fn normalised(x: Word<'_>) -> [Word<'_>; 2] {
    let (field, shift) = (x >> 23, x.leading_zeros().minus(8u32));
    [
        field.select(x & 0x7F_FFFF | 1 << 23, x << shift),
        field.select(field, Word::from(1u32).minus(shift)),
    ]
}

/// By long division, 20 bits at a time. Each quotient is estimated from below, by one at most.
pub fn fmod<'a>(x: Word<'a>, y: Word<'a>) -> Word<'a> {
    let ([mut rest, top], [divisor, bottom]) = (normalised(x.abs()), normalised(y.abs()));
    // A little under 2^55 / divisor.
    let inverse = (1.0 / divisor.plus(126u32 << 23)).minus(1u32) << 8 | SIGN;
    let mut left = top.minus(bottom);
    for _ in 0..14 {
        let bits = left.below(20u32).select(left, 20u32);
        let quotient = (rest << 7).times_high(inverse) >> Word::from(30u32).minus(bits);
        (rest, left) = ((rest << bits).minus(quotient.times(divisor)), left.minus(bits));
    }
    let rest = rest.below(divisor).select(rest, rest.minus(divisor));
    let rest = small_to_float(rest >> 1) * 2.0 + small_to_float(rest & 1);
    let found = x.abs().less(y.abs()).select(x, scaled(rest, bottom.minus(150u32)) | x & SIGN);
    (x.abs().at_most(f32::MAX) & y.abs().exceeds(0f32)).select(found, f32::NAN)
}
