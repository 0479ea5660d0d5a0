// Makes a layer's FP8 copies of a matrix, and the sums of its columns, from one reading of it.
//
// With formulas, the matrix is what their passes give: a norm or an activation. A thread block then
// holds its slab of their input in shared memory, and the last pass overwrites it there.
//
// One scale for the whole tensor is known beforehand, from a history or from a launch without copies
// that has measured the amax. The last thread block learns the amax. If the history turns out to be
// empty, which happens once in a run, that block goes over the whole matrix again by itself.
#if FORMULA_COUNT > 0
#define READS_ITS_WRITES
#endif
#include "layers/slab.cuh"
#include "scaling/tile.cuh"

INLINE Slab slab_at(const QuantizeCopiesArgs& args, u32 index, u8* held) {
    const u32 band = index / args.slabs_across, rows = 4 * THREADS >> args.log2_across;
    const u32 top = band * rows, left = (index - band * args.slabs_across.value) * args.slab_cols;
    return {top, min(top + rows, args.rows), left, min(left + args.slab_cols, args.cols), held, args.slab_cols};
}

// Moves pieces of 2 bytes, 16 bytes at a time, with four loads in flight.
INLINE void hold(const Laid& x, const Slab& slab) {
    const u32 pieces = x.element_bytes / 2, across = slab.pitch * pieces / 8;
    const u32 end = (slab.bottom - slab.top) * across;
    ROLLED
    for (u32 first = threadIdx.x; first < end; first += 4 * THREADS) {
        const auto row = [&](int i) { return slab.top + (first + i * THREADS) / across; };
        const auto piece = [&](int i) { return u64(slab.left) * pieces + (first + i * THREADS) % across * 8; };
        Chunk<2, 8> chunks[4];
        load_chunks(
            chunks, x.values, [&](int i) { return row(i) * x.strides[2] * pieces + piece(i); },
            [&](int i) { return row(i) < slab.bottom ? count_before<8>(piece(i), u64(slab.right) * pieces) : 0; });
        UNROLL
        for (int i = 0; i < 4; ++i) {
            const u32* words = chunks[i].words;
            reinterpret_cast<uint4*>(slab.held)[first + i * THREADS] = {words[0], words[1], words[2], words[3]};
        }
    }
}

template <int COUNT>
INLINE void compute(const RowPasses& all, const Slab& slab, bool is_first) {
    if constexpr (COUNT > 0) {
        __syncthreads();
        hold(all.passes[COUNT - 1].terms.inputs[0], slab);
        __syncthreads();
        if (is_first) earlier_passes(all, slab);
        map_slab<COUNT - 1>(all, slab, true);
    }
}

INLINE float multiplier_for(const QuantizeCopiesArgs& args, float amax) {
    const float given = args.given ? read<float>(args.given, 0) : 0.0f;
    return given != 0.0f ? given : derive_scale(args.rule, fmaxf(amax, args.epsilon)).multiplier;
}

// For the last thread block: stores all that follows from the tensor's amax, and gives the multiplier.
INLINE float settle(const QuantizeCopiesArgs& args) {
    u32& largest = at<u32>(args.counters, COUNTER_OF_AMAX);
    const float amax = float_of(largest), multiplier = multiplier_for(args, amax);
    __syncthreads();
    if (threadIdx.x == 0) {
        largest = 0;
        if (args.amax) at<float>(args.amax, 0) = args.copies_wanted == 0 || is_finite(amax) ? amax : 0.0f;
        for (u32 copy = 0; copy < args.copies_wanted; ++copy)
            at<u32>(args.copies[copy].scale, 0) = canonical_bits(1.0f / multiplier);
    }
    return multiplier;
}

// Without the card's conversions, it needs more registers.
KERNEL_FOR(1 + CONVERTS_FP8) quantize_copies(PARAMETER QuantizeCopiesArgs args) {
    extern __shared__ __align__(16) u8 held[];
    __shared__ TileMemory memory;
    float multiplier = multiplier_for(args, args.measured ? read<float>(args.measured, 0) : 0.0f);
    bool is_first = true;
    ROLLED
    for (u32 index = blockIdx.x, end = index + 1; index < end;) {
        const Slab slab = slab_at(args, index++, held);
        compute<FORMULA_COUNT>(args.all, slab, is_first);
        float amax = 0.0f;
        ROLLED
        for (u32 left = slab.left; left < slab.right; left += CODES << args.log2_across) {
            Tile tile = {args, memory, slab.top, left};
            if (FORMULA_COUNT > 0) tile.load(held, left - slab.left, slab.pitch);
            else tile.load(args.x, u64(slab.top) * args.cols + left, args.cols);
            if (FORMULA_COUNT == 0 && args.sums && is_first) tile.sum_columns();
            if (args.has_history) amax = fmaxf(amax, tile.amax());
            if (args.marks_infinities) tile.mark_infinities();
            if (args.has_one_scale && !args.has_history) amax = fmaxf(amax, tile.amax());
            ROLLED
            for (u32 copy = 0; copy < args.copies_wanted; ++copy) tile.store(args.copies[copy], multiplier);
        }
        if (!args.has_one_scale || !is_first) continue;

        amax = group_max(amax, 8);
        if (threadIdx.x == 0) atomicMax(&at<u32>(args.counters, COUNTER_OF_AMAX), bits_of(amax));
        if (!arrives_last(args.counters, COUNTER_OF_BLOCKS, gridDim.x)) return;
        const float settled = settle(args);
        if (args.copies_wanted == 0 || bits_of(settled) == bits_of(multiplier)) return;
        multiplier = settled, is_first = false, index = 0, end = gridDim.x;
    }
}
