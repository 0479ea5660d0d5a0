//! The arithmetic of layers, recipes and the optimizer, one element at a time.
//!
//! Every backend repeats these steps in this order, and nothing is fused. `k` is the op's constants.
//! There are selects but no early returns, so that loops over these vectorise.

use crate::loss_math::{EXP_CUTOFF, EXP_POLYNOMIAL, EXP_TO_BINADES, LN_2_HIGH, LN_2_LOW, ROUNDER};

/// Past this, every sigmoid here is 0 or 1.
pub const SWISH_LIMIT: f32 = 128.0;

/// What a formula knows besides its inputs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Constants {
    /// Each formula says what they mean.
    pub k: [f32; 4],
    /// The key of [`dropout`]'s generator.
    pub key: [u32; 2],
    /// It drops an element whose random bits are below this, which is at most 2^16.
    pub threshold: u32,
}

/// An element's random bits, with the op's constants.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    /// The constants.
    pub constants: Constants,
    /// The [`crate::random_bits`] of its row and column, if the function is random. Leading axes
    /// flatten into rows.
    pub random: u16,
}

impl Site {
    #[inline(always)]
    fn k(&self, index: usize) -> f32 {
        self.constants.k[index]
    }
}

#[inline(always)]
fn select(condition: bool, if_true: f32, if_false: f32) -> f32 {
    if condition { if_true } else { if_false }
}

/// exp(-|x|): the steps of [`crate::loss_math::exp_of_half_gap`] on |x|/2.
#[inline(always)]
pub fn exp_of_minus(x: f32) -> f32 {
    let gap = x.abs() * 0.5;
    let shifted = gap * EXP_TO_BINADES + ROUNDER;
    let binades = shifted - ROUNDER;
    let rest = (gap * -2.0 - binades * LN_2_HIGH) - binades * LN_2_LOW;
    let [c0, c1, c2, c3, c4, c5] = EXP_POLYNOMIAL;
    let polynomial = ((((c0 * rest + c1) * rest + c2) * rest + c3) * rest + c4) * rest + c5;
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    select(gap > EXP_CUTOFF, 0.0, polynomial * power)
}

/// The input itself.
#[inline(always)]
pub fn identity(_: &Site, [x]: [f32; 1]) -> f32 {
    x
}

/// A weighted sum.
#[inline(always)]
pub fn blend(site: &Site, [a, b]: [f32; 2]) -> f32 {
    a * site.k(0) + b * site.k(1)
}

/// A product, whose second factor has k0 taken off. Taking off +0 keeps a -0, as adding it would not.
#[inline(always)]
pub fn product(site: &Site, [a, b]: [f32; 2]) -> f32 {
    a * (b - site.k(0))
}

/// `a` where the flag is not zero, and `b` elsewhere.
#[inline(always)]
pub fn choose(_: &Site, [flag, a, b]: [f32; 3]) -> f32 {
    select(flag != 0.0, a, b)
}

/// One coordinate of a rotated pair. k0 is the sign of the turn.
#[inline(always)]
pub fn rotate(site: &Site, [own, cos, other, sin]: [f32; 4]) -> f32 {
    own * cos + (other * sin) * site.k(0)
}

/// An element that is dropped or scaled by k0, plus a residual if k1 is not zero.
#[inline(always)]
pub fn dropout(site: &Site, [x, residual]: [f32; 2]) -> f32 {
    let y = select(u32::from(site.random) < site.constants.threshold, 0.0, x * site.k(0));
    select(site.k(1) != 0.0, y + residual, y)
}

/// A norm's factor, from the variance. k0 is epsilon.
#[inline(always)]
pub fn inverse_root(site: &Site, [variance]: [f32; 1]) -> f32 {
    1.0 / (variance + site.k(0)).sqrt()
}

/// A term of the variance.
#[inline(always)]
pub fn squared_deviation(_: &Site, [x, mean]: [f32; 2]) -> f32 {
    (x - mean) * (x - mean)
}

/// A norm's output. k0 is -1 if gamma is centred on zero.
#[inline(always)]
pub fn normalized(site: &Site, [x, mean, factor, gamma, beta]: [f32; 5]) -> f32 {
    product(site, [(x - mean) * factor, gamma]) + beta
}

/// The gradient of a normalised value times that value.
#[inline(always)]
pub fn norm_term(site: &Site, [x, mean, factor, gamma, dy]: [f32; 5]) -> f32 {
    product(site, [dy, gamma]) * ((x - mean) * factor)
}

/// The gradient of a norm's input, given the row's means of [`product`] and of [`norm_term`].
#[inline(always)]
pub fn norm_gradient(site: &Site, [x, mean, factor, gamma, dy, offset, slope]: [f32; 7]) -> f32 {
    ((product(site, [dy, gamma]) - offset) - ((x - mean) * factor) * slope) * factor
}

/// 1 where a key comes after its query or either is padding, and otherwise 0.
#[inline(always)]
pub fn mask(_: &Site, [query, key, query_pads, key_pads]: [f32; 4]) -> f32 {
    select((key - query > 0.0) | (query_pads != 0.0) | (key_pads != 0.0), 1.0, 0.0)
}

/// A logit times k0, or -Inf if it is masked.
#[inline(always)]
pub fn score(site: &Site, [x, mask]: [f32; 2]) -> f32 {
    select(mask != 0.0, f32::NEG_INFINITY, x * site.k(0))
}

/// A term of the softmax's sum.
#[inline(always)]
pub fn exponential(site: &Site, [x, mask, max]: [f32; 3]) -> f32 {
    select(mask != 0.0, 0.0, exp_of_minus(max - x * site.k(0)))
}

