// A warp's 16 rows of sums, as mma.sync and wgmma both lay them out: of each 8 columns, a lane has
// two neighbours in row lane / 4, and then the same two in the row 8 below.
#pragma once
#include "gemm/tile.cuh"

INLINE u32 lane_row() { return threadIdx.x % 32 / 4; }
INLINE u32 lane_col() { return threadIdx.x % 4 * 2; }

template <int COLS>
struct Fragment {
    static constexpr int SUMS = COLS / 2;
    float sums[SUMS] = {};

    // The row and the column of a lane's i-th sum.
    static INLINE u32 row_of(int i) { return lane_row() + i / 2 % 2 * 8; }
    static INLINE u32 col_of(int i) { return lane_col() + i / 4 * 8 + i % 2; }

    // The value for the column of the i-th sum. Pairs are loaded as a u64, because a float2 would
    // be loaded in two halves.
    static INLINE float of_column(const float* values, int i) {
        return float_of(*reinterpret_cast<const u64*>(values + col_of(i - i % 2)) >> (i % 2 * 32));
    }

    // `top` and `left` count from the tile's corner.
    INLINE void start_from_c(const Product& product, const Tile& tile, u32 top, u32 left) {
        UNROLL
        for (int i = 0; i < SUMS; ++i) {
            sums[i] = tile.start(product, top + row_of(i), left + col_of(i));
        }
    }

    INLINE void fold(const Fragment& span) {
        UNROLL
        for (int i = 0; i < SUMS; ++i) sums[i] += span.sums[i];
    }

    // The pointers are to the scales of the fragment's first row and column, in shared memory.
    template <bool ONE_COLUMN_SCALE>
    INLINE void fold_scaled(const Fragment& span, const float* of_rows, const float* of_cols) {
        const float rows[2] = {of_rows[lane_row()], of_rows[lane_row() + 8]};
        UNROLL
        for (int i = 0; i < SUMS; ++i) {
            const float of_col = ONE_COLUMN_SCALE ? *of_cols : of_column(of_cols, i);
            sums[i] = fmaf(span.sums[i], rows[i / 2 % 2] * of_col, sums[i]);
        }
    }
};
