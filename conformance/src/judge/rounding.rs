//! A cast to FP8, as a kernel with some habits makes it.

use samebits_core::{Encoding, Format, Overflow, exponent_of, two_to_the};

use super::habits::Habit::*;
use super::habits::Habits;

#[derive(Debug, Clone, Copy)]
pub(super) struct Rounding {
    pub format: Format,
    pub overflow: Overflow,
    /// Whether one NaN differs from another.
    pub nan_bits: bool,
}

pub(super) fn rounded_to(encoding: Encoding, x: f64) -> f64 {
    encoding.decode(encoding.encode(x, 0, Overflow::Nonsaturating))
}

/// A whole number for the magnitude `units`.
fn whole(habits: Habits, units: f64, is_negative: bool) -> f64 {
    let units = if habits.has(IgnoresStickyBits) { (2.0 * units).floor() / 2.0 } else { units };
    let (low, nearest) = (units.floor(), units.round_ties_even());
    let is_tie = units - low == 0.5;
    let goes_up = match () {
        _ if habits.has(Truncates) => false,
        _ if habits.has(RoundsAway) => true,
        _ if habits.has(RoundsDown) => is_negative,
        _ if habits.has(RoundsUp) => !is_negative,
        _ if is_tie && habits.has(TiesAway) => true,
        _ if is_tie && habits.has(TiesTowardZero) => false,
        _ if is_tie && habits.has(TiesUp) => !is_negative,
        _ if is_tie && habits.has(TiesToOdd) => nearest == low,
        _ => return nearest,
    };
    if goes_up { units.ceil() } else { low }
}

impl Rounding {
    fn encoding(self, habits: Habits) -> Encoding {
        let others = [
            (GivesE4m3, Format::E4m3),
            (GivesE5m2, Format::E5m2),
            (GivesE4m3Fnuz, Format::E4m3Fnuz),
            (GivesE5m2Fnuz, Format::E5m2Fnuz),
        ];
        Encoding::of_format(
            others.iter().find(|it| habits.has(it.0)).map_or(self.format, |it| it.1),
        )
    }

    pub fn code(self, habits: Habits, x: f32) -> u8 {
        let encoding = self.encoding(habits);
        let sign = if x.is_sign_negative() { encoding.sign_bit() } else { 0 };
        if x.is_nan() {
            return (encoding.nan | if habits.has(KeepsSignOfNan) { sign } else { 0 }) as u8;
        }
        let overflow = match self.overflow {
            _ if habits.has(DoesNotSaturate) || (x.is_infinite() && habits.has(KeepsInfinity)) => {
                Overflow::Nonsaturating
            }
            _ if habits.has(SaturatesOneSide) && x < 0.0 => Overflow::Nonsaturating,
            _ if habits.has(Saturates) => Overflow::Saturate,
            stated => stated,
        };
        let x = match f64::from(x) {
            x if x.is_infinite() && !habits.has(InfinityBecomesLargest) => x,
            x if x.is_infinite() => f64::MAX.copysign(x),
            x if habits.has(ThroughF16) => rounded_to(Encoding::F16, x),
            x if habits.has(ThroughBf16) => rounded_to(Encoding::BF16, x),
            _ if habits.has(DropsLowHalf) => f32::from_bits(x.to_bits() & 0xFFFF_0000).into(),
            x => x,
        };
        let size = match x.abs() {
            size if size <= f32::MAX.into() => magnitude(encoding, habits, size, sign != 0),
            size => size,
        };
        let size = if habits.has(StopsAt240) { size.min(240.0) } else { size };
        let loses_sign =
            (size == 0.0 && habits.has(LosesSignOfZero)) || (x == 0.0 && habits.has(AddsZero));
        encoding.encode(if loses_sign { 0.0 } else { size.copysign(x) }, 0, overflow) as u8
    }

    pub fn is_same(self, habits: Habits, expected: u8, found: u8) -> bool {
        let is_nan = |code: u8| self.encoding(habits).decode(code.into()).is_nan();
        expected == found
            || ((!self.nan_bits || habits.has(OtherNanBits)) && is_nan(expected) && is_nan(found))
    }

    pub fn agrees(self, habits: Habits, x: f32, found: u8) -> bool {
        (x.is_nan()
            && habits.has(NanBecomesNumber)
            && !self.encoding(habits).decode(found.into()).is_nan())
            || self.is_same(habits, self.code(habits, x), found)
    }
}

/// `size` on the format's grid, as if that had no end.
fn magnitude(encoding: Encoding, habits: Habits, size: f64, is_negative: bool) -> f64 {
    let (least_exponent, bits) = (1 - encoding.bias, encoding.fraction_bits as i32);
    let (least_normal, unit) =
        (two_to_the(least_exponent), two_to_the(exponent_of(size).max(least_exponent) - bits));
    match whole(habits, size / unit, is_negative) * unit {
        _ if habits.has(FlushesBeforeRounding) && size < least_normal => 0.0,
        _ if habits.has(FlushesBelowSmallest) && size < unit => 0.0,
        _ if habits.has(OverflowsBeforeRounding) && size > encoding.decode(encoding.max_finite) => {
            2.0 * size
        }
        it if habits.has(FlushesResults) && it < least_normal => 0.0,
        it if habits.has(LosesCarry) && it == unit * two_to_the(bits + 1) => it / 2.0,
        it => it,
    }
}
