// The warps of `gemm_wgmma` that fetch, ahead of the two warpgroups that multiply.
#pragma once
#include "gemm/wgmma_shared.cuh"

// Copies the rows from `begin` to `end` of one stage, for this block or for both of a pair.
INLINE void copy_rows(const WgmmaArgs& args, int side, u8 (*rows)[ROW_BYTES], const Tile& tile,
                      u32 k, u32 begin, u32 end, bool to_both, Barrier& full) {
    const MappedOperand& operand = args.operands[side];
    const bool is_transposed = ELEMENT_BYTES == 2 && operand.is_transposed;
    const u32 item = operand.is_batched ? tile.item : 0;
    ROLLED
    for (u32 row = begin; row < end; row += operand.box_rows) {
        const u32 first = (side == 0 ? tile.top : tile.left) + row;
        const u32 x = is_transposed ? first : k, y = is_transposed ? k : first;
        if (to_both) multicast_box(rows[row], args.maps[side], x, y, item, full);
        else copy_box(rows[row], args.maps[side], x, y, item, full);
    }
}

// For one thread. In a pair, each block loads half of B for both.
INLINE void produce_operands(const Schedule& schedule, Shared& shared) {
    const WgmmaArgs& args = schedule.args;
    const u32 cols = TILE_COLS >> args.is_paired, left = schedule.rank() * cols;
    Cursor<STAGES> cursor;
    schedule.for_each_tile([&](const Tile& tile) {
        ROLLED
        for (u32 done = 0; done < steps_of(tile) * STAGES_PER_STEP; ++done, cursor.advance()) {
            const u32 k = tile.k_begin + done * STAGE_LEN;
            Operands& stage = shared.operands[cursor.slot];
            Barrier& full = shared.operand_ring.full[cursor.slot];
            shared.operand_ring.wait_until_empty(cursor);
            full.arrive_expecting(sizeof(Operands));
            copy_rows(args, 0, stage.a, tile, k, 0, TILE_ROWS, false, full);
            copy_rows(args, 1, stage.b, tile, k, left, left + cols, args.is_paired, full);
        }
    });
    if (!args.is_paired) return;
    // The block must stay until the other's consumers have made their last arrivals here.
    ROLLED
    for (int stage = 0; stage < STAGES; ++stage, cursor.advance())
        shared.operand_ring.wait_until_empty(cursor);
}

// For one warp. It reads 8 rows of 4 spans at a time, which fills sectors whether or not the grid
// is transposed.
template <int SIDE>
INLINE void produce_scales(const Schedule& schedule, Shared& shared) {
    constexpr int ROWS = SIDE == 0 ? TILE_ROWS : TILE_COLS;
    constexpr bool IS_SHARED = SIDE == 1 && COLUMNS_SHARE_A_SCALE;
    constexpr int AT_ONCE = IS_SHARED ? 1 : PRODUCER_REGISTERS > 64 ? 16 : 8;
    constexpr int ROWS_AT_ONCE = IS_SHARED ? ROWS : 8 * AT_ONCE;
    const Product& product = schedule.args.product;
    const Strided& grid = schedule.args.scales[SIDE];
    const u32 span = threadIdx.x % SPANS_PER_SLOT, own_row = lane_row() * (IS_SHARED ? 128 : 1);
    Cursor<SCALE_SLOTS> cursor;
    schedule.for_each_tile([&](const Tile& tile) {
        constexpr u32 LEN = STEP / SPANS_PER_STEP;
        ROLLED
        for (u32 k = tile.k_begin; k < tile.k_end; k += SPANS_PER_SLOT * LEN, cursor.advance()) {
            Scales& slot = shared.scales.slots[cursor.slot];
            shared.scale_ring.wait_until_empty(cursor);
            ROLLED
            for (u32 row = own_row; row < ROWS; row += ROWS_AT_ONCE) {
                const RowSeries rows = {(SIDE == 0 ? tile.top : tile.left) + row, 8,
                                        SIDE == 0 ? product.m : product.n};
                // A span beyond K sums to +0, so any finite scale will do.
                Fetched<AT_ONCE> fetched;
                if (k + span * LEN < tile.k_end)
                    fetched.load(grid, tile.item, k / LEN + span, rows, 1.0f);
                fetched.store(grid, SIDE == 0 ? &slot.a[span][row] : &slot.b[span][row], 8);
            }
            arrive_as_warp(shared.scale_ring.full[cursor.slot]);
        }
    });
}

// For one warp.
INLINE void produce_margins(const Schedule& schedule, Shared& shared) {
    Cursor<1> cursor;
    schedule.for_each_tile([&](const Tile& tile) {
        // This lasts as long as a tile. If it never ends, one of the consumers' waits will trap.
        shared.margin_ring.empty[0].wait_without_limit(cursor.parity ^ 1);
        shared.margins.fetch<32>(schedule.args.product, tile, threadIdx.x % 32);
        arrive_as_warp(shared.margin_ring.full[0]);
        cursor.advance();
    });
}
