//! Where kernels record a bad label or scale. It is the host's memory, so a look at it takes no wait.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use samebits_core::host::lock;
use samebits_core::{Error, Result};
use samebits_cuda::Address;
use samebits_cuda::args::Fault;
use samebits_cuda::constants::{FAULT_INDEX, FAULT_LOG2_SCALE, FAULT_TARGET};

use super::context::Context;

pub(super) struct Status {
    context: Arc<Context>,
    /// Of a `Fault`. Kernels reach it at the same address.
    pinned: usize,
    /// So that only one thread reports a fault.
    taking: Mutex<()>,
}

impl Status {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut fault =
            lock(&context.spare_pinned).pop().map_or(null_mut(), |it| it as *mut c_void);
        if fault.is_null() {
            // SAFETY: it writes one address.
            context.call("pin memory", || unsafe {
                sys::cuMemHostAlloc(&mut fault, size_of::<Fault>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)
            })?;
        }
        // SAFETY: it has room for a `Fault`, and no kernel that was given it is still running.
        unsafe { fault.cast::<Fault>().write_volatile(Fault::default()) };
        Ok(Self { context: Arc::clone(context), pinned: fault as usize, taking: Mutex::default() })
    }

    /// For a kernel that may record a fault.
    pub fn address(&self) -> Address {
        Address(self.pinned as u64)
    }

    /// Fails, once, with the first fault that a kernel has met so far.
    pub fn take_fault(&self) -> Result<()> {
        let (_turn, fault) = (lock(&self.taking), self.pinned as *mut Fault);
        // SAFETY: it stays allocated. A kernel writes its kind last, and then nothing until that is cleared.
        let Fault { kind, row, vocabulary, value } = unsafe {
            if (&raw const (*fault).kind).read_volatile() == 0 {
                return Ok(());
            }
            fence(Ordering::Acquire);
            let first = fault.read_volatile();
            (&raw mut (*fault).kind).write_volatile(0);
            first
        };
        let (row, vocabulary) = (row as usize, vocabulary as usize);
        match kind {
            FAULT_LOG2_SCALE => Err(Error::Log2ScaleOutOfRange(value as i32)),
            FAULT_TARGET => Err(Error::TargetOutOfRange { row, target: value, vocabulary }),
            FAULT_INDEX => Err(Error::IndexOutOfRange { index: value, len: vocabulary }),
            _ => Ok(()),
        }
    }
}

impl Drop for Status {
    /// Only the twin of a later trial takes it again, and a trial ends with a read.
    fn drop(&mut self) {
        lock(&self.context.spare_pinned).push(self.pinned);
    }
}
