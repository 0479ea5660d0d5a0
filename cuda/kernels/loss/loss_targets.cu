// One thread block reads all targets: it records the lowest bad one, or writes the mean's divisor.
#include "common/basics.cuh"

KERNEL loss_targets(PARAMETER LossTargetsArgs args) {
    __shared__ u32 counted, lowest_bad;
    if (threadIdx.x == 0) counted = 0, lowest_bad = ~0u;
    __syncthreads();
    const Labels& labels = args.labels;
    u32 count = 0, bad = ~0u;
    for (u32 row = threadIdx.x; row < labels.rows; row += THREADS) {
        const i64 target = read<i64>(labels.target, row);
        if (target == labels.ignore_index) continue;
        ++count;
        if (u64(target) >= labels.vocabulary) bad = min(bad, row);
    }
    atomicAdd(&counted, count);
    if (bad != ~0u) atomicMin(&lowest_bad, bad);
    __syncthreads();
    if (threadIdx.x > 0) return;
    if (args.divisor) at<float>(args.divisor, 0) = __uint2float_rn(max(counted, 1u));
    if (args.status && lowest_bad != ~0u) {
        record_fault(args.status, {args.fault, lowest_bad, labels.vocabulary,
                                   read<i64>(labels.target, lowest_bad)});
    }
}
