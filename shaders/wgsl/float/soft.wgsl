// IEEE f32 arithmetic in integers. This defines every result: round to nearest even, subnormals
// kept, one NaN.

fn shift_right_sticky(integer: u32, count: u32) -> u32 {
    let bounded = min(count, 31u);
    let kept = integer >> bounded;
    return kept | u32((kept << bounded) != integer);
}

// 64-bit integers are vec2u, low word first.
fn add_wide(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn negate_wide(a: vec2u) -> vec2u {
    return add_wide(~a, vec2u(1u, 0u));
}

fn multiply_wide(a: u32, b: u32) -> vec2u {
    let a_halves = vec2u(a & 0xFFFFu, a >> 16u);
    let by_low = a_halves * (b & 0xFFFFu);
    let by_high = a_halves * (b >> 16u);
    let middle = by_low.y + (by_low.x >> 16u);
    let carried = by_high.x + (middle & 0xFFFFu);
    return vec2u(a * b, by_high.y + (middle >> 16u) + (carried >> 16u));
}

fn shift_right_sticky_wide(a: vec2u, count: u32) -> vec2u {
    let is_far = count >= 32u;
    let words = select(a, vec2u(a.y, 0u), is_far);
    let rest = count - select(0u, 32u, is_far);
    let near = min(rest, 31u);
    let low = shift_right_sticky(words.x, rest) | ((words.y << 1u) << (31u - near));
    return vec2u(low | u32(is_far & (a.x != 0u)), words.y >> near);
}

fn soft_add(a: u32, b: u32) -> u32 {
    let a_is_larger = (a & MAGNITUDE) >= (b & MAGNITUDE);
    let large = select(b, a, a_is_larger);
    let small = select(a, b, a_is_larger);
    let special = select(large, NAN, is_nan(large) | ((a ^ b) == SIGN));
    // Subnormals stay as they are: only the two exponents' distance matters.
    let fields = max(vec2u(exponent_field(large), exponent_field(small)), vec2u(1u));
    let integers = ((vec2u(large, small) & vec2u(MAGNITUDE)) - ((fields - 1u) << vec2u(23u))) * 128u;
    let aligned = shift_right_sticky(integers.y, fields.x - fields.y);
    let sum = select(integers.x + aligned, integers.x - aligned, (a ^ b) >= SIGN);
    let sign = select(large, a & b, sum == 0u) & SIGN;
    return select(special, round_to_f32(sign, normalized(sum, i32(fields.x) - 157)), is_finite(large));
}

fn soft_mul(a: u32, b: u32) -> u32 {
    let sign = (a ^ b) & SIGN;
    let special = select(sign | INFINITY, NAN, is_nan(a) | is_nan(b) | is_zero(a) | is_zero(b));
    let x = magnitude_of(F32, a);
    let y = magnitude_of(F32, b);
    let product = multiply_wide(x.significand, y.significand);
    let sticky = product.y | u32(product.x != 0u);
    let rounded = round_to_f32(sign, normalized(sticky, x.exponent + y.exponent - 30));
    return select(special, rounded, is_finite(a) & is_finite(b));
}

fn soft_fma(a: u32, b: u32, c: u32) -> u32 {
    let product_sign = (a ^ b) & SIGN;
    let has_zero = is_zero(a) | is_zero(b);
    let infinity = product_sign | INFINITY;
    let is_undefined = is_nan(a) | is_nan(b) | has_zero | ((infinity ^ c) == SIGN);
    let are_finite = is_finite(a) & is_finite(b);
    let unchanged = select(c, c & product_sign, is_zero(c));
    let special = select(select(infinity, NAN, is_undefined), unchanged, are_finite);

    // Both terms get their leading one near bit 60, which leaves room for a carry and a sign.
    let x = magnitude_of(F32, a);
    let y = magnitude_of(F32, b);
    let z = magnitude_of(F32, c);
    let product_exponent = x.exponent + y.exponent;
    let addend_exponent = select(z.exponent, product_exponent, is_zero(c));
    let exponent = max(product_exponent, addend_exponent);
    let product = shift_right_sticky_wide(
        multiply_wide(x.significand, y.significand >> 2u),
        u32(exponent - product_exponent),
    );
    let addend =
        shift_right_sticky_wide(vec2u(0u, z.significand >> 3u), u32(exponent - addend_exponent));

    let sum = add_wide(product, select(addend, negate_wide(addend), (a ^ b ^ c) >= SIGN));
    let magnitude = select(sum, negate_wide(sum), sum.y >= SIGN);
    let sign = select((a ^ b ^ sum.y) & SIGN, 0u, all(sum == vec2u(0u)));
    let rounded = round_to_f32(sign, normalized_wide(magnitude, exponent - 60));
    return select(select(special, NAN, is_nan(c)), rounded, are_finite & is_finite(c) & !has_zero);
}

// Division and square root differ between the forms only in how they find the significand.

// The 24 bits of a significand. That of zero counts as 1, so that nothing is divided by it.
fn leading_bits(x: Magnitude) -> u32 {
    return (x.significand | SIGN) >> 8u;
}

fn f_div(a: u32, b: u32) -> u32 {
    let sign = (a ^ b) & SIGN;
    let is_huge = !is_finite(a) | is_zero(b);
    let is_tiny = is_zero(a) | !is_finite(b);
    let is_undefined = is_nan(a) | is_nan(b) | (is_huge & is_tiny);
    let special = select(sign | select(0u, INFINITY, is_huge), NAN, is_undefined);
    let x = magnitude_of(F32, a);
    let y = magnitude_of(F32, b);
    let quotient = divide_significands(leading_bits(x), leading_bits(y));
    let sticky = (quotient.x << 1u) | u32(quotient.y != 0u);
    let rounded = round_to_f32(sign, normalized(sticky, x.exponent - y.exponent - 26));
    return select(rounded, special, is_huge | is_tiny);
}

fn f_sqrt(a: u32) -> u32 {
    let special = select(NAN, a, is_zero(a) | (a == INFINITY));
    let x = magnitude_of(F32, a);
    let root = root_of_significand(leading_bits(x) << u32(x.exponent & 1));
    let sticky = (root.x << 1u) | u32(root.y != 0u);
    let rounded = round_to_f32(0u, normalized(sticky, (x.exponent >> 1u) - 25));
    return select(rounded, special, is_zero(a) | (a >= INFINITY));
}
