// The `hopper` profile on the tensor cores of sm_90a.
//
// A thread block stays on its multiprocessor and takes one tile of 128 x TILE_COLS after another.
// One thread feeds a ring of stages through the copy engine, 128 bytes of K each, and runs ahead
// into the next tile. Three warps beside it fetch scales and biases. Two warpgroups take 64 rows
// each. While one folds a span into its totals, in registers, the other has the tensor cores.
//
// SPAN is 32, 64 or 128, or 0 if all of K is one chain. SCALED says that each span has scales, and
// COLUMNS_SHARE_A_SCALE that those of B change only at multiples of 128 rows.
#include "gemm/condition.cuh"
#include "gemm/wgmma_output.cuh"
#include "gemm/wgmma_producers.cuh"

constexpr int SLICES = ROW_BYTES / 32;
// The wide tile has no registers left for loading c.
constexpr bool TAKES_C = TILE_COLS == 128 && !SCALED;

struct Consumer {
    const Schedule& schedule;
    Shared& shared;
    u32 warp;
    Cursor<STAGES> cursor;
    Cursor<SCALE_SLOTS> scale_cursor;
    Cursor<1> margin_cursor;

    // This warp's first row.
    INLINE u32 top() const { return warp * 16; }

    INLINE void acquire_step() {
        UNROLL
        for (int i = 0; i < STAGES_PER_STEP; ++i)
            shared.operand_ring.full[cursor.slot + i].wait(cursor.parity);
    }

    // In a pair, both blocks fill a stage, so both must hear that it is free.
    INLINE void release_step(u32 stage) {
        const u32 lane = threadIdx.x % 32;
        UNROLL
        for (int i = 0; i < STAGES_PER_STEP; ++i) {
            Barrier& empty = shared.operand_ring.empty[stage + i];
            if (lane == 0) empty.arrive();
            if (lane == 1 && schedule.args.is_paired) empty.arrive_in(schedule.rank() ^ 1);
        }
    }

    // An instruction names its operands' layouts, so each pair of them has its own loop.
    template <class Loop>
    INLINE void in_layouts(Loop loop) const {
        if constexpr (ELEMENT_BYTES == 2) {
            const bool a = schedule.args.operands[0].is_transposed,
                       b = schedule.args.operands[1].is_transposed;
            if (a && b) return loop(Layouts<true, true>());
            if (a) return loop(Layouts<true, false>());
            if (b) return loop(Layouts<false, true>());
        }
        loop(Layouts<false, false>());
    }

    // Starts adding COUNT slices of the current step, from slice `first`, for the columns from
    // `left`.
    template <int COUNT, int COLS, bool A, bool B>
    INLINE void start_slices(Layouts<A, B>, Fragment<COLS>& sums, int first, int left, bool keep) {
        const Operands& operands = shared.operands[cursor.slot];
        const u64 a = descriptor<A>(operands.a[warp / 4 * 64]), b = descriptor<B>(operands.b[left]);
        wgmma_fence();
        UNROLL
        for (int i = first; i < first + COUNT; ++i) {
            const auto offset = [&](bool is_transposed) {
                const u32 slice_bytes = is_transposed ? 16 * ROW_BYTES : 32;
                return u32(i / SLICES * sizeof(Operands) + i % SLICES * slice_bytes) / 16;
            };
            wgmma<A, B>(sums, a + offset(A), b + offset(B), keep || i > first);
        }
        wgmma_commit();
    }

    template <int TURNS, int COLS>
    INLINE void finish(Fragment<COLS> (&totals)[TURNS], const Tile& tile) {
        const WgmmaArgs& args = schedule.args;
        const Product& product = args.product;
        shared.margin_ring.full[0].wait(margin_cursor.parity);
        margin_cursor.advance();
        const u32 first_row = tile.top + top();
        UNROLL
        for (int turn = 0; turn < TURNS; ++turn) {
            const u32 left = tile.left + COLS * turn;
            if (first_row >= product.m || left >= product.n) break;
            shared.margins.apply(totals[turn], product, top(), COLS * turn);
            with_output_type(product, [&](auto type) {
                using T = decltype(type);
                if (args.stores_boxes)
                    store_by_pieces<T>(totals[turn], args, shared, warp, tile.plane, first_row,
                                       left);
                else store_directly<T>(totals[turn], product, tile.plane, first_row, left);
            });
        }
        arrive_as_warp(shared.margin_ring.empty[0]);
    }

