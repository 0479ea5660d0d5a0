// An upload whose bytes travel as the kernel's argument, so that a graph can keep them.
#include "common/basics.cuh"

KERNEL put(PARAMETER PutArgs args) {
    const u8* bytes = reinterpret_cast<const u8*>(&args.words);
    ROLLED
    for (u32 index = threadIdx.x; index < args.len; index += THREADS) at<u8>(args.out, index) = bytes[index];
}