/// A probability. A wholly masked row is zeros.
#[inline(always)]
pub fn softmax(site: &Site, [x, mask, max, sum]: [f32; 4]) -> f32 {
    select(mask != 0.0, 0.0, exp_of_minus(max - x * site.k(0)) / sum)
}

/// The gradient of a logit, given the row's sum of p · dp.
#[inline(always)]
pub fn softmax_gradient(site: &Site, [p, dp, dot]: [f32; 3]) -> f32 {
    (p * (dp - dot)) * site.k(0)
}

/// σ(u) and σ(u) · (1 - σ(u)), for u = x · (k1 + k2 · x²), and the clamped x that they were taken at.
#[inline(always)]
fn sigmoid(site: &Site, x: f32) -> [f32; 3] {
    let clamped = select(x.abs() > SWISH_LIMIT, SWISH_LIMIT.copysign(x), x);
    let u = clamped * (site.k(1) + site.k(2) * (clamped * clamped));
    let exp = exp_of_minus(u);
    let larger = 1.0 / (1.0 + exp);
    let smaller = exp * larger;
    [select(u.is_sign_negative(), smaller, larger), smaller * larger, clamped]
}

/// x · σ(u), times a gate: GELU's tanh form, SiLU and quick GELU. Without a gate, k0 is -1.
#[inline(always)]
pub fn swish(site: &Site, [x, gate]: [f32; 2]) -> f32 {
    let [sigmoid, _, clamped] = sigmoid(site, x);
    product(site, [select(x.is_sign_negative(), clamped, x) * sigmoid, gate])
}

/// The gradient of its x. k3 is 3 · k2.
#[inline(always)]
pub fn swish_gradient(site: &Site, [x, gate, dy]: [f32; 3]) -> f32 {
    let [sigmoid, spread, clamped] = sigmoid(site, x);
    let slope = sigmoid + (clamped * (site.k(1) + site.k(3) * (clamped * clamped))) * spread;
    product(site, [slope * dy, gate])
}

/// ReLU, or its square if k1 is not zero, times a gate. NaN stays NaN.
#[inline(always)]
pub fn rectify(site: &Site, [x, gate]: [f32; 2]) -> f32 {
    let rectified = select(x <= 0.0, 0.0, x);
    product(site, [select(site.k(1) != 0.0, rectified * rectified, rectified), gate])
}

/// The gradient of its x.
#[inline(always)]
pub fn rectify_gradient(site: &Site, [x, gate, dy]: [f32; 3]) -> f32 {
    let rectified = select(x <= 0.0, 0.0, x);
    let step = select(x > 0.0, 1.0, rectified);
    product(site, [select(site.k(1) != 0.0, rectified + rectified, step) * dy, gate])
}

/// Adam's running mean of squares.
#[inline(always)]
pub fn second_moment(site: &Site, [mean, gradient]: [f32; 2]) -> f32 {
    blend(site, [mean, gradient * gradient])
}

/// The next weight. k0 is the decay, k1 corrects the bias of the root, k2 is epsilon, and k3 the
/// learning rate with the first moment's correction.
#[inline(always)]
pub fn adam_step(site: &Site, [weight, first, second]: [f32; 3]) -> f32 {
    weight * site.k(0) - (first / (second.sqrt() * site.k(1) + site.k(2))) * site.k(3)
}

/// The square root.
#[inline(always)]
pub fn root(_: &Site, [x]: [f32; 1]) -> f32 {
    x.sqrt()
}

/// What brings a norm, with k1 added, down to k0.
#[inline(always)]
pub fn clip_factor(site: &Site, [norm]: [f32; 1]) -> f32 {
    let factor = site.k(0) / (norm + site.k(1));
    select(factor > 1.0, 1.0, factor)
}

/// `ratio` if `amax` is positive and finite, and otherwise `fallback`.
#[inline(always)]
fn usable_ratio(amax: f32, ratio: f32, fallback: f32) -> f32 {
    select((amax > 0.0) & amax.is_finite(), select(ratio > f32::MAX, f32::MAX, ratio), fallback)
}

/// The multiplier that maps an amax of at least k1 to k0, as a power of two if k2 is not zero.
#[inline(always)]
pub fn multiplier(site: &Site, [amax]: [f32; 1]) -> f32 {
    let amax = select(site.k(1) - amax > 0.0, site.k(1), amax);
    let ratio = usable_ratio(amax, site.k(0) / amax, 1.0);
    select(site.k(2) != 0.0, f32::from_bits(ratio.to_bits() & 0x7F80_0000), ratio)
}

/// Delayed scaling's next scale, (k0 / amax) / k1. It stays as it is where `latest` + k2 is zero.
#[inline(always)]
pub fn next_scale(site: &Site, [amax, latest, old]: [f32; 3]) -> f32 {
    let next = usable_ratio(amax, (site.k(0) / amax) / site.k(1), old);
    select(latest + site.k(2) != 0.0, next, old)
}

#[cfg(test)]
mod tests {
    use super::exp_of_minus;
    use crate::loss_math::exp_of_half_gap;

    #[test]
    fn exp_is_that_of_the_loss_and_close_to_the_real_one() {
        for x in (0..=f32::INFINITY.to_bits()).step_by(1021).map(f32::from_bits) {
            let (found, real) = (exp_of_minus(-x), (-f64::from(x)).exp());
            assert_eq!(found.to_bits(), exp_of_half_gap(x * 0.5).to_bits(), "{x}");
            assert!((f64::from(found) - real).abs() <= 3e-7 * real + 4e-31, "{x}");
        }
        assert!(exp_of_minus(f32::NAN).is_nan() && exp_of_minus(f32::INFINITY) == 0.0);
    }
}
