// Folds packed spans into one total, in integers. Positions are (0, item, row, column).
// After the native kernel, it runs only if an output was out of range, and only on those.

fn visit(at: vec4u, count: vec4u) {
    let args = params.args;
    let item = at.y;
    let bounds_i = 2u * item * args.pitch_a + at.z;
    let bounds_j = args.bounds_b + 2u * item * args.pitch_b + at.w;
    let depth = bounds[bounds_i] + bounds[bounds_j];
    let height = bounds[bounds_i + args.pitch_a] + bounds[bounds_j + args.pitch_b];
    if args.integer_only == 0u && !out_of_range(vec4u(depth), vec4u(height)).x {
        return;
    }

    let index = (item * args.rows + at.z) * args.pitch_b + at.w;
    var total = select(totals[index], 0u, args.fresh != 0u);
    for (var span = 0u; span * args.span_lines < args.lines; span++) {
        var sum = 0u;
        let end = min((span + 1u) * args.span_lines, args.lines) << args.paired;
        for (var k = (span * args.span_lines) << args.paired; k < end; k++) {
            let line = value_line(item, k >> args.paired);
            let words = vec2u(a[line * args.pitch_a + at.z], b[line * args.pitch_b + at.w]);
            let halves = select(words << vec2u(16u), words & vec2u(0xFFFF0000u), (k & 1u) == 1u);
            let factors = select(words, halves, args.paired == 1u);
            sum = f_fma(factors.x, factors.y, sum);
        }
        let line = scale_line(item, span);
        let scale = f_mul(scale_a[line * args.pitch_a + at.z], scale_b[line * args.pitch_b + at.w]);
        total = f_fma(sum, scale, total);
    }
    totals[index] = total;
}
