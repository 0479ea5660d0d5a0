// Stores each term.
#include "layers/terms.cuh"

KERNEL map(PARAMETER MapArgs args) {
    const Place place(args.quads);
    const u32 count = count_before<4>(place.col, args.terms.cols);
    if (place.row >= args.terms.rows || count == 0) return;
    const Row row(args.terms, place.row);
    const Floats<4> values = evaluate<Formula<0>>(args.terms, row, place.col, count);
    const Laid& out = args.out;
    const u64 first = row.start(out) + place.col;
    if (!Formula<0>::FUSED || !out.is_integer) return store_four(out.values, out.kind, first, count, values);
    UNROLL
    for (int i = 0; i < 4; ++i) {
        if (i < count) write_bits(out.values, out.element_bytes, first + i, bits_of(values[i]));
    }
}
