// A tile of TILE_ELEMENTS in the registers of a thread block: 128 x 128, or 32 x 512. Each thread has 4
// rows of 16 columns.
#pragma once
#include "common/arrival.cuh"
#include "layers/combine.cuh"
#include "scaling/scale_rule.cuh"

static_assert(TILE_ELEMENTS == THREADS * 4 * CODES);

struct Adding {
    static constexpr bool TAKES_MAX = false;
};

struct TileMemory {
    // Each block's amax, and then its multiplier.
    u32 blocks[TILE_ELEMENTS / 32 * 33 / 32];
    // A word for each four rows of a column.
    alignas(16) u32 words[TILE_ELEMENTS / 4];
};

struct Tile {
    const QuantizeCopiesArgs& args;
    TileMemory& memory;
    u32 top, left;
    Floats<CODES> x[4];

    INLINE u32 log2_cols() const { return args.log2_across + 4; }
    INLINE u32 log2_down() const { return 8 - args.log2_across; }
    // This thread's first, counted from the corner.
    INLINE u32 row() const { return (thread() >> args.log2_across) * 4; }
    INLINE u32 col() const { return thread() * CODES & ((1 << log2_cols()) - 1); }

    // Read anew each time, or the compiler would keep addresses in registers that the tile needs.
    static INLINE u32 thread() {
        u32 index;
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
        return index;
    }

    INLINE u32 count(int i) const {
        return top + row() + i < args.rows ? count_before<CODES>(left + col(), args.cols) : 0;
    }

    template <class T>
    INLINE void load_as(const u8* base, u64 corner, u32 pitch) {
        Chunk<T::BYTES, CODES> chunks[4];
        load_chunks(
            chunks, base, [&](int i) { return corner + u64(row() + i) * pitch + col(); },
            [&](int i) { return count(i); });
        UNROLL
        for (int i = 0; i < 4; ++i) x[i] = widen<T>(chunks[i]);
    }

    INLINE void load(const u8* base, u64 corner, u32 pitch) {
        if (args.kind == KIND_F32) load_as<F32>(base, corner, pitch);
        else if (args.kind == KIND_BF16) load_as<Bf16>(base, corner, pitch);
        else load_as<F16>(base, corner, pitch);
    }

    // Of this thread's elements.
    INLINE float amax() const {
        return raise_amax(raise_amax(raise_amax(raise_amax(0.0f, x[0]), x[1]), x[2]), x[3]);
    }

    INLINE void mark_infinities() {
        UNROLL
        for (int i = 0; i < 4 * CODES; ++i) x[i / CODES][i % CODES] += x[i / CODES][i % CODES] * 0.0f;
    }

    // The last tile of a strip of columns adds up what all of them have left.
    INLINE void sum_columns() const {
        const u32 cols = 1 << log2_cols(), width = min(cols, args.cols - left);
        float* of_threads = reinterpret_cast<float*>(memory.words);
        __syncthreads();
        UNROLL
        for (int j = 0; j < CODES; ++j)
            of_threads[threadIdx.x * CODES + j] = (x[0][j] + x[1][j]) + (x[2][j] + x[3][j]);
        __syncthreads();
        combine_rows<Adding>(of_threads, 1 << log2_down(), cols, cols, width);
        const u32 log2_rows = log2_down() + 2, bands = ((args.rows - 1) >> log2_rows) + 1;
        float* of_bands = &at<float>(args.partial_sums, left);
        ROLLED
        for (u32 j = threadIdx.x; j < width; j += THREADS)
            of_bands[u64(top >> log2_rows) * args.cols + j] = of_threads[j];
        if (!arrives_last(args.counters, COUNTER_OF_STRIPS + (left >> log2_cols()), bands)) return;
        combine_rows<Adding>(of_bands, bands, args.cols, cols, width);
        ROLLED
        for (u32 j = threadIdx.x; j < width; j += THREADS) {
            const Floats<1> sum = {0.0f + of_bands[j]};
            if (args.sums_kind == KIND_F32) at<u32>(args.sums, left + j) = canonical_bits(sum[0]);
            else if (args.sums_kind == KIND_BF16) at<u16>(args.sums, left + j) = narrow<Bf16>(sum).get(0);
            else at<u16>(args.sums, left + j) = narrow<F16>(sum).get(0);
        }
    }

    // The gaps spread the threads of a warp over all banks.
    INLINE u32& cell(u32 block) const { return memory.blocks[block + block / 32]; }

