// Lays up to seven matrices side by side.

struct Args {
    // For each source: the column at which it starts, and the stride of its columns.
    pieces: array<vec4u, 7>,
}

fn element(at: vec4u) -> u32 {
    let col = params.origin.w + at.w;
    let pieces = params.args.pieces;
    if col >= pieces[6].x { return in6_get(in6_offset(at) + within(pieces[6], col)); }
    if col >= pieces[5].x { return in5_get(in5_offset(at) + within(pieces[5], col)); }
    if col >= pieces[4].x { return in4_get(in4_offset(at) + within(pieces[4], col)); }
    if col >= pieces[3].x { return in3_get(in3_offset(at) + within(pieces[3], col)); }
    if col >= pieces[2].x { return in2_get(in2_offset(at) + within(pieces[2], col)); }
    if col >= pieces[1].x { return in1_get(in1_offset(at) + within(pieces[1], col)); }
    return in0_get(in0_offset(at) + within(pieces[0], col));
}

fn within(piece: vec4u, col: u32) -> u32 {
    return (col - piece.x) * piece.y;
}
