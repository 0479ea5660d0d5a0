//! The scalar arithmetic of cross-entropy, with the project's own exp and log.
//!
//! Every backend repeats these additions, multiplications and integer steps in this order. Nothing
//! here is fused.

use std::f32::consts::{LN_2, LOG2_E};

/// Sums over the vocabulary are integers with this many fraction bits.
pub const FIXED_BITS: u32 = 40;
/// Vocabularies are smaller than this, so that those sums fit in 64 bits.
pub const VOCABULARY_LIMIT: usize = 1 << (64 - FIXED_BITS);

/// Past this half gap, exp is below 4e-31 and counts as 0.
pub const EXP_CUTOFF: f32 = 35.0;
/// Turns a half gap into a power of two.
pub const EXP_TO_BINADES: f32 = -2.0 * LOG2_E;
/// Adding and subtracting 1.5 · 2^23 rounds to an integer, which the sum's low bits hold.
pub const ROUNDER: f32 = 12_582_912.0;
/// The first 12 bits of ln 2, so that its product with a count of binades is exact.
pub const LN_2_HIGH: f32 = 0.693_115_23;
/// The rest of ln 2.
pub const LN_2_LOW: f32 = 3.194_618_3e-5;
/// Minimax fit of exp(r) for |r| ≤ ln(2)/2, highest power first. Relative error 1.1e-7.
pub const EXP_POLYNOMIAL: [f32; 6] =
    [0.008_312_515, 0.041_890_293, 0.166_671_16, 0.499_992_3, 1.0, 1.0];
/// Minimax fit of ln(1 + f)/f for f in 0..=1, highest power first. Relative error 5.2e-9.
pub const LOG_POLYNOMIAL: [f32; 10] = [
    -0.003_318_397_3,
    0.020_204_267,
    -0.057_663_884,
    0.106_805_03,
    -0.153_553_68,
    0.196_953_91,
    -0.249_585_85,
    0.333_305_12,
    -0.499_999_3,
    1.0,
];
/// Row losses shrink by 2^-32 while they are added, so that a finite mean never overflows.
pub const LOSS_SHRINK: f32 = power_of_two(-32);

/// The constants that GPU kernels need, by name.
pub const CONSTANTS: [(&str, f32); 7] = [
    ("EXP_CUTOFF", EXP_CUTOFF),
    ("EXP_TO_BINADES", EXP_TO_BINADES),
    ("ROUNDER", ROUNDER),
    ("LN_2", LN_2),
    ("LN_2_HIGH", LN_2_HIGH),
    ("LN_2_LOW", LN_2_LOW),
    ("LOSS_SHRINK", LOSS_SHRINK),
];
/// The polynomials, likewise.
pub const POLYNOMIALS: [(&str, &[f32]); 2] =
    [("EXP_POLYNOMIAL", &EXP_POLYNOMIAL), ("LOG_POLYNOMIAL", &LOG_POLYNOMIAL)];

/// 2^`exponent`, for a normal result.
#[inline]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// An integer that orders as the floats do, with NaN on top and 0 below them all.
#[inline]
pub const fn order_key(value: f32) -> u32 {
    if value.is_nan() {
        u32::MAX
    } else if value.is_sign_negative() {
        !value.to_bits()
    } else {
        value.to_bits() | 1 << 31
    }
}

/// The inverse of [`order_key`]. The key 0, which no logit has, gives NaN.
#[inline]
pub const fn from_order_key(key: u32) -> f32 {
    f32::from_bits(if key >> 31 == 1 { key & !(1 << 31) } else { !key })
}

/// (max - x)/2. Halved, because the difference of two finite logits can overflow.
#[inline]
pub fn half_gap(max: f32, x: f32) -> f32 {
    max * 0.5 - x * 0.5
}

fn horner(coefficients: &[f32], x: f32) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, coefficient| sum * x + coefficient)
}

