// Packs rows of both operands. Positions are (0, item, k, row), with the rows of B after those of A.
//
// It also leaves the integer kernel one workgroup, which hands on the baton if there is nothing to repair.

struct Side {
    // The rows of this launch, and where the first is in a packed line.
    rows: u32,
    first_row: u32,
    pitch: u32,
    // Where its scales start in `packed`, and its bounds in `bounds`.
    scales: u32,
    bounds: u32,
    // The strides from row to row, and from one block of rows to the next.
    value_stride: u32,
    scale_stride: u32,
    block_rows: u32,
    // How far into such a block the first row is.
    phase: u32,
}

struct Args {
    a: Side,
    @align(16) b: Side,
    // The values of k in this step, in a line and in a span.
    @align(16) depth: u32,
    per_line: u32,
    span: u32,
    // Lines and spans that an item has room for.
    capacity: u32,
    span_capacity: u32,
    // Zeros follow the last line, up to so many.
    padded_lines: u32,
    floor: u32,
}

fn visit(first: vec4u, count: vec4u) {
    let at = params.origin + first;
    if all(at == vec4u()) {
        for (var axis = 0u; axis < 3u; axis++) {
            atomicStore(&integer_groups_words[axis], 1u);
        }
    }
    if at.w < params.args.a.rows {
        pack_a(first, count.z, at.w);
    } else {
        pack_b(first, count.z, at.w - params.args.a.rows);
    }
}
