// Folds packed spans into one total, in integers, if the native kernel has left it as it was. Positions
// are (0, item, row, column).

fn repaired(at: vec4u, old: u32) -> u32 {
    let args = params.args;
    let item = at.y;
    let i = 2u * item * args.pitch_a + at.z;
    let j = args.bounds_b + 2u * item * args.pitch_b + at.w;
    let found = above_floor(vec4u(bounds[i], bounds[j], bounds[i + args.pitch_a], bounds[j + args.pitch_b]));
    if args.integer_only == 0u && !out_of_range(found.xxxx + found.y, found.zzzz + found.w).x {
        return old;
    }

    var total = select(old, 0u, args.fresh != 0u);
    for (var span = 0u; span * args.span_lines < args.lines; span++) {
        var sum = 0u;
        let end = min((span + 1u) * args.span_lines, args.lines) << args.paired;
        for (var k = (span * args.span_lines) << args.paired; k < end; k++) {
            let line = value_line(item, k >> args.paired);
            let words = vec2u(a[line * args.pitch_a + at.z], b[line * args.pitch_b + at.w]);
            let halves = select(words << vec2u(16u), words & vec2u(0xFFFF0000u), (k & 1u) == 1u);
            let factors = select(words, halves, args.paired == 1u);
            sum = soft_fma(factors.x, factors.y, sum);
        }
        let line = scale_line(item, span);
        let of_a = a[args.scales_a + line * args.pitch_a + at.z];
        let of_b = b[args.scales_b + line * args.pitch_b + at.w];
        total = soft_fma(sum, soft_mul(of_a, of_b), total);
    }
    return total;
}
