// A range of exponents is the least and the greatest exponent field of some values, zeros aside.

const NO_EXPONENTS = vec2u(255u, 0u);
const ALL_EXPONENTS = vec2u(0u, 255u);

fn fields(x: vec4u) -> vec4u {
    return (x >> vec4u(23u)) & vec4u(255u);
}

fn are_zero(x: vec4u) -> vec4<bool> {
    return (x & vec4u(MAGNITUDE)) == vec4u(0u);
}

fn are_finite(x: vec4u) -> vec4<bool> {
    return fields(x) != vec4u(255u);
}

fn are_nan(x: vec4u) -> vec4<bool> {
    return (x & vec4u(MAGNITUDE)) > vec4u(INFINITY);
}

fn joined(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(min(a.x, b.x), max(a.y, b.y));
}

fn with_exponents(range: vec2u, x: vec4u) -> vec2u {
    let high = fields(x);
    let low = select(high, vec4u(255u), are_zero(x));
    let least = min(low.xy, low.zw);
    let greatest = max(high.xy, high.zw);
    return joined(range, vec2u(min(least.x, least.y), max(greatest.x, greatest.y)));
}

// Whether sums of such products are multiples of 2^-126, and far from overflow.
fn have_tame_products(a: vec2u, b: vec2u) -> bool {
    return (min(a.x, b.x) >= 24u) & (a.x + b.x >= 174u) & (max(a.y, b.y) <= 250u) & (a.y + b.y <= 360u);
}
