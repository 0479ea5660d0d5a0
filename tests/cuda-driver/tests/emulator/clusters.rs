//! Clusters of thread blocks.

use std::ptr::null_mut;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self, CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};

use crate::harness::{Gpu, assert_fails, emulated, take_messages};
use crate::queues::{Outcome, call, make};

/// Each block takes the word of the next in its cluster, and describes its own place.
const ROTATE: &str = r#"KERNEL DIMENSIONS rotate(volatile u32* words) {
    u32 rank = __clusterRelativeBlockRank(), size = __clusterSizeInBlocks();
    for (u32 round = 0; round < 2; ++round) {
        if (threadIdx.x == 40) words[blockIdx.x] = blockIdx.x + round;
        cluster_sync();
        u32 next = words[blockIdx.x - rank + (rank + 1) % size];
        if (threadIdx.x == 0) words[24 + blockIdx.x] = next;
        cluster_sync();
    }
    words[blockIdx.x] = __clusterIdx().x | __clusterGridDimInClusters().x << 8 | __clusterRelativeBlockIdx().x << 16 |
                        __clusterDim().x << 24 | __clusterDimIsSpecified() << 31;
}"#;

/// Runs 24 blocks.
fn rotate(gpu: &Gpu, dimensions: &str, size: Option<u32>) -> Outcome<Vec<u32>> {
    let ptx = gpu.compile(ROTATE, &format!("-DDIMENSIONS={dimensions}")) + "\0";
    let module = make!(cuModuleLoadData(ptx.as_ptr().cast()))?;
    let function = make!(cuModuleGetFunction(module, c"rotate".as_ptr()))?;
    let sizes =
        sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: size.unwrap_or(0), y: 1, z: 1 };
    let mut attribute = sys::CUlaunchAttribute {
        id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { clusterDim: sizes },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: 24,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 50,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: null_mut(),
        attrs: &mut attribute,
        numAttrs: size.is_some().into(),
    };
    let words = gpu.upload(&[0u32; 48]);
    let mut address = gpu.address(&words);
    call!(cuLaunchKernelEx(
        &config,
        function,
        [(&raw mut address).cast()].as_mut_ptr(),
        null_mut()
    ))?;
    gpu.stream.synchronize().map(|()| gpu.download(&words))
}

fn rotated(size: u32, is_explicit: bool) -> Vec<u32> {
    let place = |block| {
        (block / size)
            | (24 / size) << 8
            | (block % size) << 16
            | size << 24
            | u32::from(is_explicit) << 31
    };
    (0..24)
        .map(place)
        .chain((0..24).map(|block| block / size * size + (block + 1) % size + 1))
        .collect()
}

#[test]
fn blocks_of_a_cluster_meet_at_its_barrier() {
    emulated(&["SM=90", "SM=120"], || {
        let gpu = Gpu::new();
        assert_eq!(rotate(&gpu, "", None), Ok(rotated(1, false)));
        assert_eq!(rotate(&gpu, "__cluster_dims__(2)", None), Ok(rotated(2, true)));
        for size in [1, 3, 8] {
            assert_eq!(rotate(&gpu, "", Some(size)), Ok(rotated(size, true)));
        }
        for (dimensions, size) in [("", 0), ("", 5), ("", 12), ("__cluster_dims__(2)", 4)] {
            let outcome = rotate(&gpu, dimensions, Some(size));
            assert_fails(outcome, CUDA_ERROR_INVALID_CLUSTER_SIZE, &["cannot have clusters of"]);
        }
    });
}

#[test]
fn a_block_must_be_there_for_the_arrivals_of_another() {
    const SOURCE: &str = r#"KERNEL __cluster_dims__(2) greet() {
        __shared__ u64 greeted;
        mbarrier_init(&greeted, 1);
        if (FAULT != 1) cluster_sync();
        mbarrier_arrive_in(&greeted, FAULT == 2 ? 2 : blockIdx.x ^ 1);
        if (FAULT != 3) mbarrier_wait(&greeted, 0);
    }"#;
    let faults = [
        (1, CUDA_ERROR_ILLEGAL_INSTRUCTION, "no mbarrier has been initialised"),
        (2, CUDA_ERROR_ILLEGAL_ADDRESS, "the cluster has no block 2"),
        (3, CUDA_ERROR_LAUNCH_FAILED, "of the cluster may have exited before this"),
    ];
    emulated(&["SM=90"], || {
        for (fault, status, message) in faults {
            let gpu = Gpu::new();
            let run = |fault| {
                gpu.launch(
                    &gpu.kernel(SOURCE, &format!("-DFAULT={fault}"), "greet"),
                    [2, 1, 0],
                    &[],
                )
            };
            assert_eq!((run(0), take_messages()), (Ok(()), String::new()));
            assert_fails(run(fault), status, &[message]);
        }
    });
}
