// The epilogue of the tensor-core kernels. The tensor cores are idle while it runs, so every choice
// is made once for a fragment, and not once for an element.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/fragment.cuh"

// What the rows and the columns of a tile need to be finished, as f32 in shared memory.
template <int TILE_WIDTH>
struct alignas(8) Margins {
    static constexpr int ROWS = 128;
    float scale_a[ROWS], scale_b[TILE_WIDTH], bias[TILE_WIDTH];

    // For thread `index` of FETCHERS.
    template <int FETCHERS>
    INLINE void fetch(const Product& product, const Tile& tile, u32 index) {
        const Epilogue& epilogue = product.epilogue;
        const RowSeries rows = {tile.top + index, FETCHERS, product.m},
                        cols = {tile.left + index, FETCHERS, product.n};
        Fetched<ROWS / FETCHERS> of_rows;
        Fetched<TILE_WIDTH / FETCHERS> of_cols, biases;
        of_rows.load(epilogue.scale_a, tile.item, 0, rows, 1.0f);
        of_cols.load(epilogue.scale_b, tile.item, 0, cols, 1.0f);
        biases.load(epilogue.bias, tile.item, 0, cols, 0.0f);
        of_rows.store(epilogue.scale_a, scale_a + index, FETCHERS);
        of_cols.store(epilogue.scale_b, scale_b + index, FETCHERS);
        biases.store(epilogue.bias, bias + index, FETCHERS);
    }

    // Turns totals into outputs. `top` and `left` count from the tile's corner.
    template <int COLS>
    INLINE void apply(Fragment<COLS>& totals, const Product& product, u32 top, u32 left) const {
        float (&y)[COLS / 2] = totals.sums;
        const float rows[2] = {scale_a[top + lane_row()], scale_a[top + lane_row() + 8]};
        if (product.epilogue.scale_b.strides[1] == 0 && !product.epilogue.bias.values) {
            const float scale = scale_b[0];
            // With +0 for a bias, the sign of a zero total makes no difference.
            UNROLL
            for (int i = 0; i < COLS / 2; ++i) y[i] = fmaf(y[i], rows[i / 2 % 2] * scale, 0.0f);
            return;
        }
        UNROLL
        for (int i = 0; i < COLS / 2; ++i) {
            y[i] = finished(y[i], rows[i / 2 % 2], totals.of_column(scale_b + left, i),
                            totals.of_column(bias + left, i));
        }
    }
};

// Calls work(type) with the type of D.
template <class Work>
INLINE void with_output_type(const Product& product, Work work) {
    if (product.epilogue.kind == KIND_F32) work(F32());
    else if (product.epilogue.kind == KIND_BF16) work(Bf16());
    else work(F16());
}

template <int COLS>
struct FragmentOutput {
    static constexpr int SUMS = COLS / 2;
    const Product& product;
    const float (&y)[SUMS];
    u32 plane, top, left;

    // Where a row has its column `col`, and how many columns it has from there on.
    struct Run {
        u8* first;
        i32 count;
    };

    INLINE Run run(int half, u32 col, u32 bytes) const {
        const u32 row = top + lane_row() + 8 * half;
        const i32 count = row < product.m ? i32(product.n - (left + col)) : 0;
        return {product.epilogue.out + (row_start(product, plane, row) + left + col) * bytes,
                count};
    }

    // Four lanes fill a sector of 32 bytes.
    INLINE void store_f32_pairs() const {
        const Run runs[2] = {run(0, lane_col(), 4), run(1, lane_col(), 4)};
        UNROLL
        for (int i = 0; i < SUMS; i += 2) {
            const Run& to = runs[i / 2 % 2];
            if (i / 4 * 8 < to.count)
                store_8(to.first + i / 4 * 32, canonical_bits(y[i]), canonical_bits(y[i + 1]));
        }
    }

    // Neighbouring lanes trade pairs, so that these stores fill sectors too.
    template <class T>
    INLINE void store_quads() const {
        const bool is_odd = threadIdx.x % 2;
        const u32 col = 8 * is_odd + (threadIdx.x & 2) * 2;
        const Run runs[2] = {run(0, col, 2), run(1, col, 2)};
        UNROLL
        for (int group = 0; group < COLS / 16; ++group) {
            UNROLL
            for (int row = 0; row < 2; ++row) {
                const float* pairs = y + 8 * group + 2 * row;
                const u32 near = narrow_pair<T>(pairs[0], pairs[1]),
                          far = narrow_pair<T>(pairs[4], pairs[5]);
                const u32 received = __shfl_xor_sync(ALL_LANES, is_odd ? near : far, 1);
                if (16 * group >= runs[row].count) continue;
                store_8(runs[row].first + 32 * group, is_odd ? received : near,
                        is_odd ? far : received);
            }
        }
    }

    template <class T>
    INLINE void store_singly() const {
        using Bits = typename UnsignedOf<T::BYTES>::Type;
        const Run runs[2] = {run(0, lane_col(), T::BYTES), run(1, lane_col(), T::BYTES)};
        UNROLL
        for (int i = 0; i < SUMS; ++i) {
            const Run& to = runs[i / 2 % 2];
            const int col = i / 4 * 8 + i % 2;
            if (col < to.count) at<Bits>(to.first, col) = narrow<T, 1>({y[i]}).get(0);
        }
    }
};

// From registers to D, from whose corner `top` and `left` count.
template <class T, int COLS>
INLINE void store_directly(const Fragment<COLS>& y, const Product& product, u32 plane, u32 top,
                           u32 left) {
    const FragmentOutput<COLS> output = {product, y.sums, plane, top, left};
    if (u64(product.epilogue.out) % 8 != 0 || product.n % (8 / T::BYTES) != 0)
        output.template store_singly<T>();
    else if constexpr (is_same<T, F32>) output.store_f32_pairs();
    else output.template store_quads<T>();
}
