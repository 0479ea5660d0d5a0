//! The constants of attention's order of operations, and its exponential.

use crate::DType;
use crate::fma::fma;
use crate::loss_math::{ROUNDER, power_of_two};

/// The keys, or the queries, that are summed from +0 before they join a total.
pub const TILE: usize = 128;
/// f32 counts the distance between two tokens exactly up to here.
pub const MAX_TOKENS: usize = 1 << 24;
/// Longer heads would take a WGSL invocation past the loop counts that drivers allow.
pub const MAX_HEAD_SIZE: usize = 1024;
/// Weights below 2^this are 0.
pub const LEAST_EXPONENT: f32 = -32.0;
/// 2^x on ±1/2, highest power first, within 2.5e-7. It is exact at 0.
pub const EXP2_LONG: [f32; 6] =
    [0.001_326_475_6, 0.009_671_523, 0.055_507_34, 0.240_222_42, 0.693_146_97, 1.0];
/// The same within 1.1e-4, for weights that are then rounded to 16 bits.
pub const EXP2_SHORT: [f32; 4] = [0.055_009_328, 0.242_211_95, 0.693_283, 1.0];
/// Both, by the names that kernels use.
pub const POLYNOMIALS: [(&str, &[f32]); 2] =
    [("EXP2_LONG", &EXP2_LONG), ("EXP2_SHORT", &EXP2_SHORT)];

/// 2^x for x ≤ 0, as attention on inputs of `dtype` takes it.
pub fn exp2(x: f32, dtype: DType) -> f32 {
    if x < LEAST_EXPONENT {
        return 0.0;
    }
    let whole = (x + ROUNDER) - ROUNDER;
    let terms: &[f32] = if dtype == DType::F32 { &EXP2_LONG } else { &EXP2_SHORT };
    terms.iter().fold(0.0, |sum, &term| fma(sum, x - whole, term))
        * power_of_two(whole.min(127.0) as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp2_is_close_to_the_real_one_and_exact_at_integers() {
        for (dtype, bound) in [(DType::F32, 2.5e-7), (DType::Bf16, 1.1e-4)] {
            for x in (0..=32f32.to_bits()).step_by(1021).map(|bits| -f32::from_bits(bits)) {
                let ratio = f64::from(exp2(x, dtype)) / f64::from(x).exp2();
                assert!((ratio - 1.0).abs() <= bound, "{x}: {ratio}");
            }
            assert!((-32..=0).all(|n| exp2(n as f32, dtype) == power_of_two(n)));
            assert!(exp2(f32::NAN, dtype).is_nan() && exp2(-32.01, dtype) == 0.0);
        }
    }
}
