// A block's sums under any rule. A term has up to 42 bits, so its upper and lower parts are summed apart.

// Terms get this many fraction bits before they are shifted into place.
const TERM_BITS = 23u;
const LOW_BITS = 20u;
const LOW_MASK = (1u << LOW_BITS) - 1u;

// One row of four outputs, on its way through a block.
struct Sums {
    exponent: vec4u,
    // high · 2^LOW_BITS + low units. Neither part of the longest block reaches 2^30.
    high: vec4i,
    low: vec4i,
    infinities: vec4u,
}

// Adds terms of TERM_BITS fraction bits, truncated to the block's unit. Signs are in bit 31.
fn add_terms(sums: Sums, magnitudes: vec4u, exponent: vec4u, signs: vec4u) -> Sums {
    let shift = vec4i(exponent + params.args.aligned_bits) - vec4i(sums.exponent + TERM_BITS);
    let kept = magnitudes >> vec4u(clamp(-shift, vec4i(0), vec4i(31)));
    let up = vec4u(max(shift, vec4i(0)));
    let high = vec4i(kept >> (LOW_BITS - up));
    let low = vec4i((kept << up) & vec4u(LOW_MASK));
    let is_negative = signs >= vec4u(SIGN);
    return Sums(
        sums.exponent,
        sums.high + select(high, -high, is_negative),
        sums.low + select(low, -low, is_negative),
        sums.infinities,
    );
}

// A magnitude without its last `dropped` bits. Both are below 2^31 and 32.
fn rounded_off(magnitude: vec4u, dropped: vec4u, is_negative: vec4<bool>) -> vec4u {
    let mask = (vec4u(1u) << dropped) - 1u;
    let away = select(vec4u(ROUND_UP), vec4u(ROUND_DOWN), is_negative);
    let directed = select(vec4u(0u), mask, away == vec4u(params.args.rounding));
    let nearest = (mask >> vec4u(1u)) + ((magnitude >> dropped) & vec4u(1u));
    return (magnitude + select(directed, nearest, params.args.rounding == ROUND_NEAREST)) >> dropped;
}

// The block's result as f32.
fn finish(sums: Sums) -> vec4u {
    let is_negative = sums.high + (sums.low >> vec4u(LOW_BITS)) < vec4i(0);
    let uncarried = select(sums.low, -sums.low, is_negative);
    let high = vec4u(select(sums.high, -sums.high, is_negative) + (uncarried >> vec4u(LOW_BITS)));
    let low = bitcast<vec4u>(uncarried) & vec4u(LOW_MASK);

    // At most 30 bits stay, and the last is set if any below it was.
    let excess = vec4u(32u) - countLeadingZeros(high >> vec4u(30u - LOW_BITS));
    let sticky = min(low & ((vec4u(1u) << excess) - 1u), vec4u(1u));
    let units = (high << (LOW_BITS - excess)) | (low >> excess) | sticky;
    let zeros = countLeadingZeros(units | vec4u(1u));
    let unit = vec4i(sums.exponent + excess) - i32(PRODUCT_BIAS + params.args.aligned_bits);
    let field = unit + vec4i(31u - zeros) + 127;

    // With its leading bit at 30. Below half of the least result, all values round alike.
    let dropped = vec4u(max(1 - field, vec4i(0))) + (30u - params.args.result_bits);
    let magnitude = select(units << (zeros - 1u), vec4u(1u), dropped > vec4u(31u));
    let kept = rounded_off(magnitude, min(dropped, vec4u(31u)), is_negative);
    let significand = kept << vec4u(23u - params.args.result_bits);
    let bits = (vec4u(clamp(field, vec4i(1), vec4i(255)) - 1) << vec4u(23u)) + significand;

    let finite = min(bits, vec4u(INFINITY)) | select(vec4u(0u), vec4u(SIGN), is_negative);
    let is_zero = (units == vec4u(0u)) | (kept == vec4u(0u));
    return with_infinities(select(finite, vec4u(0u), is_zero), sums.infinities);
}
