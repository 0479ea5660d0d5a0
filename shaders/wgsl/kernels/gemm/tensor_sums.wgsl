// A block's sums under the rule of a profile, which truncates, and whose terms fit 32 bits together.

// Terms get this many fraction bits before they are shifted into place.
const TERM_BITS = 25u;

// One row of four outputs, on its way through a block.
struct Sums {
    exponent: vec4u,
    // Magnitudes: those of all terms, and those of the negative ones. Each fits in 32 bits.
    total: vec4u,
    negative: vec4u,
    infinities: vec4u,
}

// Adds terms of TERM_BITS fraction bits, truncated to the block's unit. Signs are in bit 31.
fn add_terms(sums: Sums, magnitudes: vec4u, exponent: vec4u, signs: vec4u) -> Sums {
    let shift = sums.exponent + (TERM_BITS - params.args.aligned_bits) - exponent;
    let terms = magnitudes >> min(shift, vec4u(31u));
    let negative = select(vec4u(0u), terms, signs >= vec4u(SIGN));
    return Sums(sums.exponent, sums.total + terms, sums.negative + negative, sums.infinities);
}

// The block's result as f32, truncated toward zero.
fn finish(sums: Sums) -> vec4u {
    let positive = sums.total - sums.negative;
    let units = max(positive, sums.negative) - min(positive, sums.negative);
    let zeros = countLeadingZeros(units | vec4u(1u));
    let unit = vec4i(sums.exponent) - i32(PRODUCT_BIAS + params.args.aligned_bits);
    let field = unit + vec4i(31u - zeros) + 127;
    let significand = (units << zeros) >> vec4u(clamp(9 - field, vec4i(8), vec4i(31)));
    let bits = (vec4u(clamp(field, vec4i(1), vec4i(255)) - 1) << vec4u(23u)) + significand;
    let kept = min(bits, vec4u(INFINITY)) & vec4u(0xFFFFFFFFu << (23u - params.args.result_bits));

    let is_zero = (units == vec4u(0u)) | (kept == vec4u(0u)) | (field < vec4i(-22));
    let signs = select(vec4u(0u), vec4u(SIGN), sums.negative > positive);
    return with_infinities(select(kept | signs, vec4u(0u), is_zero), sums.infinities);
}
