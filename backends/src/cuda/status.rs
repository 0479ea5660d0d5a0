//! Where kernels record a bad label or scale, for the next read to return.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use samebits_core::{Error, Result};
use samebits_cuda::Address;
use samebits_cuda::args::Fault;
use samebits_cuda::constants::{FAULT_INDEX, FAULT_LOG2_SCALE, FAULT_TARGET};

use super::context::{Context, Memory};

pub(super) struct Status {
    fault: Memory,
    /// Spares most reads a second copy.
    may_be_set: AtomicBool,
}

fn field<T: Pod>(bytes: &[u8], offset: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[offset..][..size_of::<T>()])
}

impl Status {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let fault = context.allocate(size_of::<Fault>())?;
        context.clear(fault.address, size_of::<Fault>())?;
        Ok(Self { fault, may_be_set: false.into() })
    }

    /// Lets `launch` queue a kernel that may record a fault.
    pub fn watch(&self, launch: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        launch(self.fault.address)?;
        self.may_be_set.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Fails, once, with the first fault.
    pub fn take_fault(&self, context: &Context) -> Result<()> {
        if !self.may_be_set.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let mut bytes = [0; size_of::<Fault>()];
        context.download(self.fault.address, &mut bytes)?;
        let value: i64 = field(&bytes, offset_of!(Fault, value));
        let len = field::<u64>(&bytes, offset_of!(Fault, vocabulary)) as usize;
        let error = match field(&bytes, offset_of!(Fault, kind)) {
            FAULT_LOG2_SCALE => Error::Log2ScaleOutOfRange(value as i32),
            FAULT_TARGET => Error::TargetOutOfRange {
                row: field::<u32>(&bytes, offset_of!(Fault, row)) as usize,
                target: value,
                vocabulary: len,
            },
            FAULT_INDEX => Error::IndexOutOfRange { index: value, len },
            _ => return Ok(()),
        };
        context.clear(self.fault.address, bytes.len())?;
        Err(error)
    }
}
