//! The formulas of the mathematical functions. They use only exactly rounded steps, and no fma, which is
//! slow on some backends. Each is within 2 units in the last place.

pub(super) mod circular;
pub(super) mod error;
pub(super) mod exponential;
mod pair;
pub(super) mod random;
pub(super) mod whole;

use samebits_core::formula::SIGN;
use samebits_core::formula::exponential::scaled;

use super::value::Word;

/// Below this, x² is lost beside 1, and an odd function with slope 1 is x.
const NEGLIGIBLE: f32 = 1.0 / 4096.0;

/// By Horner's rule, from the constant term up.
fn polynomial<'a>(x: Word<'a>, coefficients: &[f64]) -> Word<'a> {
    let highest_first = coefficients.iter().rev().map(|&term| Word::from(term as f32));
    highest_first.reduce(|sum, term| sum * x + term).unwrap_or(0f32.into())
}

/// The odd function that is `of_magnitude` from `linear_below` up, and x before that.
fn odd<'a>(x: Word<'a>, linear_below: f32, of_magnitude: Word<'a>) -> Word<'a> {
    x.abs().less(linear_below).select(x, of_magnitude ^ x & SIGN)
}

/// The lesser of the two, or NaN if `x` is.
fn capped(x: Word<'_>, limit: f32) -> Word<'_> {
    x.exceeds(limit).select(limit, x)
}

/// A word below 2^23, as an f32.
fn small_to_float(word: Word<'_>) -> Word<'_> {
    (word | whole::UNITS.to_bits()) - whole::UNITS
}
