//! TMA across a cluster and back to global memory, with the faults that it can have.

use cudarc::driver::sys::CUresult::CUDA_ERROR_LAUNCH_FAILED;

use crate::copies::encode;
use crate::harness::{Gpu, assert_fails, emulated, noise, take_messages};
use crate::queues::Outcome;

/// In each of two rounds, the first block sends both a box of 32 x 8 bytes. Each adds its rank plus
/// one to the words, and stores the box in its own item.
const SOURCE: &str = r#"KERNEL __cluster_dims__(2) relay(const TensorMap* maps) {
    __shared__ alignas(1024) u32 landed[64], leaving[64];
    __shared__ u64 full;
    const u32 t = threadIdx.x;
    if (t == 0) mbarrier_init(&full, 1);
    for (int round = 0; round < 2; ++round) {
        if (round == 0 || FAULT != 1) cluster_sync();
        if (t == 0) mbarrier_expect(&full, sizeof landed);
        if (t == 0 && blockIdx.x == 0) {
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                         " [%0], [%1, {0, %2, 0}], [%3], %4;"
                         :: "r"(shared_address(landed)), "l"(maps), "r"(8 * round), "r"(shared_address(&full)), "h"(u16(3))
                         : "memory");
        }
        if (FAULT == 2 && round == 1 && blockIdx.x == 1) return;
        mbarrier_wait(&full, round);
        leaving[t] = landed[t] + blockIdx.x + 1;
        if (FAULT != 3) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        if (t == 0) {
            asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {16, %1, %2}], [%3];"
                         :: "l"(maps + 1), "r"(8 * round), "r"(blockIdx.x), "r"(shared_address(leaving)) : "memory");
            if (FAULT != 4) asm volatile("cp.async.bulk.commit_group;");
            if (FAULT != 5 + round) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
        }
        __syncthreads();
    }
}"#;

/// The input has 16 rows of 8 words. An item of the output has 13, so both its edges cut the box.
fn relay(gpu: &Gpu, input: &[u32], fault: u32) -> Outcome<Vec<u32>> {
    let (input, output) = (gpu.upload(input), gpu.upload(&[0u32; 2 * 13 * 8]));
    let maps = [(&input, [32, 16, 1]), (&output, [32, 13, 2])]
        .map(|(tensor, shape)| encode(gpu.address(tensor), shape, [32, 8, 1], 32).unwrap());
    let (maps, kernel) =
        (gpu.upload(maps.as_flattened()), gpu.kernel(SOURCE, &format!("-DFAULT={fault}"), "relay"));
    gpu.launch(&kernel, [2, 64, 0], &[gpu.address(&maps)]).map(|()| gpu.download(&output))
}

#[test]
fn a_box_reaches_both_blocks_and_is_stored_within_the_tensor() {
    emulated(&["SM=90"], || {
        let (gpu, input) =
            (Gpu::new(), noise(7).take(16 * 8).map(|bits| bits / 2).collect::<Vec<_>>());
        let word =
            |at: usize| if at % 8 < 4 { 0 } else { input[at % 104 - 4] + at as u32 / 104 + 1 };
        assert_eq!(relay(&gpu, &input, 0), Ok((0..2 * 104).map(word).collect()));
        assert_eq!(take_messages(), "");
    });
}

#[test]
fn each_missing_wait_and_fence_is_a_fault() {
    let faults = [
        ["missing wait", "multicast"],
        ["the block exited before this copy was awaited", "multicast"],
        ["missing fence", "bulk_group"],
        ["may still be read by the bulk store", "st.shared"],
        ["may still be read by the bulk store", "st.shared"],
        ["the block exited before this copy was awaited", "bulk_group"],
    ];
    emulated(&["SM=90"], || {
        for (fault, parts) in (1..).zip(faults) {
            assert_fails(relay(&Gpu::new(), &[0; 128], fault), CUDA_ERROR_LAUNCH_FAILED, &parts);
        }
    });
}
