// One output's block under any rule, with terms and their sum in 64 bits.
#pragma once
#include "gemm/factor.cuh"

// Terms get this many fraction bits before they are shifted into place.
constexpr int TERM_BITS = 40;

// What to add to a magnitude, so that truncating it by `dropped` bits rounds it.
INLINE u64 increment(u64 magnitude, bool is_negative, i32 dropped, u32 rounding) {
    if (dropped <= 0) return 0;
    const u64 mask = (u64(1) << dropped) - 1;
    if (rounding == ROUND_NEAREST) return (mask >> 1) + (magnitude >> dropped & 1);
    return rounding == (is_negative ? ROUND_DOWN : ROUND_UP) ? mask : 0;
}

// units · 2^unit_exponent, as the rule rounds it.
INLINE float rounded_sum(i64 units, i32 unit_exponent, const TensorCore& unit) {
    const u64 magnitude = units < 0 ? -units : units;
    const i32 exponent = max(63 - __clzll(magnitude) + unit_exponent, -126);
    const i32 dropped = exponent - unit.result_bits - unit_exponent;
    const i64 raised = magnitude + increment(magnitude, units < 0, dropped, unit.rounding);
    return truncate(units < 0 ? -raised : raised, unit_exponent, unit.result_bits);
}

// Adds to c the products of the factors a(k) and b(k), from `first` up to `end`.
template <class A, class B>
INLINE float add_any_block(float c, u32 first, u32 end, A a, B b, const TensorCore& unit) {
    const i32 field = exponent_field(c), of_c = c == 0.0f ? ZERO_EXPONENT : field - 127;
    i32 largest = max(of_c, unit.min_exponent);
    ROLLED
    for (u32 k = first; k < end; ++k) largest = max(largest, exponent_of(a(k)) + exponent_of(b(k)));

    const auto term = [&](u32 significand, int fraction_bits, i32 exponent) {
        const i32 shift = min(largest - exponent + TERM_BITS - unit.aligned_bits, 63);
        return i64(u64(significand) << (TERM_BITS - fraction_bits) >> shift);
    };
    i64 units = term((bits_of(c) & ~SIGN) - (u32(field - 1) << 23), 23, of_c);
    if (c < 0.0f) units = -units;
    ROLLED
    for (u32 k = first; k < end; ++k) {
        const u32 x = a(k), y = b(k), product = significand_of(x) * significand_of(y);
        const i32 exponent = exponent_of(x) + exponent_of(y), sign = sign_of(x) * sign_of(y);
        units += term(product, PRODUCT_FRACTION_BITS, exponent) * sign;
        if (exponent >= SPECIAL_FROM) c += float_of(product ? INFINITE : CANONICAL_NAN) * float(sign);
    }
    return is_finite(c) ? rounded_sum(units, largest - unit.aligned_bits, unit) : c;
}

// The same for as many blocks as that takes.
template <class A, class B>
INLINE float add_blocks(float c, u32 first, u32 end, A a, B b, const TensorCore& unit) {
    ROLLED
    for (u32 k = first; k < end; k += unit.block) {
        c = add_any_block(c, k, min(k + unit.block, end), a, b, unit);
    }
    return c;
}
