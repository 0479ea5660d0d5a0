// Threefry-2x32 with 20 rounds.

fn threefry_round(state: vec2u, rotation: u32) -> vec2u {
    let sum = state.x + state.y;
    return vec2u(sum, ((state.y << rotation) | (state.y >> (32u - rotation))) ^ sum);
}

fn four_rounds(state: vec2u, rotations: vec4u) -> vec2u {
    let halfway = threefry_round(threefry_round(state, rotations.x), rotations.y);
    return threefry_round(threefry_round(halfway, rotations.z), rotations.w);
}

fn threefry(key: vec2u, counter: vec2u) -> vec2u {
    let odd = vec4u(13u, 15u, 26u, 6u);
    let even = vec4u(17u, 29u, 16u, 24u);
    let parity = key.x ^ key.y ^ 0x1BD11BDAu;
    var state = four_rounds(counter + key, odd) + vec2u(key.y, parity + 1u);
    state = four_rounds(state, even) + vec2u(parity, key.x + 2u);
    state = four_rounds(state, odd) + vec2u(key.x, key.y + 3u);
    state = four_rounds(state, even) + vec2u(key.y, parity + 4u);
    return four_rounds(state, odd) + vec2u(parity, key.x + 5u);
}

// The 16 random bits of an element.
fn random_bits(key: vec2u, row: u32, col: u32) -> u32 {
    let words = threefry(key, vec2u(row, col / 4u));
    return (select(words.x, words.y, (col & 2u) != 0u) >> (16u * (col & 1u))) & 0xFFFFu;
}
