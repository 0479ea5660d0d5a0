// The steps of layer_math.rs, in the same order. A name there has `_of` added here.

struct Args {
    k: vec4u,
    key: vec2u,
    threshold: u32,
    divisor: u32,
    // The second and third sides of the whole box.
    planes: u32,
    rows: u32,
}

fn f_sub(a: u32, b: u32) -> u32 {
    return f_add(a, b ^ SIGN);
}

// x > 0, which a NaN is not.
fn is_positive(x: u32) -> bool {
    return x - 1u < INFINITY;
}

fn exp_of_minus(x: u32) -> u32 {
    return select(exp_of_half_gap(f_mul(x, HALF)), NAN, is_nan(x));
}

fn weighted(a: u32, b: u32) -> u32 {
    return f_mul(a, f_sub(b, params.args.k.x));
}

fn identity_of(at: vec4u, x: u32) -> u32 {
    return x;
}

fn blend_of(at: vec4u, a: u32, b: u32) -> u32 {
    return f_add(f_mul(a, params.args.k.x), f_mul(b, params.args.k.y));
}

fn product_of(at: vec4u, a: u32, b: u32) -> u32 {
    return weighted(a, b);
}

fn choose_of(at: vec4u, flag: u32, a: u32, b: u32) -> u32 {
    return select(a, b, is_zero(flag));
}

fn rotate_of(at: vec4u, own: u32, cosine: u32, other: u32, sine: u32) -> u32 {
    return f_add(f_mul(own, cosine), f_mul(f_mul(other, sine), params.args.k.x));
}

fn inverse_root_of(at: vec4u, variance: u32) -> u32 {
    return f_div(ONE, f_sqrt(f_add(variance, params.args.k.x)));
}

fn squared_deviation_of(at: vec4u, x: u32, mean: u32) -> u32 {
    let deviation = f_sub(x, mean);
    return f_mul(deviation, deviation);
}

fn normalized_of(at: vec4u, x: u32, mean: u32, factor: u32, gamma: u32, beta: u32) -> u32 {
    return f_add(weighted(f_mul(f_sub(x, mean), factor), gamma), beta);
}

fn norm_term_of(at: vec4u, x: u32, mean: u32, factor: u32, gamma: u32, dy: u32) -> u32 {
    return f_mul(weighted(dy, gamma), f_mul(f_sub(x, mean), factor));
}

fn norm_gradient_of(
    at: vec4u, x: u32, mean: u32, factor: u32, gamma: u32, dy: u32, offset: u32, slope: u32,
) -> u32 {
    let along = f_mul(f_mul(f_sub(x, mean), factor), slope);
    return f_mul(f_sub(f_sub(weighted(dy, gamma), offset), along), factor);
}

fn mask_of(at: vec4u, query: u32, key: u32, query_pads: u32, key_pads: u32) -> u32 {
    return select(0u, ONE, is_positive(f_sub(key, query)) || !is_zero(query_pads | key_pads));
}

fn score_of(at: vec4u, x: u32, mask: u32) -> u32 {
    return select(INFINITY | SIGN, f_mul(x, params.args.k.x), is_zero(mask));
}

fn exponential_of(at: vec4u, x: u32, mask: u32, largest: u32) -> u32 {
    if !is_zero(mask) {
        return 0u;
    }
    return exp_of_minus(f_sub(largest, f_mul(x, params.args.k.x)));
}

fn softmax_of(at: vec4u, x: u32, mask: u32, largest: u32, sum: u32) -> u32 {
    return select(0u, f_div(exponential_of(at, x, mask, largest), sum), is_zero(mask));
}

fn softmax_gradient_of(at: vec4u, p: u32, dp: u32, total: u32) -> u32 {
    return f_mul(f_mul(p, f_sub(dp, total)), params.args.k.x);
}

struct Sigmoid {
    value: u32,
    spread: u32,
    clamped: u32,
    square: u32,
}

