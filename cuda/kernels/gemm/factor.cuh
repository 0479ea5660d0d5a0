// An operand as a tensor core sees it, in one word: the exponent in the upper half, then a free
// bit, the sign, and the significand with 13 fraction bits. Adding two words adds their exponents.
#pragma once
#include "common/encoding.cuh"

constexpr int FACTOR_FRACTION_BITS = 13;
// Any product with a zero lies below every least exponent, unless the other factor is Inf or NaN.
// Any product with one of those lies above SPECIAL_FROM.
constexpr i32 ZERO_EXPONENT = -4000, SPECIAL_EXPONENT = 12000, SPECIAL_FROM = 4000;

INLINE i32 exponent_of(u32 factor) { return i32(factor) >> 16; }
INLINE i32 sign_of(u32 factor) { return 1 - i32(factor >> 13 & 2); }
INLINE u32 significand_of(u32 factor) { return factor & 0x3FFF; }

// Panels are padded with zero words, so they hold each factor less this one, which is a zero.
constexpr u32 ZERO_FACTOR = u32(ZERO_EXPONENT) << 16;

// `scale` is an E8M0 byte. Inf has a significand and NaN has none, so that 0 · Inf looks like a
// NaN.
INLINE u32 factor_of(const Encoding& e, u32 code, u32 scale) {
    const u32 magnitude = code & (e.sign_bit - 1);
    const i32 field = max(magnitude >> e.fraction_bits, 1u);
    u32 significand = (magnitude - ((field - 1) << e.fraction_bits))
                      << (FACTOR_FRACTION_BITS - e.fraction_bits);
    i32 exponent = magnitude == 0 ? ZERO_EXPONENT : field - e.bias + i32(scale) - 127;
    if (magnitude > e.max_finite || scale == 255) {
        exponent = SPECIAL_EXPONENT;
        significand = e.has_infinity && magnitude == e.max_finite + 1 && scale != 255;
    }
    return u32(exponent) << 16 | u32(code != magnitude) << 14 | significand;
}

constexpr int PRODUCT_FRACTION_BITS = 2 * FACTOR_FRACTION_BITS;

// Unlike >>, this gives 0 for a shift of 32 or more.
INLINE u32 shift_right(u32 value, u32 shift) { return __funnelshift_rc(value, 0, shift); }

INLINE i32 exponent_field(float x) { return max(bits_of(x) >> 23 & 0xFF, 1u); }

// units · 2^unit_exponent, truncated toward zero to `result_bits` fraction bits.
INLINE float truncate(i64 units, i32 unit_exponent, i32 result_bits) {
    const u64 magnitude = units < 0 ? -units : units;
    const i32 exponent = max(63 - __clzll(magnitude) + unit_exponent, -126);
    const i32 dropped = exponent - result_bits - unit_exponent;
    const u32 kept = dropped >= 0 ? magnitude >> dropped : magnitude << -dropped;
    if (kept == 0) return 0.0f;
    const u32 bits =
        exponent > 127 ? INFINITE : (u32(exponent + 126) << 23) + (kept << (23 - result_bits));
    return float_of(units < 0 ? bits | SIGN : bits);
}
