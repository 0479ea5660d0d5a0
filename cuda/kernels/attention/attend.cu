// The forward pass of attention.
#include "attention/task.cuh"

constexpr u32 LOWEST = 0xFF7FFFFF;

// Turns products into weights, with the sign set on those that are dropped. Four threads share a query,
// and each keeps its `top`.
INLINE void weigh(Shared& shared, const Task& task, const Tokens& queries, const Tokens& keys,
                  float& top) {
    const Encoding& type = task.args.inputs;
    const u32 row = threadIdx.x / 4, query = queries.first + row;
    const u32 count = row < queries.count ? keys.count : 0;
    float* weights = shared.weights[row];
    float tile_top = float_of(LOWEST);
    ROLLED
    for (u32 quad = threadIdx.x % 4 * 4; quad < count; quad += 16) {
        ROLLED
        for (u32 col = quad; col < min(quad + 4, count); ++col) {
            weights[col] = task.score(weights[col], query, keys.first + col, shared.is_tainted[col]);
            tile_top = fmaxf(tile_top, weights[col]);
        }
    }
    tile_top = fmaxf(tile_top, __shfl_xor_sync(ALL_LANES, tile_top, 1));
    tile_top = ceilf(fmaxf(tile_top, __shfl_xor_sync(ALL_LANES, tile_top, 2)));
    ROLLED
    for (u32 quad = threadIdx.x % 4 * 4; quad < count; quad += 16) {
        const u64 draw = task.draw(query, keys.first + quad);
        ROLLED
        for (u32 col = quad; col < min(quad + 4, count); ++col) {
            const u32 weight = bits_of(rounded(exp2_of(weights[col] - tile_top, type), type));
            weights[col] = float_of(task.is_dropped(draw, col) ? weight | SIGN : weight & ~SIGN);
        }
    }
    const float old_top = top;
    top = fmaxf(top, tile_top);
    if (threadIdx.x % 4 < 2) {
        shared.of_queries[threadIdx.x % 4][row] = exp2_of((threadIdx.x % 4 ? tile_top : old_top) - top, type);
    }
}

LARGE_KERNEL attend(PARAMETER AttentionArgs args) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(args);
    const Tokens queries = task.tokens(0, task.first_owner, OWNERS);
    if (queries.count == 0) return;
    const u32 cols = min(args.value_size - task.first_col, ATTENTION_TILE);
    const auto fold = [&](float added, float& sum, u32 row) {
        sum = fmaf(added, shared.of_queries[1][row], sum * shared.of_queries[0][row]);
    };

    Sums sums;
    float top = float_of(LOWEST), totals[2] = {};
    const uint2 seen = task.partners(0, queries);
    ROLLED
    for (u32 first = seen.x; first < seen.y; first += ATTENTION_TILE) {
        const Tokens keys = task.tokens(1, first, min(seen.y - first, ATTENTION_TILE));
        task.mark_tainted(shared, keys);
        multiply_rows(shared, queries, args.q, keys, args.k, args);
        weigh(shared, task, queries, keys, top);
        // The first round sums the weights themselves.
        ROLLED
        for (u32 round = 0; round < 2; ++round) {
            const auto weight = [&](u32 row, u32 k) {
                const u32 bits = k < keys.count ? bits_of(shared.weights[row][k]) : 0;
                return float_of(round == 1 && bits >= SIGN ? 0 : bits & ~SIGN);
            };
            const auto value = [&](u32 col, u32 k) {
                if (round == 0) return 1.0f;
                return keys.finite(args.v, args.value_size, k, task.first_col + col, args.inputs);
            };
            const Sums added = multiply<false>(shared.stage, keys.count, round ? cols : 1, weight, value, args);
            if (round == 0) {
                fold(added.items[0], totals[0], Sums::row_of(0));
                fold(added.items[2], totals[1], Sums::row_of(2));
            } else {
                FOR_EACH_SUM(i) fold(added.items[i], sums.items[i], Sums::row_of(i));
            }
        }
    }
    task.store(sums, queries, args.value_size);

    __syncthreads();
    if (threadIdx.x % 4 == 0) shared.of_queries[0][threadIdx.x / 4] = top;
    __syncthreads();
    UNROLL
    for (int i = 0; i < 2; ++i) {
        const u32 row = Sums::row_of(2 * i);
        if (task.first_col + Sums::col_of(0) > 0 || row >= queries.count || totals[i] == 0.0f) continue;
        const u64 line = queries.line + row * queries.pitch;
        at<float>(args.totals, 2 * line) = shared.of_queries[0][row];
        at<float>(args.totals, 2 * line + 1) = totals[i];
    }
}
