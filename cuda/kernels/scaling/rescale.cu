// Delayed scaling's update, with a thread block for each history. The formulas are Finite and NextScale.
#include "layers/formula.cuh"

INLINE float or_zero(float x) { return value_of<0>({}, x); }

KERNEL rescale(PARAMETER RescaleArgs args) {
    // Of the rows after the first, before the step and after it.
    __shared__ u32 largest[2][MAX_SLOTS];
    const History history = at<History>(args.histories, blockIdx.x);
    const u32 slots = history.slots, slot = threadIdx.x % slots, at_once = THREADS / slots;
    const auto amax_at = [&](u32 row) { return read<float>(history.amaxes, u64(row) * slots + slot); };
    float* out = &at<float>(history.out, 0);
    if (threadIdx.x < slots) largest[0][slot] = largest[1][slot] = 0;
    __syncthreads();

    float first = amax_at(0), before = 0.0f, after = 0.0f;
    if (slot < history.latest_count) {
        const float latest = read<float>(history.latest, slot);
        first = history.replaces ? latest : fmaxf(fabsf(first), fabsf(latest));
    }
    first = or_zero(first);
    ROLLED
    for (u32 row = threadIdx.x / slots; row < history.rows && threadIdx.x < at_once * slots; row += at_once) {
        float next = row > history.rows - history.length ? amax_at(row) : 0.0f;
        if (history.steps) {
            next = or_zero(next), before = fmaxf(before, fabsf(next));
            // A tensor that was not used keeps its history as it is.
            if (row > history.rows - history.length && first != 0.0f)
                next = row + 1 == history.rows ? first : or_zero(amax_at(row + 1));
            out[u64(row + 1) * slots + slot] = next;
        }
        after = fmaxf(after, fabsf(next));
    }
    atomicMax(&largest[0][slot], bits_of(before));
    atomicMax(&largest[1][slot], bits_of(after));
    __syncthreads();
    if (threadIdx.x >= slots) return;

    float scale = float_of(canonical_bits(read<float>(history.scale, slot)));
    if (history.steps) {
        const float amax = history.follows_latest ? first : fmaxf(float_of(largest[0][slot]), fabsf(first));
        out[slot] = scale = value_of<1>({bits_of(history.target), bits_of(1.0f)}, amax, first, scale);
        out += u64(history.rows + 1) * slots + 1;
        if (slot == 0) out[-1] = history.length;
    }
    const bool is_known = history.length == 1 ? scale != 1.0f : or_zero(float_of(largest[1][slot])) != 0.0f;
    out[slot] = is_known ? scale : 0.0f;
}
