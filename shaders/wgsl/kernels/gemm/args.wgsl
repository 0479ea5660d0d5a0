// What the kernels that multiply share. Buffers are [item][line][pitch] of 32-bit values.

struct Args {
    // The workgroups of the integer kernel.
    integer_groups: vec3u,
    // Whether the integer kernel takes every output, not only those out of range.
    integer_only: u32,
    rows: u32,
    pitch_a: u32,
    pitch_b: u32,
    // Lines that are packed now, that an item has room for, and that a span has.
    lines: u32,
    capacity: u32,
    span_lines: u32,
    // Spans that an item has room for.
    span_capacity: u32,
    // Whether a line holds two values of k as bf16, rather than one as f32.
    paired: u32,
    // Whether the totals start from +0.
    fresh: u32,
    depth_limit: u32,
    // Where the bounds of B start, after those of A.
    bounds_b: u32,
    // What packing has added to each bound. Those of earlier products lie below it, so none need be cleared.
    floor: u32,
    // Where the scales of each operand start, after its values.
    scales_a: u32,
    scales_b: u32,
}

fn above_floor(stored: vec4u) -> vec4u {
    return max(stored, vec4u(params.args.floor)) - params.args.floor;
}

// Leaves 37 binades for the sum of any number of products.
const HEIGHT_LIMIT = 90u;

// Which of four outputs native floats could get wrong, from the bounds of their rows.
fn out_of_range(depths: vec4u, heights: vec4u) -> vec4<bool> {
    return (depths > vec4u(params.args.depth_limit)) | (heights > vec4u(HEIGHT_LIMIT));
}

fn value_line(item: u32, line: u32) -> u32 {
    return item * params.args.capacity + line;
}

fn scale_line(item: u32, span: u32) -> u32 {
    return item * params.args.span_capacity + span;
}
