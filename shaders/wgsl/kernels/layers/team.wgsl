// A team is a power of two of invocations that share a row, or a column. Each combines a run of terms,
// and their totals meet in the workgroup's memory. Past the end of a line, terms are those that change
// nothing, so all invocations take the same loops, as FXC demands around a barrier.

const INVOCATIONS = WORKGROUP_SIZE;

var<workgroup> partials: array<u32, INVOCATIONS>;

fn order_key(x: u32) -> u32 {
    return select(select(x | SIGN, ~x, x >= SIGN), 0xFFFFFFFFu, is_nan(x));
}

fn combine(takes_max: bool, left: u32, right: u32) -> u32 {
    if takes_max {
        return select(right, left, order_key(left) > order_key(right));
    }
    return f_add(left, right);
}

// How far apart two neighbours of a team are in their workgroup.
fn spacing() -> u32 {
    return select(1u, 1u << params.log2_lanes, params.args.per_column != 0u);
}

// The bits of `local` that tell the members of a team apart.
fn member_bits() -> u32 {
    return (params.args.team - 1u) * spacing();
}

// Whether this invocation, whose run starts at `first`, stores its team's totals.
fn leads(first: vec4u, local: u32) -> bool {
    return (local & member_bits()) == 0u && all(first < params.extent);
}

// Combines the members' values in pairs, level by level, and gives all of them the result.
fn team_total(takes_max: bool, own: u32, local: u32) -> u32 {
    let members = member_bits();
    workgroupBarrier();
    partials[local] = own;
    for (var gap = spacing(); gap <= members; gap *= 2u) {
        workgroupBarrier();
        if (local & members & (2u * gap - 1u)) == 0u {
            partials[local] = combine(takes_max, partials[local], partials[local + gap]);
        }
    }
    workgroupBarrier();
    return partials[local & ~members];
}
