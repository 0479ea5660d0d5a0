// Folds a tile of keys into the sums and the totals of its queries.

// Weights lie from 2^-33 to 1, and so does the 1 of their own sum.
const WEIGHT_EXPONENTS = vec2u(94u, 127u);

fn run(group: vec3u, local: u32) {
    let place = place_of(group, local);
    let others = select(0u, params.args.others, any(place.exists));
    var tile_top = LOWEST;
    for (var quad = place.part; 4u * quad < others; quad += PARTS) {
        var sums = products(place, quad, 0u);
        for (var index = 4u * quad; index < min(4u * quad + 4u, others); index++) {
            let scores = score(place, index, sums[index % 4u]);
            tile_top = larger(tile_top, scores);
            weights[index * OWNER_QUADS + place.quad] = scores;
        }
    }
    findings[local] = tile_top;
    workgroupBarrier();

    for (var part = 0u; part < PARTS; part++) {
        tile_top = larger(tile_top, findings[part * OWNER_QUADS + place.quad]);
    }
    tile_top = ceiling(tile_top);
    for (var index = place.part; index < others; index += PARTS) {
        let weight = rounded(exp2_below(weights[index * OWNER_QUADS + place.quad], tile_top));
        weights[index * OWNER_QUADS + place.quad] = weight | select(ZEROS, vec4u(SIGN), are_dropped(place, index));
    }
    let state = offsets_of(params.views[TOTALS], place);
    let total = totals_at(state + 1u);
    let old_top = select(totals_at(state), LOWEST, are_zero(total));
    storageBarrier();
    workgroupBarrier();

    // The quad after the last is the sum of the weights.
    let quads = (params.args.width + 3u) / 4u;
    if others == 0u || place.part > quads {
        return;
    }
    let top = larger(old_top, tile_top);
    var old = ZEROS;
    var added = ZEROS;
    for (var which = 0u; which < 2u; which++) {
        old = added;
        // LOWEST is out of the native range, and the factor of an empty sum does not matter.
        let x = select(old_top, tile_top, which == 1u);
        added = exp2_below(select(x, HIDDEN, (x == LOWEST) & (top != LOWEST)), top);
    }
    let is_tame = have_tame_products(joined(exponents_of_others(place, 1u), vec2u(127u)), WEIGHT_EXPONENTS);
    for (var quad = place.part; quad <= quads; quad += PARTS) {
        let is_total = quad == quads;
        var sums = weighted(place, select(WEIGHTS, ROW_SUM, is_total), min(quad, quads - 1u), is_tame);
        let first = 4u * min(quad, quads - 1u);
        for (var col = first; col < select(min(first + 4u, params.args.width), first + 1u, is_total); col++) {
            let at = offsets_of(params.views[OUT], place) + col;
            var before = total;
            if !is_total {
                before = out_at(at);
            }
            let sum = any_fma(sums[col % 4u], added, any_fma(before, old, ZEROS));
            if is_total {
                set_totals(place, state, select(top, ZEROS, are_zero(sum)), sum);
            } else {
                set_out(place, at, sum);
            }
        }
    }
}

fn set_totals(place: Place, at: vec4u, top: vec4u, total: vec4u) {
    for (var lane = 0u; lane < 4u; lane++) {
        if place.exists[lane] {
            totals[at[lane]] = top[lane];
            totals[at[lane] + 1u] = total[lane];
        }
    }
}
