// What the epilogues share. They repair the last step along K on their way, if it has any lines.

// Parts are added from +0 even if there is only one, which turns -0 into +0.
fn total_at(at: vec4u) -> u32 {
    var total = totals_at(at);
    if params.args.lines != 0u {
        total = repaired(params.origin + at, total);
    }
    return select(total, 0u, is_zero(total));
}
