// Turns four tokens of two tensors into a panel. For each tensor, that has a line for each element with a
// lane for each token, and then the range of its exponents. It also stores their rows in f32. Zeros pad
// both the tokens and their elements to quads. Positions are (sequence, head, 0, token).

struct Args {
    // The elements in a row of each tensor.
    sizes: vec2u,
    // Whether a token of the second that is not finite makes the first's NaN.
    taints: u32,
}

const PANELS = 0u;
const WIDE_FIRST = 1u;
const WIDE_SECOND = 2u;

// Four elements of a token, which may be padding.
fn quad_of(tensor: u32, at: vec4u, quad: u32) -> vec4u {
    let size = select(params.args.sizes.x, params.args.sizes.y, tensor == 1u);
    let wanted = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let place = min(at, params.extent - 1u);
    var codes: vec4u;
    if tensor == 0u {
        let i = first_offset(place) + min(wanted, vec4u(size - 1u));
        codes = vec4u(first_get(i.x), first_get(i.y), first_get(i.z), first_get(i.w));
    } else {
        let i = second_offset(place) + min(wanted, vec4u(size - 1u));
        codes = vec4u(second_get(i.x), second_get(i.y), second_get(i.z), second_get(i.w));
    }
    let encoding = encoding_of(tensor);
    let wide = vec4u(widen(encoding, codes.x), widen(encoding, codes.y), widen(encoding, codes.z), widen(encoding, codes.w));
    let end = select(0u, size, at.w < params.extent.w);
    return select(vec4u(), select(wide, vec4u(NAN), are_nan(wide)), wanted < vec4u(end));
}

fn encoding_of(tensor: u32) -> Encoding {
    if tensor == 0u {
        return first_encoding();
    }
    return second_encoding();
}

// Reads a quad of one of the four tokens, and stores it in its row.
fn widened(tensor: u32, at: vec4u, token: u32, quad: u32, quads: u32) -> vec4u {
    let values = quad_of(tensor, at + vec4u(0u, 0u, 0u, token), quad);
    if tensor == 0u {
        wide_first[block_offset_of(params.views[WIDE_FIRST], at) / 4u + token * quads + quad] = values;
    } else {
        wide_second[block_offset_of(params.views[WIDE_SECOND], at) / 4u + token * quads + quad] = values;
    }
    return values;
}

fn visit(at: vec4u, count: vec4u) {
    let panel = block_offset_of(params.views[PANELS], at) / 4u;
    let all_quads = (params.args.sizes + 3u) / 4u;
    var line = panel;
    var is_bad = vec4<bool>();
    for (var tensor = 0u; tensor < 2u; tensor++) {
        let quads = select(all_quads.x, all_quads.y, tensor == 1u);
        var range = NO_EXPONENTS;
        is_bad = vec4<bool>();
        for (var quad = 0u; quad < quads; quad++) {
            let a = widened(tensor, at, 0u, quad, quads);
            let b = widened(tensor, at, 1u, quad, quads);
            let c = widened(tensor, at, 2u, quad, quads);
            let d = widened(tensor, at, 3u, quad, quads);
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
