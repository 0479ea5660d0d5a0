// Adds the totals of the parts of a split K in order, and finishes them. No parts at all give +0.
#include "gemm/condition.cuh"
#include "gemm/epilogue.cuh"

KERNEL gemm_fold(PARAMETER FoldArgs args) {
    const Product& product = args.product;
    const u32 across = (product.n + 3) / 4;
    const u64 line = thread_in_grid() / across, rows = u64(product.batch) * product.m;
    if (line >= rows || is_ruled_out(product.condition)) return;
    const u32 item = line / product.m, row = line % product.m;
    const float scale = read_neighbours<1>(product.epilogue.scale_a, item, row, product.m, 1.0f)[0];
    const OutputColumns columns(product, item, thread_in_grid() % across * 4);

    Floats<4> sum = {};
    ROLLED
    for (u32 part = 0; part < args.count; ++part) {
        const u64 index = (part * rows + line) * product.n + columns.first;
        const auto total = widen<F32>(Chunk<4, 4>::load(args.planes, index, columns.count));
        UNROLL
        for (int i = 0; i < 4; ++i) sum[i] += total[i];
    }
    columns.finish(item, row, scale, sum);
}
