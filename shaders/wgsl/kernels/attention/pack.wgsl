// Widens four tokens of two tensors, and turns them into a panel. For each tensor, that has a line for each
// element with a lane for each token, and then the range of its exponents. Positions are (sequence, head, 0, token).

struct Args {
    // The elements in a row of each tensor.
    sizes: vec2u,
    // Whether a token of the second that is not finite makes the first's NaN.
    taints: u32,
}

fn source(tensor: u32, index: u32) -> vec4u {
    if tensor == 0u {
        return wide_first[index];
    }
    return wide_second[index];
}

fn visit(at: vec4u, count: vec4u) {
    let panel = block_offset_of(params.views[0], at) / 4u;
    let starts = vec2u(block_offset_of(params.views[1], at), block_offset_of(params.views[2], at)) / 4u;
    widen_first(at, params.args.sizes.x, starts.x);
    widen_second(at, params.args.sizes.y, starts.y);

    let all_quads = (params.args.sizes + 3u) / 4u;
    var line = panel;
    var is_bad = vec4<bool>();
    for (var tensor = 0u; tensor < 2u; tensor++) {
        let quads = select(all_quads.x, all_quads.y, tensor == 1u);
        let start = select(starts.x, starts.y, tensor == 1u);
        var range = NO_EXPONENTS;
        is_bad = vec4<bool>();
        for (var quad = start; quad < start + quads; quad++) {
            let a = source(tensor, quad);
            let b = source(tensor, quad + quads);
            let c = source(tensor, quad + 2u * quads);
            let d = source(tensor, quad + 3u * quads);
            panels[line] = vec4u(a.x, b.x, c.x, d.x);
            panels[line + 1u] = vec4u(a.y, b.y, c.y, d.y);
            panels[line + 2u] = vec4u(a.z, b.z, c.z, d.z);
            panels[line + 3u] = vec4u(a.w, b.w, c.w, d.w);
            line += 4u;
            range = with_exponents(with_exponents(with_exponents(with_exponents(range, a), b), c), d);
            is_bad |= !vec4(all(are_finite(a)), all(are_finite(b)), all(are_finite(c)), all(are_finite(d)));
        }
        panels[line] = vec4u(range, 0u, 0u);
        line++;
    }
    if params.args.taints != 0u && any(is_bad) {
        panels[panel] = select(panels[panel], vec4u(NAN), is_bad);
        panels[panel + 4u * all_quads.x] = ALL_EXPONENTS.xyxy;
    }
}
