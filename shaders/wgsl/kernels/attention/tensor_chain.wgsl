// 4 x 4 chains of a tensor-core profile.

// Values of the inputs' type, as the words of tensor_word.wgsl.
fn as_words(x: vec4u) -> vec4u {
    let field = max(fields(x), vec4u(1u));
    let own_field = max(field, vec4u(u32(128 - params.args.inputs.bias)));
    let significand = ((x & vec4u(MAGNITUDE)) - ((field - 1u) << vec4u(23u))) >> min(3u + own_field - field, vec4u(31u));
    let finite = select(((WORD_BIAS - 127u + own_field) << vec4u(21u)) | significand, ZEROS, are_zero(x));
    let special = select(vec4u(WORD_INFINITY), vec4u(WORD_NAN), are_nan(x));
    return select(special, finite, are_finite(x)) | (x & vec4u(SIGN));
}

fn rows_at(at: vec4u, k: u32) -> vec4u {
    return as_words(finite_left_at(at, k));
}

fn cols_at(at: vec4u, k: u32) -> vec4u {
    return as_words(right_at(at, k));
}

fn chain(at: vec4u, depth: u32, is_tame: bool) -> array<vec4u, 4> {
    var sums = array<vec4u, 4>();
    for (var start = 0u; start < depth; start += params.args.block) {
        sums = add_block(sums, at, start, min(start + params.args.block, depth));
    }
    return sums;
}
