//! Finds the driver and its cards. cudarc panics on a missing library or function, so both are looked
//! for here before it is first called.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use samebits_core::{DeviceInfo, Error, Result, ensure};
use samebits_cuda::Target;

/// CUDA 12.0, as the driver counts.
const OLDEST_DRIVER: c_int = 12_000;

const NO_DRIVER: &str = "no CUDA driver was found (libcuda.so.1, or nvcuda.dll); cuda needs an NVIDIA \
    GPU with driver 525 or later";
const NO_CARD: &str = "the CUDA driver finds no GPU; check CUDA_VISIBLE_DEVICES if it is set";

/// All that this backend calls, but for `cuDriverGetVersion`.
const FUNCTIONS: &str = "cuInit cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceGetAttribute cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize \
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemPoolCreate cuMemPoolDestroy \
    cuMemPoolSetAttribute cuMemPoolTrimTo cuMemAllocFromPoolAsync cuMemFreeAsync cuMemsetD8Async \
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuModuleLoadData \
    cuModuleGetFunction cuModuleUnload cuFuncSetAttribute cuTensorMapEncodeTiled \
    cuEventCreate cuEventRecord cuEventDestroy_v2 cuStreamWaitEvent cuDeviceGetUuid_v2 \
    cuEventQuery cuCtxSynchronize cuMemHostAlloc cuMemFreeHost cuLaunchKernelEx cuStreamIsCapturing \
    cuThreadExchangeStreamCaptureMode";

/// A CUDA device.
#[derive(Debug, Clone)]
pub struct Card {
    pub(super) device: sys::CUdevice,
    pub(super) ordinal: c_int,
    pub(super) target: Target,
    pub(super) multiprocessors: usize,
    pub(super) memory_bytes: usize,
    pub(super) has_pools: bool,
    /// The major version of the newest CUDA that the driver runs.
    pub(super) driver_major: u32,
    info: DeviceInfo,
}

impl Card {
    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Its compute capability.
    pub fn target(&self) -> Target {
        self.target
    }

    /// This very card and its driver, on which a kernel's verdict depends.
    pub(super) fn identity(&self) -> Result<String> {
        let (mut uuid, mut version) = (sys::CUuuid { bytes: [0; _] }, 0);
        // SAFETY: each writes one value of the type that it is given.
        unsafe {
            check("identify a device", sys::cuDeviceGetUuid_v2(&mut uuid, self.device))?;
            check("tell its version", sys::cuDriverGetVersion(&mut version))?;
        }
        // Many releases of the driver share a version of CUDA. Linux tells them apart.
        let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        Ok(format!("{} {:?} {version} {release}", self.info.description, uuid.bytes))
    }
}

fn describe(status: CUresult) -> String {
    let error = DriverError(status);
    let text = error.error_string().map(CStr::to_string_lossy);
    format!("{} ({status:?})", text.unwrap_or("an unknown error".into()))
}

/// Turns the driver's answer to the attempt to do `what` into our errors.
pub(super) fn check(what: &str, status: CUresult) -> Result<()> {
    let kind = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory,
        // After these, every call in the context fails.
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUresult::CUDA_ERROR_INVALID_PC
        | CUresult::CUDA_ERROR_LAUNCH_FAILED
        | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
        | CUresult::CUDA_ERROR_ASSERT => Error::DeviceLost,
        _ => Error::Device,
    };
    Err(kind(format!("CUDA cannot {what}: {}", describe(status))))
}

/// Loads and starts the driver, and gives its version.
fn start() -> Result<c_int> {
    // SAFETY: this loads NVIDIA's driver, whose initialisers ask nothing of us.
    let library = unsafe { sys::is_culib_present().then(|| sys::culib()) }
        .ok_or_else(|| Error::Unavailable(NO_DRIVER.into()))?;
    let require = |name: &str| {
        // SAFETY: the symbol is only looked up, and never used as this type.
        let found = unsafe { library.get::<*const ()>(name) }.is_ok();
        ensure!(found, Unavailable, "the CUDA driver lacks {name}; update the NVIDIA driver");
        Ok(())
    };
    require("cuDriverGetVersion")?;
    let mut version = 0;
    // SAFETY: the function exists, needs no cuInit, and writes one int. A failure leaves the 0.
    let _ = unsafe { sys::cuDriverGetVersion(&mut version) };
    // A toolkit's stub library has no version, and cuInit names it for what it is.
    ensure!(
        version == 0 || version >= OLDEST_DRIVER,
        Unavailable,
        "the NVIDIA driver is too old: it runs CUDA {}.{}, and 12.0 (driver 525) or later is needed",
        version / 1000,
        version % 1000 / 10
    );
    FUNCTIONS.split_whitespace().try_for_each(require)?;
    // SAFETY: it takes no pointer.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_SUCCESS => Ok(version),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(Error::Unavailable(NO_CARD.into())),
        status => {
            Err(Error::Unavailable(format!("the CUDA driver does not start: {}", describe(status))))
        }
    }
}

/// Whether the machine has no driver, or no card for it. A driver that fails is not absent.
pub fn is_absent() -> bool {
    matches!(cards(), Err(Error::Unavailable(why)) if why == NO_DRIVER || why == NO_CARD)
}

/// Every card, or why there is none. `cuda:N` names the Nth.
pub fn cards() -> Result<Vec<Card>> {
    static VERSION: LazyLock<Result<c_int>> = LazyLock::new(start);
    let (version, mut count) = (VERSION.clone()?, 0);
    // SAFETY: it writes one int.
    check("count its devices", unsafe { sys::cuDeviceGetCount(&mut count) })?;
    ensure!(count > 0, Unavailable, "{NO_CARD}");
    (0..count).map(|ordinal| card(ordinal, version as u32 / 1000)).collect()
}

fn card(ordinal: c_int, driver_major: u32) -> Result<Card> {
    let ask = |status| check("describe a device", status);
    let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
    // SAFETY: each call writes one value of the type that it is given, and the name stops a byte
    // short of its buffer.
    unsafe {
        ask(sys::cuDeviceGet(&mut device, ordinal))?;
        ask(sys::cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device))?;
        ask(sys::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one int.
        ask(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })
            .map(|()| value as u32)
    };
    let target = Target(
        10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    let mut info = DeviceInfo::new(
        if ordinal == 0 { "cuda".into() } else { format!("cuda:{ordinal}") },
        format!("{name}, compute capability {}.{}", target.0 / 10, target.0 % 10),
    );
    info.software_adapter = name.contains("emulated");
    info.native_profile = target.tensor_cores(2).map(|(profile, _)| profile);
    info.vector_bytes = Some(16);
    Ok(Card {
        device,
        ordinal,
        target,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1)
            as usize,
        memory_bytes,
        has_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        driver_major,
        info,
    })
}
