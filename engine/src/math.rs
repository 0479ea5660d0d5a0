//! f64 functions for tables and initial weights, which are made on the host. They use only what IEEE
//! rounds correctly, because the platform's library differs from machine to machine.

use std::f64::consts::{FRAC_2_PI, LN_2, SQRT_2};

/// For a positive normal x.
pub fn ln(x: f64) -> f64 {
    let mut binades = (x.to_bits() >> 52) as i32 - 1023;
    let mut fraction = f64::from_bits(x.to_bits() & ((1 << 52) - 1) | 1f64.to_bits());
    if fraction > SQRT_2 {
        (fraction, binades) = (fraction / 2.0, binades + 1);
    }
    // ln f = 2 atanh(z).
    let z = (fraction - 1.0) / (fraction + 1.0);
    let series = (0..11).rev().fold(0.0, |sum, term| sum * (z * z) + 1.0 / f64::from(2 * term + 1));
    f64::from(binades) * LN_2 + 2.0 * z * series
}

/// For x up to 700. Below -700 it is 0.
pub fn exp(x: f64) -> f64 {
    if x < -700.0 {
        return 0.0;
    }
    let binades = (x / LN_2).round();
    let rest = x - binades * LN_2;
    let series = (1..15).rev().fold(1.0, |sum, term| 1.0 + sum * rest / f64::from(term));
    series * f64::from_bits(((binades as i64 + 1023) as u64) << 52)
}

/// For an angle from 0 to 2^31.
pub fn sin_cos(angle: f64) -> (f64, f64) {
    // π/2 in two parts. The first has 22 bits, so that its multiples are exact.
    const HIGH: f64 = 3_294_198.0 / (1 << 21) as f64;
    const LOW: f64 = 3.139_164_786_504_813e-7;
    let quarters = (angle * FRAC_2_PI).round();
    let rest = (angle - quarters * HIGH) - quarters * LOW;
    let series = |first: i32| {
        let factor = |term: i32| f64::from((2 * term + first) * (2 * term + first + 1));
        (0..9).rev().fold(1.0, |sum, term| 1.0 - sum * (rest * rest) / factor(term))
    };
    let (sin, cos) = (rest * series(2), series(1));
    [(sin, cos), (cos, -sin), (-sin, -cos), (-cos, sin)][quarters as usize % 4]
}

/// By repeated squaring.
pub fn power(base: f64, exponent: u64) -> f64 {
    let bits = (0..u64::BITS - exponent.leading_zeros()).rev();
    bits.fold(1.0, |result, bit| {
        result * result * if exponent >> bit & 1 == 1 { base } else { 1.0 }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_close_to_the_platforms() {
        for x in (1..60_000).map(|step| f64::from(step) / 97.0) {
            for y in [x, 1.0 / x, x * 1e200] {
                assert!((ln(y) - y.ln()).abs() <= 1e-15 * y.ln().abs(), "{y}");
            }
            assert!((exp(-x) / (-x).exp() - 1.0).abs() < 1e-13, "{x}");
            for angle in [x, x * 3e6] {
                let (sin, cos) = sin_cos(angle);
                assert!(
                    (sin - angle.sin()).abs().max((cos - angle.cos()).abs()) < 1e-12,
                    "{angle}"
                );
            }
        }
        assert!(
            (power(0.999, 12_345) / 0.999f64.powi(12_345) - 1.0).abs() < 1e-11
                && power(0.0, 0) == 1.0
        );
    }
}
