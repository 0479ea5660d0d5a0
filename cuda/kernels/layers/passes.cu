// A thread block takes a few whole rows through all the passes, while they are in its cache.
#define READS_ITS_WRITES
#include "layers/slab.cuh"

KERNEL_FOR(3) passes(PARAMETER PassesArgs args) {
    const Terms& last = args.all.passes[FORMULA_COUNT - 1].terms;
    const u32 top = blockIdx.x * args.slab_rows;
    const Slab slab = {top, min(top + args.slab_rows, last.rows), 0, last.cols};
    earlier_passes(args.all, slab);
    map_slab<FORMULA_COUNT - 1>(args.all, slab, false);
}
