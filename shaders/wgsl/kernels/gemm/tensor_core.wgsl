// Sums spans as a tensor core does, and folds them into the totals. The rule is integer arithmetic
// by nature, so this kernel has no native form. An invocation has 4 x 4 outputs, and positions are
// (0, item, row, column).

struct Args {
    // The chip's row of parameters.
    block: u32,
    aligned_bits: u32,
    result_bits: u32,
    min_exponent: i32,
    // Buffers are [item][line][pitch].
    pitch_a: u32,
    pitch_b: u32,
    // Values of k that are packed now, that an item has room for, and that a span has.
    depth: u32,
    capacity: u32,
    span: u32,
    span_capacity: u32,
    // Whether the totals start from +0, and whether what they held begins the first span.
    fresh: u32,
    continues: u32,
    folds_scales: u32,
}

fn spread(pair: vec2u) -> vec4u {
    return (pair.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u);
}

// Buffers hold pairs of words.
fn rows_at(at: vec4u, k: u32) -> vec4u {
    let index = (at.y * params.args.capacity + k) * params.args.pitch_a + at.z;
    if PAIRED {
        return spread(a[index / 4u]);
    }
    return vec4u(a[index / 2u], a[index / 2u + 1u]);
}

fn cols_at(at: vec4u, k: u32) -> vec4u {
    let index = (at.y * params.args.capacity + k) * params.args.pitch_b + at.w;
    if PAIRED {
        return spread(b[index / 4u]);
    }
    return vec4u(b[index / 2u], b[index / 2u + 1u]);
}

fn total_index(at: vec4u, row: u32) -> u32 {
    let line = at.y * params.extent.z + at.z + row;
    return (line * params.args.pitch_b + at.w) / 4u;
}

fn visit(at: vec4u, count: vec4u) {
    let args = params.args;
    for (var span = 0u; span * args.span < args.depth; span++) {
        var sums = array<vec4u, 4>();
        if span == 0u && args.continues != 0u {
            for (var row = 0u; row < count.z; row++) {
                sums[row] = totals[total_index(at, row)];
            }
        }
        let end = min((span + 1u) * args.span, args.depth);
        for (var start = span * args.span; start < end; start += args.block) {
            sums = add_block(sums, at, start, min(start + args.block, end));
        }

        let line = at.y * args.span_capacity + span;
        for (var row = 0u; row < count.z; row++) {
            var total = select(totals[total_index(at, row)], vec4u(0u), span == 0u && args.fresh != 0u);
            let row_scale = scale_a[line * args.pitch_a + at.z + row];
            for (var col = 0u; col < count.w; col++) {
                var folded: u32;
                if args.folds_scales != 0u {
                    let scale = f_mul(row_scale, scale_b[line * args.pitch_b + at.w + col]);
                    folded = f_fma(sums[row][col], scale, total[col]);
                } else {
                    folded = f_add(total[col], sums[row][col]);
                }
                // FXC cannot store to `total[col]`.
                total = select(total, vec4u(folded), vec4u(col) == vec4u(0u, 1u, 2u, 3u));
            }
            totals[total_index(at, row)] = total;
        }
    }
}
