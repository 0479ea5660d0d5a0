//! Shares memory and order with other libraries in the card's primary context.

use std::any::Any;

use samebits_core::{Buffer, Input, Result};
use samebits_cuda::Address;

use super::context::{Memory, Owner};
use super::{Cuda, address};

impl Cuda {
    /// The card's number.
    pub fn ordinal(&self) -> i32 {
        self.card.ordinal
    }

    /// The handle of the stream that this thread's work goes to.
    pub fn stream(&self) -> usize {
        self.context.queue().handle
    }

    /// Where these elements start.
    pub fn address_of(input: Input<'_>) -> Result<u64> {
        address(input).map(|address| address.0)
    }

    /// What a caller's allocator has given for this buffer, if it is from there.
    pub fn allocation_of(buffer: &Buffer) -> Option<&(dyn Any + Send + Sync)> {
        buffer.storage_as::<Memory>()?.allocation()
    }

    /// Another library's memory.
    ///
    /// # Safety
    ///
    /// `lender` must keep `bytes` bytes at `address` on this card alive, and allow it if they are `written`.
    pub unsafe fn borrow(
        &self,
        address: u64,
        bytes: usize,
        lender: Owner,
        written: bool,
    ) -> Buffer {
        let memory = self.context.borrow(Address(address), lender);
        if written {
            Buffer::new(self.id, bytes, memory)
        } else {
            Buffer::lent(self.id, bytes, memory)
        }
    }

    /// Makes what is queued in `later` from now on wait for what `earlier` has now. The host does not wait.
    ///
    /// # Safety
    ///
    /// Both must be handles of live streams of this card, or of its default streams.
    pub unsafe fn order(&self, earlier: usize, later: usize) -> Result<()> {
        // SAFETY: the caller vouches for the streams.
        unsafe { self.context.order(earlier, later) }
    }

    /// Fails, once, with the first bad label or scale that a kernel has met so far. It does not wait.
    pub fn take_fault(&self) -> Result<()> {
        self.status.take_fault()
    }
}
