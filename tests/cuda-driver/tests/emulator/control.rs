//! Branches, state spaces, barriers, warp exchanges and atomics.

use crate::harness::{Gpu, emulated, noise};

#[test]
fn a_block_reverses_its_values_through_shared_memory() {
    const SOURCE: &str = "KERNEL reverse(const u32* in, u32* out) {
        __shared__ u32 tile[100];
        tile[threadIdx.x] = in[blockIdx.x * 100 + threadIdx.x];
        __syncthreads();
        out[blockIdx.x * 100 + threadIdx.x] = tile[99 - threadIdx.x];
    }";
    emulated(&["SM=75", "SM=80", "SM=86", "SM=89", "SM=90", "SM=100", "SM=120"], || {
        let (gpu, input) = (Gpu::new(), noise(1).take(300).collect::<Vec<_>>());
        let output = gpu.map(&gpu.kernel(SOURCE, "", "reverse"), [3, 100, 0], &input, 300);
        let expected = input.chunks(100).flat_map(|block| block.iter().rev().copied());
        assert_eq!(output, Ok(expected.collect()));
    });
}

#[test]
fn lanes_diverge_and_meet_again() {
    const SOURCE: &str = "__constant__ u32 PRIMES[4] = {2, 3, 5, 7};
    KERNEL walk(const u32* in, u32* out) {
        u32 value = in[threadIdx.x], visits[8] = {}, steps = 0;
        for (; value != 1; ++steps) {
            visits[value % 8] += PRIMES[steps % 4];
            if (value % 2) value = 3 * value + 1; else value /= 2;
        }
        out[threadIdx.x] = visits[steps % 8] + 1000 * __shfl_xor_sync(~0u, steps, 1);
    }";
    emulated(&["SM=80"], || {
        let walk = |mut value: u32| {
            let (mut visits, mut steps) = ([0; 8], 0);
            while value != 1 {
                visits[value as usize % 8] += [2, 3, 5, 7][steps % 4];
                (value, steps) =
                    (if value % 2 == 1 { 3 * value + 1 } else { value / 2 }, steps + 1);
            }
            (visits[steps % 8], steps as u32)
        };
        let (gpu, input) = (Gpu::new(), (1..=64).collect::<Vec<u32>>());
        let output = gpu.map(&gpu.kernel(SOURCE, "", "walk"), [1, 64, 0], &input, 64);
        let expected = (0..64).map(|lane| walk(input[lane]).0 + 1000 * walk(input[lane ^ 1]).1);
        assert_eq!(output, Ok(expected.collect()));
    });
}

#[test]
fn shuffles_votes_and_reductions() {
    const SOURCE: &str = "KERNEL exchange(const u32* in, u32* out) {
        u32 value = in[threadIdx.x];
        out += 10 * threadIdx.x;
        out[0] = __shfl_sync(~0u, value, value, 8);
        out[1] = __shfl_up_sync(~0u, value, 3, 16);
        out[2] = __shfl_down_sync(~0u, value, 5, 16);
        out[3] = __shfl_xor_sync(~0u, value, 21);
        out[4] = __ballot_sync(~0u, value & 1);
        out[5] = __all_sync(~0u, threadIdx.x != 40);
        out[6] = __any_sync(~0u, threadIdx.x == 40);
        out[7] = __reduce_add_sync(~0u, value);
        out[8] = __reduce_min_sync(~0u, (int)value);
        if (threadIdx.x % 32 < 8) out[9] = __reduce_max_sync(0xFF, value);
    }";
    emulated(&["SM=80"], || {
        let (gpu, input) = (Gpu::new(), noise(2).take(64).collect::<Vec<_>>());
        let output = gpu.map(&gpu.kernel(SOURCE, "", "exchange"), [1, 64, 0], &input, 640);
        let expected = (0..64).flat_map(|thread| {
            let (warp, lane) = (&input[thread / 32 * 32..][..32], thread % 32);
            [
                warp[lane / 8 * 8 + warp[lane] as usize % 8],
                warp[if lane % 16 >= 3 { lane - 3 } else { lane }],
                warp[if lane % 16 < 11 { lane + 5 } else { lane }],
                warp[lane ^ 21],
                (0..32).map(|lane| (warp[lane] & 1) << lane).sum(),
                (thread < 32).into(),
                (thread >= 32).into(),
                warp.iter().copied().fold(0, u32::wrapping_add),
                *warp.iter().min_by_key(|&&value| value as i32).unwrap(),
                if lane < 8 { *warp[..8].iter().max().unwrap() } else { 0 },
            ]
        });
        assert_eq!(output, Ok(expected.collect()));
    });
}