    // One step's instructions run while the next one's are issued.
    INLINE void sum_as_one_chain(const Product& product, const Tile& tile) {
        Fragment<TILE_COLS> totals[1];
        auto& sums = totals[0];
        if (TAKES_C && product.c) sums.start_from_c(product, tile, top(), 0);
        in_layouts([&](auto layouts) {
            pin(sums);
            // A loop that might not run at all would make the assembler serialise the instructions.
            u32 previous = 0, step = 0;
            ROLLED
            do {
                acquire_step();
                start_slices<STAGES_PER_STEP * SLICES>(layouts, sums, 0, 0, true);
                wgmma_wait<1>();
                if (step > 0) release_step(previous);
                previous = cursor.slot;
                cursor.advance(STAGES_PER_STEP);
            } while (++step < steps_of(tile));
            wgmma_wait<0>();
            pin(sums);
            release_step(previous);
        });
        finish(totals, tile);
    }

    // The registers hold the totals and 128 columns of one span, so a wide tile takes two turns.
    INLINE void sum_in_spans(const Product& product, const Tile& tile) {
        constexpr int TURNS = TILE_COLS / 128, STEPS_PER_SLOT = SPANS_PER_SLOT / SPANS_PER_STEP,
                      SLICES_PER_SPAN = STAGES_PER_STEP * SLICES / SPANS_PER_STEP;
        Fragment<128> totals[TURNS], sums;
        if (TAKES_C && product.c) sums.start_from_c(product, tile, top(), 0);
        in_layouts([&](auto layouts) {
            ROLLED
            for (u32 step = 0; step < steps_of(tile); ++step, cursor.advance(STAGES_PER_STEP)) {
                const u32 in_slot = step % STEPS_PER_SLOT;
                const Scales& scales = shared.scales.slots[scale_cursor.slot];
                if (SCALED && in_slot == 0)
                    shared.scale_ring.full[scale_cursor.slot].wait(scale_cursor.parity);
                acquire_step();
                UNROLL
                for (int span = 0; span < SPANS_PER_STEP; ++span) {
                    UNROLL
                    for (int turn = 0; turn < TURNS; ++turn) {
                        pin(sums);
                        start_slices<SLICES_PER_SPAN>(layouts, sums, span * SLICES_PER_SPAN,
                                                      128 * turn, TAKES_C && step == 0);
                        wgmma_wait<0>();
                        pin(sums);
                        if (span == SPANS_PER_STEP - 1 && turn == TURNS - 1)
                            release_step(cursor.slot);
                        const u32 line = in_slot * SPANS_PER_STEP + span;
                        if (SCALED) {
                            totals[turn].template fold_scaled<COLUMNS_SHARE_A_SCALE>(
                                sums, scales.a[line] + top(), scales.b[line] + 128 * turn);
                        } else {
                            totals[turn].fold(sums);
                        }
                    }
                }
                if (SCALED && (in_slot == STEPS_PER_SLOT - 1 || step + 1 == steps_of(tile))) {
                    arrive_as_warp(shared.scale_ring.empty[scale_cursor.slot]);
                    scale_cursor.advance();
                }
            }
        });
        finish(totals, tile);
    }
};

LARGE_KERNEL gemm_wgmma(PARAMETER WgmmaArgs args) {
    // The swizzle repeats every 1024 bytes, and is a function of the address.
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (is_ruled_out(args.product.condition)) return;
    if (threadIdx.x == 0) {
        prefetch_map(args.maps[0]), prefetch_map(args.maps[1]);
        shared.operand_ring.init(1, CONSUMER_WARPS << args.is_paired);
        if (SCALED) shared.scale_ring.init(2, CONSUMER_WARPS);
        shared.margin_ring.init(1, CONSUMER_WARPS);
        publish_barriers();
    }
    __syncwarp();
    if (args.is_paired) sync_cluster();
    else __syncthreads();

    // The shuffle tells the compiler that the value is uniform, so descriptors stay in uniform
    // registers.
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Schedule schedule = {args};
    if (warp >= CONSUMER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce_operands(schedule, shared);
        else if (warp == CONSUMER_WARPS + 1) produce_margins(schedule, shared);
        else if (SCALED && warp == CONSUMER_WARPS + 2) produce_scales<0>(schedule, shared);
        else if (SCALED && warp == CONSUMER_WARPS + 3) produce_scales<1>(schedule, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        Consumer consumer = {schedule, shared, warp};
        schedule.for_each_tile([&](const Tile& tile) {
            if constexpr (SPAN == 0) consumer.sum_as_one_chain(args.product, tile);
            else consumer.sum_in_spans(args.product, tile);
        });
        // The block's shared memory must outlast the stores that read it.
        if (threadIdx.x % 32 == 0) wait_until_stores_have_read<0>();
    }
}
