// Four neighbouring values of the formula FORMULA, which has INPUTS inputs.
#pragma once
#include "layers/quads.cuh"
#include "layers/formulas.cuh"
#include "layers/threefry.cuh"

// A row of the box, as its first three coordinates.
struct Row {
    u32 flat, first, second, third;

    INLINE Row(const Terms& terms, u32 flat) : flat(flat) {
        const u32 plane = flat / terms.third;
        first = plane / terms.second;
        second = plane - first * terms.second.value, third = flat - plane * terms.third.value;
    }

    INLINE u64 start(const Laid& laid) const {
        return first * laid.strides[0] + second * laid.strides[1] + third * laid.strides[2];
    }
};

INLINE Floats<4> load_input(const Laid& input, const Row& row, u32 col, u32 count) {
    if (!input.values) return {};
    if (input.runs_along_rows)
        return load_four(input.values, input.kind, row.start(input) + col, count);
    const float x = load_four(input.values, input.kind, row.start(input), min(count, 1u))[0];
    return {x, x, x, x};
}

template <class... Loaded>
INLINE Floats<4> evaluate(const Terms& terms, const Row& row, u32 col, u32 count,
                          const Loaded&... loaded) {
    if constexpr (sizeof...(loaded) < INPUTS) {
        return evaluate(terms, row, col, count, loaded...,
                        load_input(terms.inputs[sizeof...(loaded)], row, col, count));
    } else {
        // `col` is a multiple of 4. The compiler drops this call where the formula is not random.
        const u64 random = threefry(terms.constants.key[0], terms.constants.key[1], row.flat, col / 4);
        Floats<4> values;
        UNROLL
        for (int i = 0; i < 4; ++i)
            values[i] = Site{terms.constants, u32(random >> 16 * i) & 0xFFFF}.FORMULA(loaded[i]...);
        return values;
    }
}
