// What printed formulas call.

struct Args {
    // Two vectors for each pass.
    parameters: array<vec4u, 8>,
    divisors: vec4u,
    // The second and third sides of the whole box.
    planes: u32,
    rows: u32,
    // The invocations that share a line, and whether that is a column.
    team: u32,
    per_column: u32,
}

// An integer that orders as the floats do, and is 0 for both zeros.
fn signed_order(x: u32) -> i32 {
    let magnitude = i32(x & MAGNITUDE);
    return select(magnitude, -magnitude, x >= SIGN);
}

fn are_ordered(a: u32, b: u32) -> bool {
    return max(a & MAGNITUDE, b & MAGNITUDE) <= INFINITY;
}
