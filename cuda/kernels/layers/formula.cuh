// The kernel's formulas, which the host prints as FORMULAS. Each has INPUTS, RANDOM, FUSED, FOLDS and
// TAKES_MAX, and `at` gives its value at one of several positions.
#pragma once
#include "common/convert.cuh"

using Parameters = Array<u32, FORMULA_PARAMETERS>;

template <int INDEX>
struct Formula;
FORMULAS

template <int INDEX, class... Inputs>
INLINE float value_of(const Parameters& parameters, Inputs... inputs) {
    const Floats<1> each[] = {{inputs}...};
    return Formula<INDEX>::at(parameters, each, 0, 0);
}
