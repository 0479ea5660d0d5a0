// Turns four tokens of two tensors, which have been widened and padded to quads, into a panel. For each
// tensor, that has a line for each element with a lane for each token, and then the range of its exponents.

struct Args {
    // The quads in a row of each tensor.
    first_quads: u32,
    second_quads: u32,
    // Whether a token of the second that is not finite makes the first's NaN.
    taints: u32,
}

fn source(tensor: u32, index: u32) -> vec4u {
    if tensor == 0u {
        return first[index];
    }
    return second[index];
}

fn visit(at: vec4u, count: vec4u) {
    let panel = offset_of(params.views[0], at) / 4u;
    var line = panel;
    var is_bad = vec4<bool>();
    for (var tensor = 0u; tensor < 2u; tensor++) {
        let quads = select(params.args.first_quads, params.args.second_quads, tensor == 1u);
        let start = select(offset_of(params.views[1], at), offset_of(params.views[2], at), tensor == 1u) / 4u;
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
        panels[panel + 4u * params.args.first_quads] = ALL_EXPONENTS.xyxy;
    }
}