fn sigmoid(x: u32) -> Sigmoid {
    let clamped = select(min(x & MAGNITUDE, SWISH_LIMIT) | (x & SIGN), NAN, is_nan(x));
    let square = f_mul(clamped, clamped);
    let u = f_mul(clamped, f_add(params.args.k.y, f_mul(params.args.k.z, square)));
    let power = exp_of_minus(u);
    let larger = f_div(ONE, f_add(ONE, power));
    let smaller = f_mul(power, larger);
    return Sigmoid(select(larger, smaller, u >= SIGN), f_mul(smaller, larger), clamped, square);
}

fn swish_of(at: vec4u, x: u32, gate: u32) -> u32 {
    let s = sigmoid(x);
    return weighted(f_mul(select(x, s.clamped, x >= SIGN), s.value), gate);
}

fn swish_gradient_of(at: vec4u, x: u32, gate: u32, dy: u32) -> u32 {
    let s = sigmoid(x);
    let inner = f_mul(s.clamped, f_add(params.args.k.y, f_mul(params.args.k.w, s.square)));
    return weighted(f_mul(f_add(s.value, f_mul(inner, s.spread)), dy), gate);
}

fn rectified(x: u32) -> u32 {
    return select(0u, x, is_positive(x) || is_nan(x));
}

fn rectify_of(at: vec4u, x: u32, gate: u32) -> u32 {
    let y = rectified(x);
    return weighted(select(f_mul(y, y), y, is_zero(params.args.k.y)), gate);
}

fn rectify_gradient_of(at: vec4u, x: u32, gate: u32, dy: u32) -> u32 {
    let y = rectified(x);
    let slope = select(f_add(y, y), select(y, ONE, is_positive(x)), is_zero(params.args.k.y));
    return weighted(f_mul(slope, dy), gate);
}

fn second_moment_of(at: vec4u, mean: u32, gradient: u32) -> u32 {
    return blend_of(at, mean, f_mul(gradient, gradient));
}

fn adam_step_of(at: vec4u, weight: u32, first: u32, second: u32) -> u32 {
    let k = params.args.k;
    let direction = f_div(first, f_add(f_mul(f_sqrt(second), k.y), k.z));
    return f_sub(f_mul(weight, k.x), f_mul(direction, k.w));
}

fn root_of(at: vec4u, x: u32) -> u32 {
    return f_sqrt(x);
}

fn clip_factor_of(at: vec4u, norm: u32) -> u32 {
    let factor = f_div(params.args.k.x, f_add(norm, params.args.k.y));
    return select(factor, ONE, is_positive(factor) && factor > ONE);
}

fn usable_ratio(amax: u32, ratio: u32, fallback: u32) -> u32 {
    let bounded = select(ratio, F32.max_finite, ratio == INFINITY);
    return select(fallback, bounded, is_positive(amax) && is_finite(amax));
}

fn multiplier_of(at: vec4u, found: u32) -> u32 {
    let k = params.args.k;
    let amax = select(found, k.y, is_positive(f_sub(k.y, found)));
    let ratio = usable_ratio(amax, f_div(k.x, amax), ONE);
    return select(ratio & INFINITY, ratio, is_zero(k.z));
}

fn next_scale_of(at: vec4u, amax: u32, latest: u32, old: u32) -> u32 {
    let k = params.args.k;
    let next = usable_ratio(amax, f_div(f_div(k.x, amax), k.y), old);
    return select(next, old, is_zero(f_add(latest, k.z)));
}

fn dropout_of(at: vec4u, x: u32, residual: u32) -> u32 {
    let position = params.origin + at;
    let row = (position.x * params.args.planes + position.y) * params.args.rows + position.z;
    let is_dropped = random_bits(params.args.key, row, position.w) < params.args.threshold;
    let y = select(f_mul(x, params.args.k.x), 0u, is_dropped);
    return select(f_add(y, residual), y, is_zero(params.args.k.y));
}