/// exp(x - max), from the half gap.
pub fn exp_of_half_gap(half_gap: f32) -> f32 {
    if half_gap > EXP_CUTOFF {
        return 0.0;
    }
    let binades = (half_gap * EXP_TO_BINADES + ROUNDER) - ROUNDER;
    let rest = (half_gap * -2.0 - binades * LN_2_HIGH) - binades * LN_2_LOW;
    horner(&EXP_POLYNOMIAL, rest) * power_of_two((binades as i32).clamp(-126, 0))
}

/// ln(`sum` · 2^-40). The leading bit is split off as an integer, so losses near 0 keep their digits.
pub fn log_of_fixed(sum: u64) -> f32 {
    let top = sum.max(1).ilog2();
    let fraction = (sum & !(1 << top)) as f32 * power_of_two(-(top as i32));
    let binades = (top as i32 - FIXED_BITS as i32) as f32;
    binades * LN_2 + fraction * horner(&LOG_POLYNOMIAL, fraction)
}

/// The label smoothing α, and what the kernels derive from it, each rounded once from f64.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Smoothing {
    /// α.
    pub alpha: f32,
    /// 1 - α.
    pub confidence: f32,
    /// α / V.
    pub per_class: f32,
}

impl Smoothing {
    /// The weights for a vocabulary of the given size.
    pub fn new(alpha: f64, vocabulary: usize) -> Self {
        Self {
            // However small, α > 0 makes a mask's loss infinite.
            alpha: if alpha > 0.0 { (alpha as f32).max(f32::from_bits(1)) } else { 0.0 },
            confidence: (1.0 - alpha) as f32,
            per_class: (alpha / vocabulary.max(1) as f64) as f32,
        }
    }
}

/// The largest and the smallest logit of a whole row.
#[derive(Debug, Clone, Copy)]
pub struct RowRange {
    /// The largest. It is not finite if the row has a NaN, a +Inf or only masks.
    pub max: f32,
    /// The smallest. It is -Inf if the row has a mask.
    pub min: f32,
}

impl RowRange {
    /// From a row of the `range` tensor: the order keys of max(x) and max(-x).
    pub fn from_keys(keys: [u64; 2]) -> Self {
        Self { max: from_order_key(keys[0] as u32), min: -from_order_key(keys[1] as u32) }
    }

    /// The least e ≥ 1 with every half gap below 2^e. Smoothing sums count units of 2^(e - 40).
    pub fn gap_exponent(self) -> i32 {
        let field = (half_gap(self.max, self.min).to_bits() >> 23 & 0xFF) as i32;
        (field - 126).clamp(1, 128)
    }
}

/// The loss of a row whose maximum is finite, from its row of the `sums` tensor.
pub fn row_loss(range: RowRange, sums: [u64; 3], vocabulary: usize, smoothing: Smoothing) -> f32 {
    let [exp_sum, gap_sum, target_bits] = sums;
    let target_logit = f32::from_bits(target_bits as u32);
    if target_logit.is_infinite() || (smoothing.alpha > 0.0 && range.min.is_infinite()) {
        return f32::INFINITY;
    }
    let unit = power_of_two(range.gap_exponent() - FIXED_BITS as i32);
    let mean_half_gap = gap_sum as f32 / vocabulary as f32 * unit;
    let half =
        smoothing.confidence * half_gap(range.max, target_logit) + smoothing.alpha * mean_half_gap;
    log_of_fixed(exp_sum) + (half + half)
}

/// What turns exp(x - max) into a probability.
pub fn normalizer(exp_sum: u64) -> f32 {
    power_of_two(FIXED_BITS as i32) / exp_sum as f32
}

/// The sum of row losses over `divisor`. Neighbours are added in pairs, level by level.
pub fn reduce_losses(losses: &mut [f32], divisor: usize) -> f32 {
    losses.iter_mut().for_each(|loss| *loss *= LOSS_SHRINK);
    let mut step = 1;
    while step < losses.len() {
        for left in (0..losses.len() - step).step_by(2 * step) {
            losses[left] += losses[left + step];
        }
        step *= 2;
    }
    losses.first().map_or(0.0, |total| total / (divisor as f32 * LOSS_SHRINK))
}
