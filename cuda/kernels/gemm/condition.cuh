// Where a product's kernel depends on its operands' values, both kernels are launched, and the one
// that is ruled out returns at once. So the host never waits for the answer.
#pragma once
#include "common/basics.cuh"

INLINE bool is_ruled_out(const Condition& condition) {
    if (!condition.classes) return false;
    const bool are_admitted = (read<u32>(condition.classes, 0) & ~condition.admitted) == 0;
    return are_admitted == condition.is_fallback;
}
