//! `CUresult`.

use std::ffi::{CStr, c_char};

use super::{Out, complain, entry, give};
use crate::fault::Kind;

pub type Outcome<T = ()> = Result<T, Status>;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal, $meaning:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Status {
            $($variant = $code,)*
        }

        fn describe(code: u32) -> Option<[&'static CStr; 2]> {
            match code {
                0 => Some([c"CUDA_SUCCESS", c"no error"]),
                $($code => Some([$name, $meaning]),)*
                _ => None,
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"the driver is not initialised";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA device was found";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"invalid kernel image";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image suits the device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"the PTX could not be compiled";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the operation does not suit the present state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"the work has not finished";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"a kernel accessed an illegal address";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT", c"a kernel never finished";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"the context is destroyed";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION", c"a kernel executed an illegal instruction";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel failed";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"operation not permitted during a capture";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error has spoiled the capture";
    CaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE", c"the operation would merge two captures";
    CaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", c"the capture began on another stream";
    CaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED", c"the capture has unjoined work";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"a dependency crosses the border of a capture";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"the legacy stream would depend on a capture";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was last recorded in a capture";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"the capture began on another thread";
    InvalidClusterSize = 912, c"CUDA_ERROR_INVALID_CLUSTER_SIZE", c"the launch's clusters are misconfigured";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

impl Status {
    pub fn because(self, reason: impl std::fmt::Display) -> Self {
        complain(reason);
        self
    }
}

impl From<Kind> for Status {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::GlobalOverrun
            | Kind::SharedOverrun
            | Kind::LocalOverrun
            | Kind::ParameterOverrun
            | Kind::UseAfterFree => Self::IllegalAddress,
            Kind::Misaligned => Self::MisalignedAddress,
            Kind::TooFewLanes | Kind::IllegalOperand => Self::IllegalInstruction,
            Kind::Deadlock => Self::LaunchTimeout,
            Kind::Race
            | Kind::MissingWait
            | Kind::MissingFence
            | Kind::MissingDependency
            | Kind::Trap => Self::LaunchFailed,
        }
    }
}

fn give_text(code: u32, which: usize, out: Out<*const c_char>) -> u32 {
    entry(|| {
        let texts = describe(code);
        give(out, texts.map_or(std::ptr::null(), |texts| texts[which].as_ptr()))?;
        texts.map(drop).ok_or(Status::InvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> u32 {
    give_text(code, 0, name)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, meaning: Out<*const c_char>) -> u32 {
    give_text(code, 1, meaning)
}
