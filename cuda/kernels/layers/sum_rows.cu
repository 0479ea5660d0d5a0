// Each row of the result is the sum, in order, of the rows of x that its part of `sources` names.
#include "layers/quads.cuh"

KERNEL sum_rows(PARAMETER SumRowsArgs args) {
    const Place place(args.quads);
    const u32 count = count_before<4>(place.col, args.cols);
    if (place.row >= args.rows || count == 0) return;
    Floats<4> sums = {args.zero, args.zero, args.zero, args.zero};
    const u32 end = read<u32>(args.starts, place.row + 1);
    for (u32 entry = read<u32>(args.starts, place.row); entry < end; ++entry) {
        const u64 first = u64(read<u32>(args.sources, entry)) * args.cols + place.col;
        const Floats<4> x = load_four(args.x, args.x_kind, first, count);
        UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += x[i];
    }
    store_four(args.out, args.out_kind, u64(place.row) * args.cols + place.col, count, sums);
}
