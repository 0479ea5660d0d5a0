// AdamW over many tensors, with ADAM_BLOCK elements for each thread block. The formulas are Blend,
// SecondMoment and AdamStep. A result may lie where its input does.
#define READS_ITS_WRITES
#include "layers/formula.cuh"
#include "layers/quads.cuh"

INLINE u32 owner_of_block(const AdamArgs& args) {
    u32 low = 0;
    for (u32 high = args.count; high - low > 1;) {
        const u32 middle = (low + high) / 2;
        if (at<Stepped>(args.parameters, middle).first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    return low;
}

// Of an address that it has loaded, the compiler cannot know that.
INLINE const u8* global(const u8* address) {
    __builtin_assume(__isGlobal(address));
    return address;
}

INLINE Floats<4> rounded_to(u32 kind, const Floats<4>& x) {
    if (kind == KIND_F32) return x;
    return kind == KIND_BF16 ? widen<Bf16>(narrow<Bf16>(x)) : widen<F16>(narrow<F16>(x));
}

KERNEL adam(PARAMETER AdamArgs args) {
    const Stepped it = at<Stepped>(args.parameters, owner_of_block(args));
    const auto number = [&](int index) { return read<u32>(global(it.schedule), index); };
    const float decay = float_of(number(0)), correction = float_of(number(1)), rate = float_of(number(2));
    const Parameters constants[] = {{number(3), number(4)}, {number(5), number(6)}, {number(7)}};
    const u64 start = u64(blockIdx.x - it.first_block) * ADAM_BLOCK, end = min(start + ADAM_BLOCK, it.len);
    ROLLED
    for (u64 index = start + 4 * threadIdx.x; index < end; index += 4 * THREADS) {
        const u32 count = count_before<4>(index, end);
        const auto load = [&](const u8* values, u32 kind) {
            return values ? load_four(global(values), kind, index, count) : Floats<4>{};
        };
        Floats<4> first = load(it.moments[0], KIND_F32), second = load(it.moments[1], KIND_F32);
        const Floats<4> master = load(it.master, KIND_F32), gradient = load(it.gradient, it.gradient_kind);
        Floats<4> weight = load(it.weight, it.weight_kind);
        const Floats<4> seen = rounded_to(it.weight_kind, master);
        UNROLL
        for (int i = 0; i < 4; ++i) {
            const float slope = it.maximizes ? -gradient[i] : gradient[i];
            first[i] = value_of<0>(constants[0], first[i], slope);
            second[i] = value_of<1>(constants[1], second[i], slope);
            const float exact = it.master && seen[i] == weight[i] ? master[i] : weight[i];
            weight[i] = value_of<2>(constants[2], exact, first[i], second[i], decay, correction, rate);
        }
        store_four(it.out[0], KIND_F32, index, count, weight);
        store_four(it.out[1], KIND_F32, index, count, first);
        store_four(it.out[2], KIND_F32, index, count, second);
        if (it.rounded) store_four(it.rounded, it.rounded_kind, index, count, weight);
    }
}
