//! The exp of tensors, and the steps that the other powers share with it.

use std::f64::consts::{LN_2, LOG2_E};

use super::{SIGN, Steps, Word};
use crate::loss_math::ROUNDER;

/// ln 2 in two parts. The first has 15 bits, so that its multiples are exact.
pub const LN_2_HIGH: f32 = 22_713.0 / 32_768.0;
/// The rest.
pub const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;
/// Past this, exp is 0 or Inf.
const LIMIT: f32 = 110.0;

/// Up to this magnitude, exp is a normal number.
pub const MODERATE: f32 = 86.0;

/// exp(x) as 2^`binades` · (1 + `lead` + `tail`).
pub struct Power<S> {
    /// An integer.
    pub binades: Word<S>,
    /// Exact.
    pub lead: Word<S>,
    /// Much smaller.
    pub tail: Word<S>,
}

impl<S: Steps> Power<S> {
    /// Of `high` + `low`. `rough` is near that, and decides alone where the result is out of range, so they
    /// may be NaN there.
    #[inline(always)]
    pub fn of([high, low]: [Word<S>; 2], rough: Word<S>) -> Self {
        let is_far = rough.abs().exceeds(LIMIT);
        let (high, low) =
            (is_far.select(rough & SIGN | LIMIT.to_bits(), high), is_far.select(0f32, low));
        let power = Self::of_near([high, low]);
        // Whatever bits a NaN has, the factors must not depend on them.
        Self { binades: high.is_nan().select(0u32, power.binades), ..power }
    }

    #[inline(always)]
    fn of_near([high, low]: [Word<S>; 2]) -> Self {
        let shifted = high * LOG2_E as f32 + ROUNDER;
        let (lead, small) =
            (high - (shifted - ROUNDER) * LN_2_HIGH, low - (shifted - ROUNDER) * LN_2_LOW);
        let (rest, mut series) = (lead + small, Word::from((1.0 / 40320f64) as f32));
        for factorial in [5040f64, 720.0, 120.0, 24.0, 6.0, 2.0] {
            series = series * rest + (1.0 / factorial) as f32;
        }
        Self { binades: shifted.minus(ROUNDER), lead, tail: small + rest * rest * series }
    }

    /// The last factor as two terms, of which the first is the larger.
    #[inline(always)]
    pub fn fraction(&self) -> [Word<S>; 2] {
        let high = 1.0 + self.lead;
        [high, self.lead - (high - 1.0) + self.tail]
    }

    /// Times 2^`binades`, which takes the place of its own.
    #[inline(always)]
    pub fn scaled(&self, binades: Word<S>) -> Word<S> {
        let [high, low] = self.fraction();
        scaled(high + low, binades)
    }
}

/// y · 2^`binades`, for up to 252 either way. Two factors reach the subnormals, and only the last rounds.
#[inline(always)]
pub fn scaled<S: Steps>(y: Word<S>, binades: Word<S>) -> Word<S> {
    let both = binades.plus(2 * 127u32);
    y * (both >> 1 << 23) * (both.minus(both >> 1) << 23)
}

/// e^x.
#[inline(always)]
pub fn exp<S: Steps>(x: Word<S>) -> Word<S> {
    let power = Power::of([x, 0f32.into()], x);
    power.scaled(power.binades)
}

/// The same bits in fewer steps, for an `x` whose magnitude is at most [`MODERATE`].
#[inline(always)]
pub fn exp_of_moderate<S: Steps>(x: Word<S>) -> Word<S> {
    let power = Power::of_near([x, 0f32.into()]);
    let [high, low] = power.fraction();
    (high + low).plus(power.binades << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_exp_has_the_same_bits() {
        for bits in (0..=MODERATE.to_bits()).rev().step_by(509).chain([0]) {
            for x in [Word(bits), Word(bits | SIGN)] {
                assert_eq!(exp_of_moderate(x).0, exp(x).0, "{}", f32::from_bits(x.0));
            }
        }
    }
}
