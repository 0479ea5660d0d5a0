// The instructions of sm_90a: transaction barriers, clusters, the tensor copy engine, and wgmma.
#pragma once
#include "gemm/async_copy.cuh"
#include "gemm/fragment.cuh"

struct Barrier {
    u64 state;

    INLINE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    // Arrives at the barrier that has this address in another block of the cluster.
    INLINE void arrive_in(u32 block) {
        asm volatile(
            "{ .reg .u32 there;\n"
            "mapa.shared::cluster.u32 there, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
            "r"(block)
            : "memory");
    }

    // The phase also waits for so many bytes of copies.
    INLINE void arrive_expecting(u32 bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    // Waits for the end of the phase of this parity. A wait that sees the clock's high word change
    // four times, which takes 6 s or more, traps: that costs the context, and a hang the card.
    // Changes are counted, so that a pause or a move to another multiprocessor counts once.
    INLINE void wait(u32 parity) {
        asm volatile("{ .reg .pred done, late; .reg .u32 before, now, ticks;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@done bra over;\n"
                     "mov.u32 ticks, 0;\n"
                     "tick: mov.u32 before, %%clock_hi;\n"
                     "again:\n"
                     "mbarrier.try_wait.parity.acquire.cta.shared::cta.b64 done, [%0], %1;\n"
                     "@done bra over;\n"
                     "mov.u32 now, %%clock_hi;\n"
                     "setp.ne.u32 late, now, before;\n"
                     "@!late bra again;\n"
                     "add.u32 ticks, ticks, 1;\n"
                     "setp.eq.u32 late, ticks, 4;\n"
                     "@!late bra tick;\n"
                     "trap;\n"
                     "over: }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }

    INLINE void wait_without_limit(u32 parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Orders this thread's own use of shared memory with that of the copy engine.
INLINE void fence_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Shows initialised barriers to the copy engine.
INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_copy_engine();
}

// Copies the box at (x, y, z), with zeros wherever it leaves the tensor.
INLINE void copy_box(void* to, const TensorMap& map, u32 x, u32 y, u32 z, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&done))
                 : "memory");
}

// The same for both blocks of a pair. Each gets the box, and hears of it, at these addresses.
INLINE void multicast_box(void* to, const TensorMap& map, u32 x, u32 y, u32 z, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&done)), "h"(u16(0b11))
        : "memory");
}

// Starts writing the part of the box at (x, y, z) that lies inside the tensor.
INLINE void store_box(const TensorMap& map, u32 x, u32 y, u32 z, const void* from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(x), "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int STILL_READING>
INLINE void wait_until_stores_have_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}

INLINE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Whether A and B are transposed, so that a line of 128 bytes runs along the rows and not along K.
template <bool A, bool B>
struct Layouts {};

// Describes lines of 128 bytes under the 128-byte swizzle, so that groups of eight lie 1024 bytes
// apart. Transposed, the next 64 rows come after 64 lines. Addresses and offsets count 16 bytes.
template <bool IS_TRANSPOSED>
INLINE u64 descriptor(const void* first) {
    constexpr u64 LEADING = IS_TRANSPOSED ? 64 * 128 >> 4 : 1, STRIDE = 1024 >> 4;
    return u64(shared_address(first) >> 4 & 0x3FFF) | LEADING << 16 | STRIDE << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define FIRST_64                                                                       \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SECOND_64                                                                                  \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, "   \
    "%127"

#if ELEMENT_BYTES == 1
#define WGMMA_DEPTH "k32"
#define WGMMA_LAYOUTS(operands)
#else
#define WGMMA_DEPTH "k16"
#define WGMMA_LAYOUTS(operands) ", " operands
#endif
#define WGMMA_TYPES ".f32." STRING(TYPE_A) "." STRING(TYPE_B)
#define WGMMA(cols, sums, descriptors, keep, layouts)                                            \
    "{ .reg .pred keep;\nsetp.ne.b32 keep, " keep ", 0;\n"                                       \
    "wgmma.mma_async.sync.aligned.m64n" cols WGMMA_DEPTH WGMMA_TYPES " {" sums "}, " descriptors \
    ", keep, 1, 1" WGMMA_LAYOUTS(layouts) "; }"

// Starts adding 32 bytes of K, for 64 rows, to the sums. Without `keep`, they start from +0.
template <bool A, bool B, int COLS>
INLINE void wgmma(Fragment<COLS>& fragment, u64 a, u64 b, bool keep) {
    float* d = fragment.sums;
    if constexpr (COLS == 128) {
        asm volatile(WGMMA("128", FIRST_64, "%64, %65", "%66", "%67, %68")
                     : SUMS_64(0)
                     : "l"(a), "l"(b), "r"(u32(keep)), "n"(int(A)), "n"(int(B)));
    } else {
        asm volatile(WGMMA("256", FIRST_64 ", " SECOND_64, "%128, %129", "%130", "%131, %132")
                     : SUMS_64(0), SUMS_64(64)
                     : "l"(a), "l"(b), "r"(u32(keep)), "n"(int(A)), "n"(int(B)));
    }
}

// Keeps the compiler from moving any use of the sums across this point.
template <int COLS>
INLINE void pin(Fragment<COLS>& fragment) {
    UNROLL
    for (int i = 0; i < fragment.SUMS; ++i) asm volatile("" : "+f"(fragment.sums[i])::"memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}
