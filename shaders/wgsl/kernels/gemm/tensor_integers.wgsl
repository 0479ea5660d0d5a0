// A span in integers, which serves every type and rule.

fn spread(pair: vec2u) -> vec4u {
    return (pair.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u);
}

// Buffers hold pairs of words.
fn rows_at(at: vec4u, k: u32) -> vec4u {
    let index = first_indices(at, k).x;
    if is_paired() {
        return spread(a[index / 4u]);
    }
    return vec4u(a[index / 2u], a[index / 2u + 1u]);
}

fn cols_at(at: vec4u, k: u32) -> vec4u {
    let index = first_indices(at, k).y;
    if is_paired() {
        return spread(b[index / 4u]);
    }
    return vec4u(b[index / 2u], b[index / 2u + 1u]);
}

fn sum_span(c: array<vec4u, 4>, at: vec4u, first: u32, end: u32) -> array<vec4u, 4> {
    var sums = c;
    for (var start = first; start < end; start += params.args.block) {
        sums = add_block(sums, at, start, min(start + params.args.block, end));
    }
    return sums;
}
