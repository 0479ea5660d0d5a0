// Names that every kernel uses. No CUDA header is included, so NVRTC alone can compile them all.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
// One of which a multiprocessor need only hold so many blocks. The assembler would spill to fit
// more.
#define KERNEL_FOR(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)
// A kernel that takes all the registers of a multiprocessor.
#define LARGE_KERNEL KERNEL_FOR(1)
#define PARAMETER const __grid_constant__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define STRING_OF(tokens) #tokens
#define STRING(macro) STRING_OF(macro)

template <class T, int N>
struct Array {
    T items[N];
    INLINE const T& operator[](int index) const { return items[index]; }
};

// Printed by the host: the constants and the argument structs that both sides must agree on.
#include "host.cuh"

constexpr u32 ALL_LANES = 0xFFFFFFFF;

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }

// 2^exponent, for a normal result.
INLINE float power_of_two(i32 exponent) { return float_of(u32(exponent + 127) << 23); }

// For n below 2^31.
INLINE u32 operator/(u32 n, const Divisor& by) { return (__umulhi(n, by.magic) + n) >> by.shift; }

INLINE u64 thread_in_grid() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

// How many of the N elements from `first` lie before `end`.
template <int N, class Index>
INLINE u32 count_before(Index first, Index end) {
    return first < end ? u32(min(end - first, Index(N))) : 0;
}

// From global memory that the kernel does not write, unless it has said that it READS_ITS_WRITES.
template <class T>
INLINE T read(const u8* base, u64 index) {
#ifdef READS_ITS_WRITES
    return reinterpret_cast<const T*>(base)[index];
#else
    return __ldg(reinterpret_cast<const T*>(base) + index);
#endif
}

template <class T>
INLINE T& at(u8* base, u64 index) {
    __builtin_assume(__isGlobal(base));
    return reinterpret_cast<T*>(base)[index];
}

// An element of 1, 2 or 4 bytes.
INLINE u32 read_bits(const u8* base, u32 bytes, u64 index) {
    return bytes == 4 ? read<u32>(base, index) : bytes == 2 ? read<u16>(base, index) : read<u8>(base, index);
}

INLINE void write_bits(u8* base, u32 bytes, u64 index, u32 bits) {
    if (bytes == 4) at<u32>(base, index) = bits;
    else if (bytes == 2) at<u16>(base, index) = bits;
    else at<u8>(base, index) = bits;
}

// Keeps the first fault, in the host's memory. Kernels run in order, and one thread of each calls this.
INLINE void record_fault(u8* status, const Fault& fault) {
    volatile Fault& kept = at<Fault>(status, 0);
    if (kept.kind != 0) return;
    kept.row = fault.row, kept.vocabulary = fault.vocabulary, kept.value = fault.value;
    // The host may look at any time, and goes by the kind.
    __threadfence_system();
    kept.kind = fault.kind;
}
