// What the warps of `gemm_wgmma` share: their tiles, and the rings through which they are fed.
#pragma once
#include "gemm/fragment_output.cuh"
#include "gemm/hopper.cuh"

constexpr int TILE_ROWS = 128, ROW_BYTES = 128, CONSUMER_WARPS = 8;
constexpr int STAGE_LEN = ROW_BYTES / ELEMENT_BYTES;
// Consumers go through K in steps of 128 elements, which are two stages of a 16-bit type.
constexpr int STEP = 128, STAGES_PER_STEP = ELEMENT_BYTES;
constexpr int SPANS_PER_STEP = SPAN == 0 ? 1 : STEP / SPAN;
// Between them, the three warpgroups have 3 x 168 registers for a thread of each.
constexpr int CONSUMER_REGISTERS = TILE_COLS == 128 ? 208 : 232;
constexpr int PRODUCER_REGISTERS = 3 * 168 - 2 * CONSUMER_REGISTERS;
static_assert(THREADS == 128 + 32 * CONSUMER_WARPS && STAGES % STAGES_PER_STEP == 0);

// Each 64 rows of a transposed operand are stored in the same place, as 64 lines of K.
struct Operands {
    u8 a[TILE_ROWS][ROW_BYTES], b[TILE_COLS][ROW_BYTES];
};

// Several spans at a time, since a grid's neighbours mostly lie along K. The padding spreads the
// spans over the banks.
constexpr int SPANS_PER_SLOT = 4, SCALE_SLOTS = TILE_COLS == 128 ? 3 : 2;
struct Scales {
    float a[SPANS_PER_SLOT][TILE_ROWS + 8], b[SPANS_PER_SLOT][TILE_COLS + 8];
};

// 128 bytes of each of a warp's rows of D, on their way out.
struct Piece {
    uint4 rows[16][8];
};

// A place in a ring.
template <int SLOTS>
struct Cursor {
    u32 slot = 0, parity = 0;

    INLINE void advance(u32 slots = 1) {
        slot += slots;
        if (slot == SLOTS) slot = 0, parity ^= 1;
    }
};

template <int SLOTS>
struct Ring {
    Barrier full[SLOTS], empty[SLOTS];

    INLINE void init(u32 fillers, u32 users) {
        UNROLL
        for (int slot = 0; slot < SLOTS; ++slot) full[slot].init(fillers), empty[slot].init(users);
    }

    // On the first lap this passes at once: a new barrier counts its odd phase as over.
    INLINE void wait_until_empty(const Cursor<SLOTS>& at) { empty[at.slot].wait(at.parity ^ 1); }
};

constexpr int PIECES_PER_WARP = SCALED ? 1 : 2;

// Scales take the place of each warp's second piece.
struct ScalesAfterPieces {
    Piece pieces[CONSUMER_WARPS];
    Scales slots[SCALE_SLOTS];
};

struct Shared {
    Operands operands[STAGES];
    union {
        Piece pieces[2][CONSUMER_WARPS];
        ScalesAfterPieces scales;
    };
    Margins<TILE_COLS> margins;
    Ring<STAGES> operand_ring;
    Ring<SCALE_SLOTS> scale_ring;
    Ring<1> margin_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The blocks of a pair take tiles that lie one above the other, so they need the same part of B.
// The lower tile may lie outside D, and then its block only helps to load.
struct Schedule {
    const WgmmaArgs& args;

    INLINE u32 rank() const { return args.is_paired ? blockIdx.x % 2 : 0; }

    template <class Work>
    INLINE void for_each_tile(Work work) const {
        const u32 log2_blocks = args.is_paired;
        ROLLED
        for (u32 index = blockIdx.x >> log2_blocks; index < args.turns;
             index += gridDim.x >> log2_blocks) {
            work(Tile(args.product, index, TILE_ROWS, TILE_COLS, log2_blocks, rank()));
        }
    }
};

INLINE u32 steps_of(const Tile& tile) { return (tile.k_end - tile.k_begin + STEP - 1) / STEP; }

// One arrival for a whole warp.
INLINE void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
}
