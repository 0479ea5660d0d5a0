// A thread combines up to FOLD_ROWS terms of each of four columns in pairs. With `totals`, the last
// thread block of a strip of columns then combines what all of them have left.
#include "common/arrival.cuh"
#include "layers/combine.cuh"

using F = Formula<0>;
constexpr int LEVELS = 5;
static_assert(FOLD_ROWS == 1 << LEVELS);

INLINE void fold_run(const FoldTermsArgs& args, const Place& place, u32 count) {
    // A binary counter: level n holds the total of 2^n terms while bit n of their number is set.
    Floats<4> waiting[LEVELS] = {}, total;
    ROLLED
    for (u32 index = 0; index < FOLD_ROWS; ++index) {
        const u32 row = place.row * FOLD_ROWS + index;
        total = {neutral<F>(), neutral<F>(), neutral<F>(), neutral<F>()};
        if (row < args.terms.rows)
            total = evaluate<F>(args.terms, Row(args.terms, row), place.col, count);
        const u32 carries = __popc(index & ~(index + 1));
        UNROLL
        for (int level = 0; level < LEVELS; ++level) {
            UNROLL
            for (int i = 0; i < 4; ++i) {
                if (level < carries) total[i] = combine<F>(waiting[level][i], total[i]);
                waiting[level][i] = level == carries ? total[i] : waiting[level][i];
            }
        }
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
        const u64 index = u64(place.row) * args.terms.cols + place.col + i;
        if (i < count) at<u32>(args.out, index) = finished(total[i], args.totals ? 1.0f : args.divisor);
    }
}

KERNEL_FOR(3) fold_columns(PARAMETER FoldTermsArgs args) {
    const Place place(args.quads);
    const u32 count = count_before<4>(place.col, args.terms.cols);
    if (place.row < args.partials && count > 0) fold_run(args, place, count);
    if (!args.totals) return;

    const Divisor& strips = args.quads.tiles_across;
    const u32 strip = blockIdx.x - blockIdx.x / strips * strips.value;
    if (!arrives_last(args.counters, strip, gridDim.x / strips)) return;
    const u32 cols = 4 << args.quads.log2_lanes, left = strip * cols;
    const u32 width = min(cols, args.terms.cols - left);
    float* partials = &at<float>(args.out, left);
    combine_rows<F>(partials, args.partials, args.terms.cols, cols, width);
    if (threadIdx.x < width)
        at<u32>(args.totals, left + threadIdx.x) = finished(partials[threadIdx.x], args.divisor);
}
