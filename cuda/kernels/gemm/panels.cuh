// The frame of the two GEMMs that need no tensor core. Both operands come as panels of 32-bit
// words, [K, rows]. A thread block takes a square tile, DEPTH lines of K at a time, and each of its
// 16 x 16 threads owns OWN x OWN outputs, in groups of four that lie 64 apart.
#pragma once
#include "gemm/async_copy.cuh"
#include "gemm/condition.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tile.cuh"

constexpr int OWN = TILE / 16;
static_assert(THREADS == 16 * 16 && 32 % DEPTH == 0);

struct Stage {
    uint4 lines[2][DEPTH][TILE / 4];
    uint4 scales[2][TILE / 4];
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES);

// A thread's place among the rows (side 0) or the columns (side 1).
INLINE u32 place(int side) { return side == 0 ? threadIdx.x / 16 : threadIdx.x % 16; }

// Its i-th row or column.
INLINE u32 owned(int side, int i) { return i / 4 * 64 + place(side) * 4 + i % 4; }

// Its words of one line.
struct Words {
    u32 items[OWN];

    INLINE Words(const uint4 (&line)[TILE / 4], int side) {
        UNROLL
        for (int i = 0; i < OWN; i += 4) {
            const uint4 four = line[owned(side, i) / 4];
            items[i] = four.x, items[i + 1] = four.y, items[i + 2] = four.z, items[i + 3] = four.w;
        }
    }

    INLINE u32 operator[](int i) const { return items[i]; }
};

#define FOR_EACH_OUTPUT(i, j)            \
    UNROLL                               \
    for (int i = 0; i < OWN; ++i) UNROLL \
    for (int j = 0; j < OWN; ++j)

// add_stage(sums, stage) adds a stage's products to the sums of the current span.
template <class AddStage>
INLINE void multiply_panels(const PanelGemmArgs& args, AddStage add_stage) {
    extern __shared__ uint4 shared[];
    Stage* stages = reinterpret_cast<Stage*>(shared);
    const Product& product = args.product;
    if (is_ruled_out(product.condition)) return;
    const Tile tile(product, blockIdx.x, TILE, TILE);
    const bool is_scaled = args.scales[0].words;

    float totals[OWN][OWN] = {}, span[OWN][OWN] = {};
    if (product.c)
        FOR_EACH_OUTPUT(i, j) span[i][j] = tile.start(product, owned(0, i), owned(1, j));

    const auto fill = [&](u32 stage, u32 step) {
        const u32 k = tile.k_begin + step * DEPTH, quad = threadIdx.x % (TILE / 4);
        UNROLL
        for (int side = 0; side < 2; ++side) {
            const u32 first = (side == 0 ? tile.top : tile.left) + 4 * quad;
            UNROLL
            for (int pass = 0; pass < DEPTH; pass += THREADS / (TILE / 4)) {
                const u32 line = pass + threadIdx.x / (TILE / 4);
                copy_from_panel(&stages[stage].lines[side][line][quad], args.operands[side],
                                tile.item, k + line, first);
            }
            if (is_scaled && threadIdx.x < TILE / 4) {
                copy_from_panel(&stages[stage].scales[side][quad], args.scales[side], tile.item,
                                k >> args.log2_span, first);
            }
        }
    };
    const u32 steps = (tile.k_end - tile.k_begin + DEPTH - 1) / DEPTH;
    pipeline(steps, fill, [&](u32 stage, u32 step) {
        add_stage(span, stages[stage]);
        if (step + 1 < steps && ((step + 1) * DEPTH & args.span_mask) != 0) return;
        if (is_scaled) {
            const Words a(stages[stage].scales[0], 0), b(stages[stage].scales[1], 1);
            FOR_EACH_OUTPUT(i, j)
                totals[i][j] = fmaf(span[i][j], float_of(a[i]) * float_of(b[j]), totals[i][j]);
        } else {
            FOR_EACH_OUTPUT(i, j) totals[i][j] += span[i][j];
        }
        FOR_EACH_OUTPUT(i, j) span[i][j] = 0.0f;
    });

    Floats<4> row_scales[OWN / 4];
    UNROLL
    for (int i = 0; i < OWN; i += 4) {
        row_scales[i / 4] = read_neighbours<4>(product.epilogue.scale_a, tile.item,
                                               tile.top + owned(0, i), product.m, 1.0f);
    }
    UNROLL
    for (int j = 0; j < OWN; j += 4) {
        const OutputColumns columns(product, tile.item, tile.left + owned(1, j));
        UNROLL
        for (int i = 0; i < OWN; ++i) {
            columns.finish(tile.plane, tile.top + owned(0, i), row_scales[i / 4][i % 4],
                           {totals[i][j], totals[i][j + 1], totals[i][j + 2], totals[i][j + 3]});
        }
    }
}