    INLINE u32& cell_at(const Coded& copy, u32 row, u32 col) const {
        return cell(((row >> copy.log2_rows << log2_cols()) + col) >> copy.log2_cols);
    }

    // Stores each block's scale, and leaves its multiplier in its cell. Magnitudes order as their bits do.
    INLINE void derive_scales(const Coded& copy) const {
        const u32 blocks = TILE_ELEMENTS >> (copy.log2_rows + copy.log2_cols);
        __syncthreads();
        ROLLED
        for (u32 block = threadIdx.x; block < blocks; block += THREADS) cell(block) = 0;
        __syncthreads();
        if (copy.log2_cols == 0) {
            UNROLL
            for (int j = 0; j < CODES; ++j) {
                const float amax = raise_amax(0.0f, Floats<4>{x[0][j], x[1][j], x[2][j], x[3][j]});
                atomicMax(&cell_at(copy, row(), col() + j), bits_of(amax));
            }
        } else {
            UNROLL
            for (int i = 0; i < 4; ++i)
                atomicMax(&cell_at(copy, row() + i, col()), bits_of(raise_amax(0.0f, x[i])));
        }
        __syncthreads();
        const u32 down = ((args.rows - 1) >> copy.log2_rows) + 1;
        const u32 across = ((args.cols - 1) >> copy.log2_cols) + 1;
        const u32 log2_across = log2_cols() - copy.log2_cols;
        ROLLED
        for (u32 block = threadIdx.x; block < blocks; block += THREADS) {
            const Scale scale = derive_scale(args.rule, fmaxf(float_of(cell(block)), args.epsilon));
            cell(block) = bits_of(scale.multiplier);
            const u64 r = (top >> copy.log2_rows) + (block >> log2_across);
            const u64 c = (left >> copy.log2_cols) + (block & ((1 << log2_across) - 1));
            if (r < down && c < across)
                scale.store(args.rule, copy.scale, copy.is_turned ? c * down + r : r * across + c);
        }
        __syncthreads();
    }

    // The exclusive or spreads a warp over the banks, and keeps groups of four words together.
    INLINE u32& word(u32 index) const { return memory.words[index ^ (index >> (log2_down() + 4) & 7) * 4]; }

    INLINE void store_turned(const Coded& copy, const Chunk<1, CODES> (&codes)[4]) const {
        __syncthreads();
        UNROLL
        for (int j = 0; j < CODES; ++j) {
            const u32 pick = 0x40 + 0x11 * (j % 4);
            const u32 upper = __byte_perm(codes[0].words[j / 4], codes[1].words[j / 4], pick);
            const u32 lower = __byte_perm(codes[2].words[j / 4], codes[3].words[j / 4], pick);
            word(((col() + j) << log2_down()) + row() / 4) = __byte_perm(upper, lower, 0x5410);
        }
        __syncthreads();
        ROLLED
        for (u32 index = 4 * threadIdx.x; index < TILE_ELEMENTS / 4; index += 4 * THREADS) {
            const uint4 four = reinterpret_cast<const uint4&>(word(index));
            const u32 c = left + (index >> log2_down()), r = top + (index & ((1 << log2_down()) - 1)) * 4;
            const Chunk<1, CODES> column = {{four.x, four.y, four.z, four.w}};
            column.store(copy.codes, u64(c) * args.rows + r, c < args.cols ? count_before<CODES>(r, args.rows) : 0);
        }
    }

    INLINE void store(const Coded& copy, float of_tensor) const {
        if (!args.has_one_scale) derive_scales(copy);
        Chunk<1, CODES> codes[4];
        UNROLL
        for (int i = 0; i < 4; ++i) {
            Floats<CODES> y = x[i];
            if (!args.has_one_scale && copy.log2_cols == 0) {
                UNROLL
                for (int j = 0; j < CODES; ++j) y[j] *= float_of(cell_at(copy, row(), col() + j));
            } else {
                const float multiplier = args.has_one_scale ? of_tensor : float_of(cell_at(copy, row() + i, col()));
                UNROLL
                for (int j = 0; j < CODES; ++j) y[j] *= multiplier;
            }
            codes[i] = narrow_fp8(y, args.format, true);
        }
        if (copy.is_turned) return store_turned(copy, codes);
        UNROLL
        for (int i = 0; i < 4; ++i)
            codes[i].store(copy.codes, u64(top + row() + i) * args.cols + left + col(), count(i));
    }
};
