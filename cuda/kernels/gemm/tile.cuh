// Which outputs, and which part of K, a thread block works on.
#pragma once
#include "common/basics.cuh"

struct Tile {
    // The part of this launch times the batch, plus the item.
    u32 plane;
    u32 item, top, left, k_begin, k_end;

    // Tiles go down bands of a few rows, so that those which run together share operands in the
    // cache. An index may stand for a stack of tiles, of which this is number `in_stack`.
    INLINE Tile(const Product& product, u32 index, u32 rows, u32 cols, u32 log2_stack = 0,
                u32 in_stack = 0) {
        const u32 band = 16 >> log2_stack, across = (product.n + cols - 1) / cols;
        const u32 down = ((product.m - 1) / rows >> log2_stack) + 1;
        plane = index / (down * across), item = plane % product.batch;
        const u32 in_plane = index % (down * across);
        const u32 band_top = in_plane / (band * across) * band,
                  in_band = in_plane % (band * across);
        const u32 band_rows = min(band, down - band_top);
        top = (((band_top + in_band % band_rows) << log2_stack) + in_stack) * rows;
        left = in_band / band_rows * cols;
        k_begin = (product.first_part + plane / product.batch) * product.part_len;
        k_end = k_begin + min(product.part_len, product.k - k_begin);
    }

    // What an output's first span starts from.
    INLINE float start(const Product& product, u32 row, u32 col) const {
        row += top, col += left;
        if (row >= product.m || col >= product.n) return 0.0f;
        return read<float>(product.c, item * product.c_stride + u64(row) * product.n + col);
    }
};
