// The random bits of a position of a formula.

fn random_bits_at(at: vec4u) -> u32 {
    let position = params.origin + at;
    let row = (position.x * params.args.planes + position.y) * params.args.rows + position.z;
    return random_bits(vec2u(key_at(at), key_get(key_offset(at) + 1u)), row, position.w);
}
