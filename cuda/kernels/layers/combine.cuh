// How the terms of a formula F are combined: by their maximum or by their sum, and always in pairs.
#pragma once
#include "layers/terms.cuh"

template <class F>
INLINE float neutral() {
    return F::TAKES_MAX ? -float_of(INFINITE) : 0.0f;
}

// Only the sign of a zero depends on the order of the two, and `finished` removes that.
template <class F>
INLINE float combine(float a, float b) {
    return F::TAKES_MAX ? (a > b || is_nan(a) ? a : b) : a + b;
}

INLINE u32 finished(float total, float divisor) { return canonical_bits((0.0f + total) / divisor); }

template <class F>
INLINE float across_lanes(float total) {
    UNROLL
    for (int step = 1; step < 32; step *= 2)
        total = combine<F>(total, __shfl_xor_sync(ALL_LANES, total, step));
    return total;
}

// A warp combines the terms from `left` up to `right`, at most FOLD_COLUMNS: four in a lane, then 128
// across the lanes, and then the totals of those steps, of which each lane has kept one.
template <class F, class Four>
INLINE float total_of_run(u32 left, u32 right, Four four) {
    static_assert(FOLD_COLUMNS == 32 * 128);
    const u32 lane = threadIdx.x % 32;
    float kept = neutral<F>();
    ROLLED
    for (u32 step = 0; left + 128 * step < right; ++step) {
        const u32 col = left + 128 * step + 4 * lane, count = count_before<4>(col, right);
        Floats<4> x = four(col, count);
        UNROLL
        for (int i = 0; i < 4; ++i) x[i] = i < count ? x[i] : neutral<F>();
        const float total =
            across_lanes<F>(combine<F>(combine<F>(x[0], x[1]), combine<F>(x[2], x[3])));
        if (lane == step) kept = total;
    }
    return left + 128 < right ? across_lanes<F>(kept) : kept;
}

// The thread block combines the rows of a matrix into its first, of which `cols` is a power of two and
// only `width` columns exist. A barrier must come before, and one ends it.
template <class F>
INLINE void combine_rows(float* first, u32 rows, u64 pitch, u32 cols, u32 width) {
    const u32 col = threadIdx.x & (cols - 1), at_once = max(THREADS / cols, 1u);
    ROLLED
    for (u32 apart = 1; apart < rows; apart *= 2) {
        ROLLED
        for (u32 row = threadIdx.x / cols * 2 * apart; row + apart < rows; row += at_once * 2 * apart) {
            ROLLED
            for (u32 at = col; at < width; at += THREADS) {
                float& upper = first[row * pitch + at];
                upper = combine<F>(upper, first[(row + apart) * pitch + at]);
            }
        }
        __syncthreads();
    }
}
