// A warp combines up to FOLD_COLUMNS terms of a row.
#include "layers/combine.cuh"

using F = Formula<0>;

KERNEL_FOR(4) fold_rows(PARAMETER FoldTermsArgs args) {
    const u64 warp = thread_in_grid() / 32;
    if (warp / args.partials >= args.terms.rows) return;
    const Row row(args.terms, warp / args.partials);
    const u32 left = warp % args.partials * FOLD_COLUMNS;
    const float total =
        total_of_run<F>(left, min(left + FOLD_COLUMNS, args.terms.cols),
                        [&](u32 col, u32 count) { return evaluate<F>(args.terms, row, col, count); });
    if (threadIdx.x % 32 == 0) at<u32>(args.out, warp) = finished(total, args.divisor);
}
