// Four elements of f32, bf16 or f16. The type is a uniform branch, which saves a kernel for each
// mix.
#pragma once
#include "common/convert.cuh"

INLINE Floats<4> load_four(const u8* values, u32 kind, u64 first, u32 count) {
    if (kind == KIND_F32) return widen<F32>(Chunk<4, 4>::load(values, first, count));
    const auto chunk = Chunk<2, 4>::load(values, first, count);
    return kind == KIND_BF16 ? widen<Bf16>(chunk) : widen<F16>(chunk);
}

INLINE void store_four(u8* values, u32 kind, u64 first, u32 count, const Floats<4>& x) {
    if (kind == KIND_F32) narrow<F32>(x).store(values, first, count);
    else (kind == KIND_BF16 ? narrow<Bf16>(x) : narrow<F16>(x)).store(values, first, count);
}

INLINE void store_four_shared(u8* values, u32 kind, u32 first, const Floats<4>& x) {
    if (kind == KIND_F32) {
        reinterpret_cast<float4*>(values)[first / 4] = {x[0], x[1], x[2], x[3]};
    } else {
        const auto chunk = kind == KIND_BF16 ? narrow<Bf16>(x) : narrow<F16>(x);
        reinterpret_cast<uint2*>(values)[first / 4] = {chunk.words[0], chunk.words[1]};
    }
}

// Deals the positions of a matrix to threads, four columns to each.
struct Place {
    u32 row, col;

    INLINE Place(const Quads& quads) {
        const u32 band = blockIdx.x / quads.tiles_across, lanes = 1 << quads.log2_lanes;
        row = band * (THREADS >> quads.log2_lanes) + (threadIdx.x >> quads.log2_lanes);
        col = 4 * ((blockIdx.x - band * quads.tiles_across.value) * lanes +
                   (threadIdx.x & (lanes - 1)));
    }
};
