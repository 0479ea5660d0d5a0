// Adds a tile's share to one gradient of its owners, or stores the gradient of its scores.

fn run(group: vec3u, local: u32) {
    let args = params.args;
    let place = place_of(group, local);
    let others = select(0u, args.others, any(place.exists));
    let is_of_values = args.summed == SUMS_VALUE_GRADIENT;
    var range = NO_EXPONENTS;
    for (var quad = place.part; 4u * quad < others; quad += PARTS) {
        // The first round leaves probabilities, and the second turns them into gradients.
        var hidden_bits = ZEROS;
        for (var round = 0u; round < select(2u, 1u, is_of_values); round++) {
            var sums = products(place, quad, round);
            for (var index = 4u * quad; index < min(4u * quad + 4u, others); index++) {
                let state = offsets_of(params.views[TOTALS], place) + index * args.totals_pitch;
                let slot = index * OWNER_QUADS + place.quad;
                let is_last = is_of_values | (round == 1u);
                var is_dropped = vec4<bool>();
                if is_last {
                    is_dropped = are_dropped(place, index);
                }
                var left = weights[slot];
                var right = totals_at(state + 1u + round);
                if round == 0u {
                    let scores = score(place, index, sums[index % 4u]);
                    hidden_bits |= vec4u(scores == HIDDEN) << vec4u(index % 4u);
                    left = rounded(exp2_below(scores, totals_at(state)));
                } else {
                    right = any_fma(select(sums[index % 4u], ZEROS, is_dropped), vec4u(args.kept_factor), negated(right));
                }
                let is_hidden = ((hidden_bits >> vec4u(index % 4u)) & vec4u(1u)) != ZEROS;
                let is_zero = is_hidden | (is_dropped & vec4(is_of_values));
                let result = any_fma(select(left, ZEROS, is_zero), select(right, ZEROS, is_zero), ZEROS);
                let weight = select(result, rounded(result), is_last);
                weights[slot] = weight;
                range = with_exponents(range, select(ZEROS, weight, is_last));
                if is_last && args.summed == SUMS_SCORE_GRADIENT {
                    set_out(place, offsets_of(params.views[OUT], place) + index, result);
                }
            }
        }
    }
    findings[local] = range.xyxy;
    workgroupBarrier();

    if others == 0u || 4u * place.part >= args.width {
        return;
    }
    for (var part = 0u; part < PARTS; part++) {
        range = joined(range, findings[part * OWNER_QUADS + place.quad].xy);
    }
    let is_tame = have_tame_products(exponents_of_others(place, u32(is_of_values)), range);
    for (var quad = place.part; 4u * quad < args.width; quad += PARTS) {
        var sums = weighted(place, WEIGHTS, quad, is_tame);
        for (var col = 4u * quad; col < min(4u * quad + 4u, args.width); col++) {
            let at = offsets_of(params.views[OUT], place) + col;
            set_out(place, at, any_fma(sums[col % 4u], ONES, out_at(at)));
        }
    }
}
