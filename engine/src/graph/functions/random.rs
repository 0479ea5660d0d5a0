//! Random numbers, each from the 64 bits that Threefry gives for a key and a counter.

use samebits_core::loss_math::power_of_two;
use samebits_core::threefry_steps;

use super::circular::Angle;
use super::exponential::{log1p, logarithm};
use super::{Word, capped, small_to_float};
use crate::graph::value::Value;

pub fn bits<'a>(key: Value<'a>, counter: Value<'a>) -> Value<'a> {
    let [low, high] = threefry_steps([key.low, key.high], [counter.low, counter.high]);
    Value { low, high }
}

/// The top 24 bits, as a multiple of 2^-24 from 0 up to 1.
pub fn uniform(bits: Value<'_>) -> Word<'_> {
    small_to_float(bits.high >> 9) * power_of_two(-23)
        + (bits.high & 1 << 8).select(power_of_two(-24), 0f32)
}

/// The top 40 bits and a half, between 0 and 1. Near 0 that is far finer than [`uniform`], which decides
/// how well the rare values of a distribution are drawn.
fn fine(Value { low, high }: Value<'_>) -> Word<'_> {
    let [upper, lower] = [high >> 12, (high & 0xFFF) << 8 | low >> 24].map(small_to_float);
    capped(upper * power_of_two(-20) + (lower + 0.5) * power_of_two(-40), 1.0 - power_of_two(-24))
}

/// With mean 1, and never 0.
pub fn exponential(bits: Value<'_>) -> Word<'_> {
    -log1p(-fine(bits))
}

/// By Box and Muller's method. The low 24 bits give the angle.
pub fn normal(bits: Value<'_>) -> Word<'_> {
    let angle = Angle::of_turn(Value { high: bits.low << 8 | 1 << 7, low: 0u32.into() });
    (logarithm(fine(bits), false).high * -2.0).sqrt() * angle.sine(0)
}
