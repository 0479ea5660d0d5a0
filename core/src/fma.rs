//! The fused multiply-add of the contract.

/// a · b + c, rounded once. Where the processor has no such instruction, `f32::mul_add` calls a library
/// that may round a subnormal result twice.
#[inline]
pub(crate) fn fma(a: f32, b: f32, c: f32) -> f32 {
    let (product, addend) = (f64::from(a) * f64::from(b), f64::from(c));
    // FP8 and f16 products fit f32, and this keeps their long sums quick.
    if f64::from(product as f32) == product {
        return product as f32 + c;
    }
    let sum = product + addend;
    // Only an f64 whose low bits are zero can be a tie between two f32 values.
    if sum.to_bits().trailing_zeros() < 28 || !sum.is_finite() {
        return sum as f32;
    }
    // What the sum lost (Knuth's two-sum) says on which side of the tie the true value lies.
    let from_addend = sum - product;
    let lost = (product - (sum - from_addend)) + (addend - from_addend);
    let nudged = match lost {
        0.0 => sum,
        ..0.0 => sum.next_down(),
        _ => sum.next_up(),
    };
    nudged as f32
}
