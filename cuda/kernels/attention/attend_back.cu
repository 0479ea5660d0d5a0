// One gradient of attention: that of the queries, the keys, the values or the scores.
#include "attention/task.cuh"

// Turns products into probabilities. For the values' gradient they are then ready. For the others, the sign
// marks one that is dropped, and a hidden one stays so.
INLINE void find_probabilities(Shared& shared, const Task& task, const Tokens& queries, const Tokens& keys) {
    const AttentionArgs& args = task.args;
    const u32 quads = (keys.count + 3) / 4;
    ROLLED
    for (u32 i = threadIdx.x; i < queries.count * quads; i += THREADS) {
        const u32 row = i / quads, quad = i % quads * 4, query = queries.first + row;
        const u64 totals = 3 * (queries.line + row * queries.pitch), draw = task.draw(query, keys.first + quad);
        const float top = read<float>(args.totals, totals), factor = read<float>(args.totals, totals + 1);
        if (quad == 0) shared.of_queries[0][row] = read<float>(args.totals, totals + 2);
        ROLLED
        for (u32 col = quad; col < min(quad + 4, keys.count); ++col) {
            float& slot = shared.weights[args.owns_keys ? col : row][args.owns_keys ? row : col];
            const float score = task.score(slot, query, keys.first + col, shared.is_tainted[col]);
            const float probability = rounded(exp2_of(score - top, args.inputs), args.inputs) * factor;
            const bool is_hidden = bits_of(score) == HIDDEN, is_dropped = task.is_dropped(draw, col);
            if (args.summed == SUMS_VALUE_GRADIENT) {
                slot = is_hidden || is_dropped ? 0.0f : probability;
            } else {
                const u32 magnitude = bits_of(probability) & ~SIGN;
                slot = float_of(is_hidden ? HIDDEN : is_dropped ? magnitude | SIGN : magnitude);
            }
        }
    }
}

LARGE_KERNEL attend_back(PARAMETER AttentionArgs args) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(args);
    const u32 side = args.owns_keys;
    const Tokens owners = task.tokens(side, task.first_owner, OWNERS);
    if (owners.count == 0) return;
    const bool is_of_values = args.summed == SUMS_VALUE_GRADIENT;
    const u32 width = is_of_values ? args.value_size : args.key_size;
    const u8* summand = is_of_values ? args.dy : side ? args.q : args.k;
    if (side) task.mark_tainted(shared, owners);

    Sums sums;
    const uint2 seen = task.partners(side, owners);
    ROLLED
    for (u32 first = seen.x; first < seen.y; first += ATTENTION_TILE) {
        const Tokens others = task.tokens(1 - side, first, min(seen.y - first, ATTENTION_TILE));
        if (!side) task.mark_tainted(shared, others);
        multiply_rows(shared, owners, side ? args.k : args.q, others, side ? args.q : args.k, args);
        find_probabilities(shared, task, task.tokens(0, side ? first : owners.first, side ? others.count : OWNERS),
                           task.tokens(1, side ? owners.first : first, side ? OWNERS : others.count));
        if (!is_of_values) {
            const u8 *of_owners = side ? args.v : args.dy, *of_others = side ? args.dy : args.v;
            const Sums incoming = multiply<true>(
                shared.stage, args.value_size, others.count,
                [&](u32 row, u32 k) { return owners.value(of_owners, args.value_size, row, k, args.inputs); },
                [&](u32 col, u32 k) { return others.value(of_others, args.value_size, col, k, args.inputs); },
                args);
            FOR_EACH_SUM(i) {
                const u32 row = Sums::row_of(i), col = Sums::col_of(i);
                if (row >= owners.count || col >= others.count) continue;
                const u32 bits = bits_of(shared.weights[row][col]);
                const float dot = shared.of_queries[0][side ? col : row];
                const float change = fmaf(bits >= SIGN ? 0.0f : incoming.items[i], args.kept_factor, -dot);
                shared.weights[row][col] = bits == HIDDEN ? 0.0f : float_of(bits & ~SIGN) * change;
            }
        }
        if (args.summed == SUMS_SCORE_GRADIENT) {
            __syncthreads();
            ROLLED
            for (u32 i = threadIdx.x; i < owners.count * ATTENTION_TILE; i += THREADS) {
                const u32 row = i / ATTENTION_TILE, col = i % ATTENTION_TILE;
                if (col >= others.count) continue;
                const u64 place = task.place_in(args.dscore_strides, owners.first + row, first + col);
                at<float>(args.out, place) = shared.weights[row][col];
            }
            continue;
        }
        const Sums added = multiply<false>(
            shared.stage, others.count, min(width - task.first_col, ATTENTION_TILE),
            [&](u32 row, u32 k) { return k < others.count ? rounded(shared.weights[row][k], args.inputs) : 0.0f; },
            [&](u32 col, u32 k) { return others.finite(summand, width, k, task.first_col + col, args.inputs); },
            args);
        FOR_EACH_SUM(i) sums.items[i] += added.items[i];
    }
    if (args.summed != SUMS_SCORE_GRADIENT) task.store(sums, owners, width);
}
