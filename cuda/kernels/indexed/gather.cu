// A thread fetches one element.
#include "indexed/indices.cuh"

KERNEL gather(PARAMETER IndexedArgs args) {
    const u64 to = thread_in_grid(), row = to / args.inner, col = to % args.inner;
    const u64 plane = row / args.count;
    if (plane >= args.outer) return;
    const u64 index = index_at(args, plane, row % args.count, col);
    const u64 from = (plane * args.len + index) * args.inner + col;
    const bool is_good = index < args.len;
    const u32 bytes = args.element_bytes;
    if (bytes == 8) at<u64>(args.out, to) = is_good ? read<u64>(args.source, from) : 0;
    else write_bits(args.out, bytes, to, is_good ? read_bits(args.source, bytes, from) : 0);
}