#[test]
fn atomics_in_global_and_shared_memory() {
    const SOURCE: &str = "KERNEL tally(const u32* in, u32* out) {
        __shared__ u32 odd;
        u32 value = in[blockIdx.x * blockDim.x + threadIdx.x];
        if (threadIdx.x == 0) odd = 0;
        __syncthreads();
        atomicAdd(&odd, value & 1);
        atomicAdd((u64*)out, value);
        atomicMax(out + 2, value);
        atomicMin((int*)out + 3, value);
        atomicXor(out + 4, value);
        atomicInc(out + 5, 6);
        if (atomicCAS(out + 6, 0, 9) == 0) atomicAdd(out + 7, 1);
        __syncthreads();
        if (threadIdx.x == 0) atomicAdd(out + 8, odd);
    }";
    emulated(&["SM=80"], || {
        let (gpu, input) = (Gpu::new(), noise(3).take(300).collect::<Vec<_>>());
        let output = gpu.map(&gpu.kernel(SOURCE, "", "tally"), [3, 100, 0], &input, 9);
        let values = || input.iter().copied();
        let sum: u64 = values().map(u64::from).sum();
        let expected = [
            sum as u32,
            (sum >> 32) as u32,
            values().max().unwrap(),
            values().min_by_key(|&value| value as i32).unwrap(),
            values().fold(0, |all, value| all ^ value),
            300 % 7,
            9,
            1,
            values().map(|value| value & 1).sum(),
        ];
        assert_eq!(output, Ok(expected.into()));
    });
}

#[test]
fn narrow_loads_extend_and_vectors_keep_their_order() {
    const SOURCE: &str = r#"KERNEL load(const uint4* in, uint4* out) {
        asm volatile("prefetch.global.L1 [%0];" :: "l"(in + 1000));
        uint4 all = __ldg(in + threadIdx.x);
        const volatile signed char* bytes = (const signed char*)(in + threadIdx.x);
        out[threadIdx.x] = {all.w, all.y, (u32)bytes[1], ((const volatile u16*)bytes)[5]};
    }"#;
    emulated(&["SM=80"], || {
        let (gpu, input) = (Gpu::new(), noise(4).take(160).collect::<Vec<_>>());
        let output = gpu.map(&gpu.kernel(SOURCE, "", "load"), [1, 40, 0], &input, 160);
        let expected =
            input.chunks(4).flat_map(|v| [v[3], v[1], (v[0] >> 8) as i8 as u32, v[2] >> 16]);
        assert_eq!(output, Ok(expected.collect()));
    });
}

#[test]
fn the_last_block_gathers_from_memory_that_is_chosen_at_run_time() {
    const SOURCE: &str = r#"KERNEL gather(u32* words, u64 uses_shared) {
        extern __shared__ __align__(16) u32 room[];
        __shared__ u32 largest, ticket;
        u32 t = threadIdx.x, *from = uses_shared ? room : words + 8 + 128 * blockIdx.x, x[4];
        if (t == 0) largest = 0;
        for (u32 i = t; i < 128; i += 32) from[i] = __byte_perm(i, blockIdx.x, 0x7740);
        __syncthreads();
        asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(from + 4 * t) : "memory");
        atomicMax(&largest, x[0] + x[3]);
        __syncthreads();
        if (t != 0) return;
        atomicAdd(words + 1, largest);
        __threadfence();
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
        ticket = atomicInc(words, gridDim.x - 1);
        if (ticket == gridDim.x - 1) words[2] = *(volatile u32*)(words + 1);
    }"#;
    emulated(&["SM=75", "SM=90"], || {
        let gpu = Gpu::new();
        let kernel = gpu.kernel(SOURCE, "", "gather");
        for shared_bytes in [512, 0, 4096] {
            let words = gpu.upload(&[0u32; 8 + 3 * 128]);
            gpu.launch(&kernel, [3, 32, shared_bytes], &[gpu.address(&words), shared_bytes.into()])
                .unwrap();
            let total = 3 * (124 + 127) + 2 * 256 * (1 + 2);
            assert_eq!(gpu.download(&words)[..3], [0, total, total]);
        }
    });
}
