// D += A · Bᵀ with one warpgroup for each 64 rows, which a second warpgroup feeds. The descriptors,
// swizzles and accumulators follow the PTX ISA's tables and figures.
//
// WGMMA is the instruction for N columns, and SUMS its accumulators. WIDTH is the swizzle's bytes, or
// 16 for none. TMA copies with tensor maps, and otherwise ordinary stores do. FRESH ignores what D
// held. TRANSPOSED keeps 16-bit operands MN-major. Each NO_ macro plants a fault.
constexpr u32 STAGE = WIDTH == 16 ? 32 : WIDTH;

#ifndef FRESH
#define FRESH 0
#endif

#ifdef TRANSPOSED
// A tile is atoms of 8 lines of K, each with WIDTH bytes of rows. They go along the rows first.
INLINE u64 descriptor(const u8* tile, u32 k, u32 rows) {
  u64 mode = WIDTH == 16 ? 0 : WIDTH == 32 ? 3 : WIDTH == 64 ? 2 : 1;
  u64 along_rows = 8 * WIDTH, along_k = 16 * rows;
  u64 leading = WIDTH == 16 ? along_k : along_rows, stride = WIDTH == 16 ? along_rows : along_k;
  return shared_address(tile + k * rows) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62;
}

INLINE void store(u8* tile, const u8* from, u32 rows, u64 row_bytes) {
  for (u32 index = threadIdx.x % 128; index < rows * STAGE / 2; index += 128) {
    u32 row = index % rows, k = index / rows;
    u32 at = k / 8 * 16 * rows + (2 * row / WIDTH * 8 + k % 8) * WIDTH + 2 * row % WIDTH;
    at ^= (at >> 7) % (WIDTH / 16) << 4;
    *(u16*)(tile + at) = *(const u16*)(from + row * row_bytes + 2 * k);
  }
}
#else
// A tile is strips of WIDTH bytes, one after another.
INLINE u64 descriptor(const u8* tile, u32 k, u32 rows) {
  u64 mode = WIDTH == 16 ? 0 : WIDTH == 32 ? 3 : WIDTH == 64 ? 2 : 1;
  u64 leading = WIDTH == 16 ? rows * WIDTH : 16, stride = 8 * WIDTH;
  return shared_address(tile + k) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62;
}

INLINE void store(u8* tile, const u8* from, u32 rows, u64 row_bytes) {
  for (u32 index = threadIdx.x % 128; index < rows * STAGE / 16; index += 128) {
    u32 row = index % rows, k = index / rows * 16;
    u32 at = (k / WIDTH * rows + row) * WIDTH + k % WIDTH;
    at ^= (at >> 7) % (WIDTH / 16) << 4;
    *(uint4*)(tile + at) = *(const uint4*)(from + row * row_bytes + k);
  }
}
#endif

KERNEL gemm(const u8* a, const u8* b, float* d, u64 columns, u64 row_bytes, const TensorMap* maps) {
  __shared__ alignas(1024) u8 a_tile[64 * STAGE], b_tile[N * STAGE];
  __shared__ u64 full, empty;
  u32 top = blockIdx.x * 64, steps = row_bytes / STAGE;
  if (threadIdx.x == 0) mbarrier_init(&full, 128), mbarrier_init(&empty, 128);
  __syncthreads();

  if (threadIdx.x >= 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (u32 step = 0; step < steps; ++step) {
      mbarrier_wait(&empty, ~step & 1);
#ifdef TMA
      if (threadIdx.x == 128) {
        mbarrier_expect(&full, sizeof a_tile + sizeof b_tile);
        for (u32 k = 0; k < STAGE; k += WIDTH) {
          copy_box(a_tile + 64 * k, maps, step * STAGE + k, top, 0, &full);
          copy_box(b_tile + N * k, maps + 1, step * STAGE + k, 0, 0, &full);
        }
        continue;
      }
#else
      store(a_tile, a + top * row_bytes + step * STAGE, 64, row_bytes);
      store(b_tile, b + step * STAGE, N, row_bytes);
#ifndef NO_PROXY_FENCE
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
#endif
      mbarrier_arrive(&full);
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  auto place = [&](u32 value) {
    u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + value / 2 % 2 * 8;
    return d + (top + row) * columns + value / 4 * 8 + threadIdx.x % 4 * 2 + value % 2;
  };
  float c[N / 2];
#pragma unroll
  for (u32 value = 0; value < N / 2; ++value) c[value] = *place(value);
  for (u32 step = 0; step < steps; ++step) {
    mbarrier_wait(&full, step & 1);
#ifndef NO_WGMMA_FENCE
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
    for (u32 k = 0; k < STAGE; k += 32) {
      asm volatile(WGMMA
                   : SUMS
                   : "l"(descriptor(a_tile, k, 64)), "l"(descriptor(b_tile, k, N)), "r"(step + k + !FRESH)
                   : "memory");
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#ifndef NO_WGMMA_WAIT
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#endif
    mbarrier_arrive(&empty);
  }
#pragma unroll
  for (u32 value = 0; value < N / 2; ++value) *place(value) = c[value];
}
