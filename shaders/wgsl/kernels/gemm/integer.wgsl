// Repairs the totals where they lie, for a step along K that is not followed by the epilogue.

fn visit(at: vec4u, count: vec4u) {
    let index = (at.y * params.args.rows + at.z) * params.args.pitch_b + at.w;
    totals[index] = repaired(at, totals[index]);
}
