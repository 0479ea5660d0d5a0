// The total of a team's terms. A template: PASS and TAKES_MAX are filled in.

fn total_PASS(first: vec4u, local: u32) -> u32 {
    let step = select(vec4u(0u, 0u, 0u, 1u), vec4u(0u, 0u, 1u, 0u), params.args.per_column != 0u);
    // A binary counter: level n holds the total of 2^n terms while bit n of their number is set. A run
    // is a power of two, so its last term carries through all levels.
    var waiting: array<u32, FOLD_LEVELS + 1u>;
    var total = 0u;
    for (var index = 0u; index < max(params.run.z, params.run.w); index++) {
        let at = first + step * index;
        let value = term_PASS(min(at, params.extent - 1u));
        total = select(select(0u, INFINITY | SIGN, TAKES_MAX), value, all(at < params.extent));
        let carries = countTrailingZeros(index + 1u);
        for (var level = 0u; level < carries; level++) {
            total = combine(TAKES_MAX, waiting[level], total);
        }
        waiting[carries] = total;
    }
    return f_div(f_add(0u, team_total(TAKES_MAX, total, local)), params.args.divisors[PASS]);
}
