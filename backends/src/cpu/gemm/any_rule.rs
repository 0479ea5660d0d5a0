//! A block under a rule that no profile has. It is summed in f64, where every step of every rule is exact.

use fearless_simd::dispatch;
use samebits_core::{DType, Encoding, TensorCore, two_to_the};

use super::kernel::PackedRow;
use super::tensor_core::{Line, PANEL_COLS, TensorKernel};
use crate::cpu::convert::MAGNITUDE;

/// Puts a product with a zero below every least exponent.
const ZERO_EXPONENT: i32 = -1000;

/// Gives the exponent of a value of that type, as a tensor core sees it.
#[inline(always)]
fn exponents(dtype: DType) -> impl Fn(f32) -> i32 + Copy {
    let least = 1 - Encoding::of(dtype).bias;
    move |value| {
        let exponent = ((value.to_bits() & MAGNITUDE) >> 23) as i32 - 127;
        if value == 0.0 { ZERO_EXPONENT } else { exponent.max(least) }
    }
}

/// Adds the block `b`, which starts at `k`, to the sums of these rows.
#[inline(never)]
pub(super) fn add_block(
    kernel: &TensorKernel,
    k: usize,
    a: &[PackedRow],
    b: &[Line],
    sums: &mut [Line],
) {
    let rule @ TensorCore { aligned_bits, min_exponent, .. } = kernel.rule;
    let [of_a, of_b, of_c] = [kernel.dtypes[0], kernel.dtypes[1], DType::F32].map(exponents);
    dispatch!(kernel.level, _simd => for (a, sums) in a.iter().zip(sums) {
        let a = &a[k..k + b.len()];
        let mut largest = sums.map(|c| of_c(c).max(min_exponent));
        for (&a, b) in a.iter().zip(b) {
            for col in 0..PANEL_COLS {
                largest[col] = largest[col].max(of_a(a) + of_b(b[col]));
            }
        }
        let per_unit = largest.map(|exponent| two_to_the(aligned_bits as i32 - exponent));
        // Infinities and NaN pass through these steps as the rule has them.
        let mut units = [0.0; PANEL_COLS];
        for col in 0..PANEL_COLS {
            units[col] = (f64::from(sums[col]) * per_unit[col]).trunc();
        }
        for (&a, b) in a.iter().zip(b) {
            for col in 0..PANEL_COLS {
                units[col] += (f64::from(a) * f64::from(b[col]) * per_unit[col]).trunc();
            }
        }
        for col in 0..PANEL_COLS {
            sums[col] = rule.rounded(units[col] / per_unit[col]);
        }
    });
}
