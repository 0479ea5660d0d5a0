// A thread owns the rows of one column whose index leaves its remainder by `buckets`. It goes through
// the indices in order, so nothing races and no sum depends on timing.
#include "common/encoding.cuh"
#include "indexed/indices.cuh"

KERNEL scatter(PARAMETER IndexedArgs args) {
    const u64 line = thread_in_grid() / args.inner, col = thread_in_grid() % args.inner;
    const u64 plane = line / args.buckets, bucket = line % args.buckets;
    if (plane >= args.outer) return;
    for (u64 entry = 0; entry < args.count; ++entry) {
        const u64 index = index_at(args, plane, entry, col);
        if (index >= args.len || (index & (args.buckets - 1)) != bucket) continue;
        const u64 from = (plane * args.count + entry) * args.inner + col;
        const u64 to = (plane * args.len + index) * args.inner + col;
        if (args.element_bytes == 8) {
            u64& old = at<u64>(args.out, to);
            old = read<u64>(args.source, from) + (args.adds ? old : 0);
        } else {
            u32& old = at<u32>(args.out, to);
            const u32 given = read<u32>(args.source, from);
            old = !args.adds      ? given
                  : args.is_float ? canonical_bits(float_of(old) + float_of(given))
                                  : old + given;
        }
    }
}
