// Native steps without a branch. A formula takes them all, notes the range of their operands, and
// starts again in integers if one was not zero or between 2^-63 and 2^63. In that range no sum or
// product overflows or comes near a subnormal.

const NO_OPERANDS = vec2u(0xFFFFFFFFu, 0u);

// The least and the greatest magnitude, doubled. One is taken off the least, so that zeros wrap away.
fn with_operand(range: vec2u, x: u32) -> vec2u {
    return vec2u(min(range.x, (x << 1u) - 1u), max(range.y, x << 1u));
}

fn is_safe(range: vec2u) -> bool {
    return (range.x >= (power_of_two(-63) << 1u) - 1u) & (range.y < (power_of_two(63) << 1u));
}

fn quick_add(a: u32, b: u32) -> u32 {
    let sum = add_in_range(a, b);
    return select(sum, a & b & SIGN, is_zero(sum));
}

fn quick_mul(a: u32, b: u32) -> u32 {
    return (mul_in_range(a, b) & MAGNITUDE) | ((a ^ b) & SIGN);
}
