// Stores the rows of four tokens in f32, from `start` on. Zeros pad both the tokens and their elements
// to quads. A template: NAME is filled in.

fn widen_NAME(at: vec4u, size: u32, start: u32) {
    let quads = (size + 3u) / 4u;
    let encoding = NAME_encoding();
    for (var index = 0u; index < 4u * quads; index++) {
        let token = at.w + index / quads;
        let wanted = 4u * (index % quads) + vec4u(0u, 1u, 2u, 3u);
        let i = NAME_offset(vec4u(at.xyz, min(token, params.extent.w - 1u))) + min(wanted, vec4u(size - 1u));
        let wide = vec4u(
            widen(encoding, NAME_get(i.x)),
            widen(encoding, NAME_get(i.y)),
            widen(encoding, NAME_get(i.z)),
            widen(encoding, NAME_get(i.w)),
        );
        let is_real = wanted < vec4u(select(0u, size, token < params.extent.w));
        wide_NAME[start + index] = select(vec4u(), select(wide, vec4u(NAN), are_nan(wide)), is_real);
    }
}
