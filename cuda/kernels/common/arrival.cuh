// Lets the last of some thread blocks finish their work, in place of another launch.
#pragma once
#include "common/basics.cuh"

// Whether all the others that share this counter have called it. What they wrote before can then be
// read, though not through `read`. The counter starts as 0, and ends so.
INLINE bool arrives_last(u8* counters, u32 counter, u32 blocks) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(&at<u32>(counters, counter), blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
