//! The error function, its complement and its inverse. The tables are minimax fits of what each says.

use std::f64::consts::FRAC_2_SQRT_PI;

use samebits_core::formula::SIGN;

use super::exponential::{exp, fraction, logarithm_of_pair, power_of};
use super::pair::Pair;
use super::{Word, capped, polynomial, scaled};

/// ln erfc(1 + t), from x = 7/8 to 4.
const TAIL: [f64; 8] = [
    -1.849_605_509_5,
    -2.638_967_510_9,
    -0.843_107_394_49,
    -4.156_111_544_3e-2,
    1.003_972_486_5e-2,
    -2.003_237_552_6e-3,
    2.843_485_225_4e-4,
    -2.055_429_385_4e-5,
];
/// (1 + 2x) · exp(x²) · erfc(x), in (x - 2) / (x + 2), from x = 0 to 10.1.
const COMPLEMENT: [f64; 12] = [
    1.276_978_382_7,
    -9.276_382_094_9e-2,
    -0.166_030_522_27,
    0.164_051_050_05,
    -5.421_781_034_6e-2,
    -8.030_956_440_6e-3,
    8.708_940_314e-3,
    1.252_952_141e-3,
    -1.420_270_038_5e-3,
    -4.008_623_410_9e-4,
    1.688_038_799_3e-4,
    7.916_270_375_4e-5,
];
/// With w = -ln(1 - x²): erfinv(x) / x in w - 2.5, for w up to 5.
const INVERSE: [f64; 10] = [
    1.501_409_359_3,
    0.246_640_286_15,
    -4.177_386_781_1e-3,
    -1.252_741_878_4e-3,
    2.183_444_394_3e-4,
    -4.963_347_861_3e-6,
    -3.462_704_758_5e-6,
    4.661_706_651_8e-7,
    2.323_264_428_1e-8,
    -8.791_056_549_1e-9,
];
/// The same in √w - 3, for w from 5 to 16.
const INVERSE_TAIL: [f64; 11] = [
    2.832_976_800_2,
    1.001_675_234_8,
    9.445_391_287_5e-3,
    -7.642_661_253_5e-3,
    5.686_751_545_9e-3,
    -3.567_951_340_9e-3,
    1.478_662_83e-3,
    -1.178_309_545_5e-4,
    -2.830_540_698_6e-4,
    1.588_079_347_6e-4,
    -2.634_870_827_9e-5,
];

pub fn erf(x: Word<'_>) -> Word<'_> {
    let mut series = [FRAC_2_SQRT_PI - 1.0; 10];
    let mut term = FRAC_2_SQRT_PI;
    for (n, coefficient) in (1..).zip(&mut series[1..]) {
        term /= -f64::from(n);
        *coefficient = term / f64::from(2 * n + 1);
    }
    let far = 1.0 - exp(polynomial(capped(x.abs(), 4.0) - 1.0, &TAIL));
    x.abs().less(0.875f32).select(x + x * polynomial(x * x, &series), far ^ x & SIGN)
}

pub fn erfc(x: Word<'_>) -> Word<'_> {
    let size = capped(x.abs(), 10.1);
    let (square, moved) =
        (-Pair::product(size, size), Pair::sum(size, -2f32) / Pair::sum(size, 2f32));
    let power = power_of(square, square.high);
    let ratio = moved.polynomial(&COMPLEMENT, 3) / Pair::sum(size + size, 1f32);
    let found = scaled((ratio * fraction(&power)).high, power.binades);
    x.less(0f32).select(2.0 - found, found)
}

pub fn erfinv(x: Word<'_>) -> Word<'_> {
    let w = -logarithm_of_pair(-Pair::product(x, x) + 1.0);
    let (near, far) =
        ((w - 2.5).polynomial(&INVERSE, 2), (w.sqrt() - 3.0).polynomial(&INVERSE_TAIL, 1));
    let ratio = near.if_set(w.high.less(5f32), far);
    let edge = x.abs().equal(1f32).select(x * f32::INFINITY, f32::NAN);
    x.abs().less(1f32).select((x * ratio.high + x * ratio.low).abs() | x & SIGN, edge)
}
