//! Devices, memory and launches, and the variables that set them up.

use cudarc::driver::sys::CUresult::{
    CUDA_ERROR_INVALID_VALUE as INVALID_VALUE, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_OUT_OF_MEMORY,
};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};

use crate::harness::{Gpu, assert_fails, emulated};

#[test]
fn the_default_device_is_an_sm_90() {
    emulated(&[""], || {
        let gpu = Gpu::new();
        assert_eq!((gpu.sm, CudaContext::device_count()), (90, Ok(1)));
        assert_eq!(
            gpu.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            Ok(2)
        );
    });
}

#[test]
fn a_list_gives_several_devices_with_their_own_memory() {
    emulated(&["SM=80,120"], || {
        assert_eq!(CudaContext::device_count(), Ok(2));
        let first = Gpu::new();
        let buffer = first.upload(&[1u8]);
        let (address, second) = (first.address(&buffer), CudaContext::new(1).unwrap());
        assert_eq!((first.sm, second.compute_capability()), (80, Ok((12, 0))));
        // SAFETY: the emulator checks the address.
        let outcome = unsafe { result::memset_d8_async(address, 0, 1, std::ptr::null_mut()) };
        assert_fails(outcome, INVALID_VALUE, &["far from any allocation"]);
    });
}

#[test]
fn there_may_be_no_device() {
    emulated(&["SM=none"], || assert_fails(CudaContext::new(0), CUDA_ERROR_NO_DEVICE, &[]));
}

#[test]
fn a_bad_setting_is_named() {
    emulated(
        &[
            "SM=91",
            "MEMORY=much",
            "DRIVER=13.0",
            "POOLS=no",
            "DEFECT=fan",
            "DROP=bar#x",
            "LOG=no/folder",
        ],
        || {
            let (name, value) =
                std::env::vars().find(|(name, _)| name.starts_with("SAMEBITS_EMULATED")).unwrap();
            assert_fails(
                CudaContext::new(0),
                INVALID_VALUE,
                &[&format!("{name} is '{value}'; expected")],
            );
        },
    );
}

#[test]
fn the_driver_version_is_known_before_init() {
    emulated(&["DRIVER=11080"], || {
        let mut version = 0;
        // SAFETY: it writes one int.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().unwrap();
        assert_eq!(version, 11080);
    });
}

#[test]
fn memory_runs_out_and_comes_back() {
    emulated(&["MEMORY=1000", "MEMORY=1000 POOLS=0"], || {
        let gpu = Gpu::new();
        let first = gpu.upload(&[5u8; 600]);
        assert_eq!(result::mem_get_info(), Ok((400, 1000)));
        assert_fails(gpu.stream.alloc_zeros::<u8>(401), CUDA_ERROR_OUT_OF_MEMORY, &[]);
        drop(first);
        assert_eq!(gpu.download(&gpu.stream.alloc_zeros::<u8>(1000).unwrap()), [0; 1000]);
    });
}

#[test]
fn pools_can_be_absent() {
    emulated(&["POOLS=0"], || {
        let gpu = Gpu::new();
        assert_eq!(
            gpu.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
            Ok(0)
        );
        // SAFETY: nothing is allocated.
        assert_fails(
            unsafe { result::malloc_async(std::ptr::null_mut(), 16) },
            CUDA_ERROR_NOT_SUPPORTED,
            &[],
        );
    });
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
}

#[test]
fn a_huge_buffer_costs_only_what_is_touched() {
    const LEN: usize = 5 << 30;
    emulated(&["SM=80"], || {
        let gpu = Gpu::new();
        // SAFETY: any bits are a byte.
        let mut buffer = unsafe { gpu.stream.alloc::<u8>(LEN) }.unwrap();
        gpu.stream.memset_zeros(&mut buffer.slice_mut(2..LEN - 2)).unwrap();
        let kernel = gpu.kernel("KERNEL set(u8* out, u64 at) { out[at] = 7; }", "", "set");
        gpu.launch(&kernel, [1, 1, 0], &[gpu.address(&buffer), (1 << 32) + 1]).unwrap();
        let four = |at: usize| gpu.stream.clone_dtoh(&buffer.slice(at..at + 4)).unwrap();
        // Fresh memory is all ones.
        assert_eq!(
            [0, 1 << 32, LEN - 4].map(four),
            [[255, 255, 0, 0], [0, 7, 0, 0], [0, 0, 255, 255]]
        );
        assert!(resident_bytes() < LEN / 8);
    });
}

#[test]
fn a_launch_obeys_the_chips_limits() {
    emulated(&["SM=89"], || {
        let gpu = Gpu::new();
        let kernel = gpu.kernel("KERNEL __launch_bounds__(64) idle() {}", "", "idle");
        assert_eq!(gpu.launch(&kernel, [1, 64, 99 << 10], &[]), Ok(()));
        assert_fails(
            gpu.launch(&kernel, [1, 65, 0], &[]),
            INVALID_VALUE,
            &["a block of [65, 1, 1]"],
        );
        assert_fails(gpu.launch(&kernel, [0, 64, 0], &[]), INVALID_VALUE, &["a grid of [0, 1, 1]"]);
        assert_fails(
            gpu.launch(&kernel, [1, 64, 100 << 10], &[]),
            INVALID_VALUE,
            &["dynamic shared memory"],
        );
    });
}
