// The steps of layer_math.rs, in the same order and under the same names. Nothing here is fused.
#pragma once
#include "common/encoding.cuh"
#include "common/exp.cuh"

// The formulas for one position.
struct Site {
    const Constants& constants;
    u32 random;

    INLINE float k(int index) const { return constants.k[index]; }

    static INLINE float exp_of_minus(float x) { return exp_of_half_gap(fabsf(x) * 0.5f); }

    INLINE float identity(float x) const { return x; }

    INLINE float blend(float a, float b) const { return a * k(0) + b * k(1); }

    INLINE float product(float a, float b) const { return a * (b - k(0)); }

    INLINE float choose(float flag, float a, float b) const { return flag != 0.0f ? a : b; }

    INLINE float rotate(float own, float cos, float other, float sin) const {
        return own * cos + (other * sin) * k(0);
    }

    INLINE float dropout(float x, float residual) const {
        const float y = random < constants.threshold ? 0.0f : x * k(0);
        return k(1) != 0.0f ? y + residual : y;
    }

    INLINE float inverse_root(float variance) const { return 1.0f / sqrtf(variance + k(0)); }

    INLINE float squared_deviation(float x, float mean) const { return (x - mean) * (x - mean); }

    INLINE float normalized(float x, float mean, float factor, float gamma, float beta) const {
        return product((x - mean) * factor, gamma) + beta;
    }

    INLINE float norm_term(float x, float mean, float factor, float gamma, float dy) const {
        return product(dy, gamma) * ((x - mean) * factor);
    }

    INLINE float norm_gradient(float x, float mean, float factor, float gamma, float dy,
                               float offset, float slope) const {
        return ((product(dy, gamma) - offset) - ((x - mean) * factor) * slope) * factor;
    }

    INLINE float mask(float query, float key, float query_pads, float key_pads) const {
        return key - query > 0.0f || query_pads != 0.0f || key_pads != 0.0f ? 1.0f : 0.0f;
    }

    INLINE float score(float x, float mask) const {
        return mask != 0.0f ? -float_of(INFINITE) : x * k(0);
    }

    INLINE float exponential(float x, float mask, float max) const {
        return mask != 0.0f ? 0.0f : exp_of_minus(max - x * k(0));
    }

    INLINE float softmax(float x, float mask, float max, float sum) const {
        return mask != 0.0f ? 0.0f : exp_of_minus(max - x * k(0)) / sum;
    }

    INLINE float softmax_gradient(float p, float dp, float dot) const {
        return (p * (dp - dot)) * k(0);
    }

    struct Sigmoid {
        float value, spread, clamped;
    };

    INLINE Sigmoid sigmoid(float x) const {
        const float clamped = fabsf(x) > SWISH_LIMIT ? (x < 0.0f ? -SWISH_LIMIT : SWISH_LIMIT) : x;
        const float u = clamped * (k(1) + k(2) * (clamped * clamped));
        const float exp = exp_of_minus(u), larger = 1.0f / (1.0f + exp), smaller = exp * larger;
        return {bits_of(u) >= SIGN ? smaller : larger, smaller * larger, clamped};
    }

    INLINE float swish(float x, float gate) const {
        const Sigmoid s = sigmoid(x);
        return product((x < 0.0f ? s.clamped : x) * s.value, gate);
    }

    INLINE float swish_gradient(float x, float gate, float dy) const {
        const Sigmoid s = sigmoid(x);
        const float slope =
            s.value + (s.clamped * (k(1) + k(3) * (s.clamped * s.clamped))) * s.spread;
        return product(slope * dy, gate);
    }

    INLINE float rectify(float x, float gate) const {
        const float y = x <= 0.0f ? 0.0f : x;
        return product(k(1) != 0.0f ? y * y : y, gate);
    }

    INLINE float rectify_gradient(float x, float gate, float dy) const {
        const float y = x <= 0.0f ? 0.0f : x, step = x > 0.0f ? 1.0f : y;
        return product((k(1) != 0.0f ? y + y : step) * dy, gate);
    }

    INLINE float second_moment(float mean, float gradient) const {
        return blend(mean, gradient * gradient);
    }

    INLINE float adam_step(float weight, float first, float second) const {
        return weight * k(0) - (first / (sqrtf(second) * k(1) + k(2))) * k(3);
    }

    INLINE float root(float x) const { return sqrtf(x); }

    INLINE float clip_factor(float norm) const {
        const float factor = k(0) / (norm + k(1));
        return factor > 1.0f ? 1.0f : factor;
    }

    static INLINE float usable_ratio(float amax, float ratio, float fallback) {
        if (!(amax > 0.0f && is_finite(amax))) return fallback;
        return bits_of(ratio) == INFINITE ? float_of(INFINITE - 1) : ratio;
    }

    INLINE float multiplier(float amax) const {
        if (k(1) - amax > 0.0f) amax = k(1);
        const float ratio = usable_ratio(amax, k(0) / amax, 1.0f);
        return k(2) != 0.0f ? float_of(bits_of(ratio) & INFINITE) : ratio;
    }

    INLINE float next_scale(float amax, float latest, float old) const {
        return latest + k(2) != 0.0f ? usable_ratio(amax, (k(0) / amax) / k(1), old) : old;
    }
};
