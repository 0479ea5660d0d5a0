//! The driver's calls on streams, with none of the events that cudarc's safe layer would add.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent, CUfunction, CUresult, CUstream};
use cudarc::driver::{DriverError, result};

use crate::harness::Gpu;

pub type Outcome<T = ()> = Result<T, DriverError>;

/// Calls the driver.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the emulator checks handles and device addresses, and host pointers are to live values.
        unsafe { cudarc::driver::sys::$name($($argument),*) }.result()
    };
}
pub(crate) use call;

/// Calls the driver for what it writes through its first argument.
macro_rules! make {
    ($name:ident($($argument:expr),*)) => {{
        let mut made = Default::default();
        crate::queues::call!($name(&mut made $(, $argument)*)).map(|()| made)
    }};
}
pub(crate) use make;

const KERNELS: &str = "
    KERNEL put(u32* words, u64 step) { words[threadIdx.x * step] = 7; }
    KERNEL get(volatile u32* words, u64 step) { words[threadIdx.x * step]; }
    KERNEL add(u32* words, u64 step) { atomicAdd(words + threadIdx.x * step, 1); }";

/// Three kernels, in which each of 32 threads touches one word.
pub struct Bench {
    pub put: CUfunction,
    pub get: CUfunction,
    pub add: CUfunction,
    pub module: sys::CUmodule,
    /// 64 words of zero.
    pub words: u64,
    pub streams: [Queue; 2],
    _gpu: Gpu,
}

impl Bench {
    pub fn new() -> Self {
        let gpu = Gpu::new();
        let ptx = gpu.compile(KERNELS, "") + "\0";
        let module = make!(cuModuleLoadData(ptx.as_ptr().cast())).unwrap();
        let [put, get, add] = [c"put", c"get", c"add"]
            .map(|name| make!(cuModuleGetFunction(module, name.as_ptr())).unwrap());
        let (words, streams) =
            (make!(cuMemAlloc_v2(256)).unwrap(), [(); 2].map(|()| Queue::new(1)));
        streams[0].clear(words, 256).and_then(|()| streams[0].finish()).unwrap();
        Self { put, get, add, module, words, streams, _gpu: gpu }
    }
}

#[derive(Clone, Copy)]
pub struct Queue(pub CUstream);

// SAFETY: a stream belongs to no thread.
unsafe impl Send for Queue {}

impl Queue {
    pub const LEGACY: Self = Self(null_mut());

    pub fn new(flags: u32) -> Self {
        Self(make!(cuStreamCreate(flags)).unwrap())
    }

    pub fn run(self, function: CUfunction, mut words: u64, mut step: u64) -> Outcome {
        let mut parameters = [(&raw mut words).cast(), (&raw mut step).cast()];
        // SAFETY: these are the parameters of each of the kernels.
        unsafe {
            result::launch_kernel(function, (1, 1, 1), (32, 1, 1), 0, self.0, &mut parameters)
        }
    }

    pub fn clear(self, address: u64, bytes: usize) -> Outcome {
        call!(cuMemsetD8Async(address, 0, bytes, self.0))
    }

    pub fn allocate(self, bytes: usize) -> Outcome<u64> {
        make!(cuMemAllocAsync(bytes, self.0))
    }

    pub fn free(self, address: u64) -> Outcome {
        call!(cuMemFreeAsync(address, self.0))
    }

    pub fn read(self, address: u64) -> Outcome<u32> {
        let mut word = 0u32;
        call!(cuMemcpyDtoHAsync_v2((&raw mut word).cast(), address, 4, self.0)).map(|()| word)
    }

    pub fn record(self) -> CUevent {
        let event = make!(cuEventCreate(0)).unwrap();
        call!(cuEventRecord(event, self.0)).map(|()| event).unwrap()
    }

    pub fn wait(self, event: CUevent) -> Outcome {
        call!(cuStreamWaitEvent(self.0, event, 0))
    }

    pub fn finish(self) -> Outcome {
        call!(cuStreamSynchronize(self.0))
    }
}

#[track_caller]
pub fn assert_races(parts: &[&str]) {
    let parts = [&["missing dependency"], parts].concat();
    crate::harness::assert_fails(
        call!(cuCtxSynchronize()),
        CUresult::CUDA_ERROR_LAUNCH_FAILED,
        &parts,
    );
}
