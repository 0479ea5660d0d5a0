// Several formulas over the same rows, as in a norm. A thread block takes a slab: some rows, and all
// their columns or its share of a cluster's. Each pass leaves its results in global memory, where the
// next ones find them among their inputs.
#pragma once
#include "layers/combine.cuh"

struct Slab {
    u32 top, bottom, left, right;
    // Its part of the matrix that the passes are over, if shared memory holds that.
    u8* held;
    u32 pitch;

    INLINE u32 index_of(u32 row, u32 col) const { return (row - top) * pitch + (col - left); }
};

// Calls visit(row, left, right) for each run of a row, a warp at a time.
template <class Visit>
INLINE void for_each_run(const RowPasses& all, const Pass& pass, const Slab& slab, Visit visit) {
    const bool is_narrow = pass.terms.cols == 1;
    const u32 left = is_narrow ? 0 : slab.left, right = is_narrow ? 1 : slab.right;
    const u32 runs = (right - left + all.run - 1) / all.run;
    ROLLED
    for (u32 task = threadIdx.x / 32; task < (slab.bottom - slab.top) * runs; task += THREADS / 32) {
        const u32 start = left + task % runs * all.run;
        visit(Row(pass.terms, slab.top + task / runs), start, min(start + all.run, right));
    }
}

template <class F>
INLINE Floats<4> evaluate(const Pass& pass, const Slab& slab, const Row& row, u32 col, u32 count) {
    const Laid& first = pass.terms.inputs[0];
    const Floats<4> x = slab.held && pass.reads_held
                            ? load_four(slab.held, first.kind, slab.index_of(row.flat, col), count)
                            : load_input<F>(first, row, col, count);
    return evaluate<F>(pass.terms, row, col, count, x);
}

// With `is_held`, its results replace the slab's values.
template <int INDEX>
INLINE void map_slab(const RowPasses& all, const Slab& slab, bool is_held) {
    const Pass& pass = all.passes[INDEX];
    for_each_run(all, pass, slab, [&](const Row& row, u32 left, u32 right) {
        ROLLED
        for (u32 col = left + threadIdx.x % 32 * 4; col < right; col += 128) {
            const u32 count = count_before<4>(col, right), kind = pass.out.kind;
            const Floats<4> y = evaluate<Formula<INDEX>>(pass, slab, row, col, count);
            if (is_held) store_four_shared(slab.held, kind, slab.index_of(row.flat, col), y);
            else store_four(pass.out.values, kind, row.start(pass.out) + col, count, y);
        }
    });
    __syncthreads();
}

// Each thread block of a cluster finishes all of its rows, and so writes what the others write.
template <int INDEX>
INLINE void fold_slab(const RowPasses& all, const Slab& slab) {
    using F = Formula<INDEX>;
    const Pass& pass = all.passes[INDEX];
    const u32 lane = threadIdx.x % 32, runs = (pass.terms.cols + all.run - 1) / all.run;
    float* partials = &at<float>(all.partials, u64(INDEX) * pass.terms.rows * runs);
    for_each_run(all, pass, slab, [&](const Row& row, u32 left, u32 right) {
        const float total = total_of_run<F>(
            left, right, [&](u32 col, u32 count) { return evaluate<F>(pass, slab, row, col, count); });
        if (lane == 0) partials[u64(row.flat) * runs + left / all.run] = total;
    });
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (slab.right - slab.left < pass.terms.cols)
        asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
#endif
    ROLLED
    for (u32 row = slab.top + threadIdx.x / 32; row < slab.bottom; row += THREADS / 32) {
        const float total = across_lanes<F>(lane < runs ? partials[u64(row) * runs + lane] : neutral<F>());
        if (lane == 0) at<u32>(pass.out.values, row) = finished(total, pass.divisor);
    }
    __syncthreads();
}

// All but the last.
template <int INDEX = 0>
INLINE void earlier_passes(const RowPasses& all, const Slab& slab) {
    if constexpr (INDEX + 1 < FORMULA_COUNT) {
        if constexpr (Formula<INDEX>::FOLDS) fold_slab<INDEX>(all, slab);
        else map_slab<INDEX>(all, slab, false);
        earlier_passes<INDEX + 1>(all, slab);
    }
}
