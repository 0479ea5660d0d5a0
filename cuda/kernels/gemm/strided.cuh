// Reads scales and biases where they are, in whatever type they have.
#pragma once
#include "common/convert.cuh"

INLINE u64 index_in(const Strided& source, u32 item, u32 row, u32 line) {
    return item * source.strides[0] + (row / source.rows_per_element) * source.strides[1] +
           (line / source.lines_per_element) * source.strides[2];
}

// The rows `first`, `first + step` and so on, of `count` in all. The last stands for any beyond it.
struct RowSeries {
    u32 first, step, count;
};

// N elements on their way from memory. Nothing waits for them until they are widened.
template <int N>
struct Fetched {
    u32 bits[N] = {};

    template <class Bits>
    INLINE void load_as(const Strided& source, u32 item, u32 line, const RowSeries& rows) {
        const u8* first = source.values + sizeof(Bits) * index_in(source, item, 0, line);
        UNROLL
        for (int i = 0; i < N; ++i) {
            const u32 row = min(rows.first + i * rows.step, rows.count - 1);
            bits[i] =
                read<Bits>(first, u64(row / source.rows_per_element) * u32(source.strides[1]));
        }
    }

    // If there is no source, each is `absent`.
    INLINE void load(const Strided& source, u32 item, u32 line, const RowSeries& rows,
                     float absent) {
        if (!source.values) {
            UNROLL
            for (int i = 0; i < N; ++i) bits[i] = bits_of(absent);
        } else if (source.kind == KIND_F32) load_as<u32>(source, item, line, rows);
        else if (source.kind == KIND_E8M0) load_as<u8>(source, item, line, rows);
        else load_as<u16>(source, item, line, rows);
    }

    INLINE Floats<N> widen(const Strided& source) const {
        const auto each = [&](auto convert) {
            Floats<N> x;
            UNROLL
            for (int i = 0; i < N; ++i) x[i] = convert(bits[i]);
            return x;
        };
        if (!source.values || source.kind == KIND_F32)
            return each([](u32 x) { return float_of(x); });
        if (source.kind == KIND_E8M0) return each([](u32 x) { return e8m0_value(x); });
        if (source.kind == KIND_BF16) return each([](u32 x) { return float_of(x << 16); });
        return each([](u32 x) { return from_f16(x); });
    }

    INLINE void store(const Strided& source, float* to, u32 step) const {
        const Floats<N> x = widen(source);
        UNROLL
        for (int i = 0; i < N; ++i) to[i * step] = x[i];
    }
};

// N neighbours of a source that has one line.
template <int N>
INLINE Floats<N> read_neighbours(const Strided& source, u32 item, u32 first, u32 count,
                                 float absent) {
    Fetched<N> fetched;
    fetched.load(source, item, 0, {first, 1, count}, absent);
    return fetched.widen(source);
}
