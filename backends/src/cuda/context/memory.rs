//! Device memory: our pool's, a caller's, or only lent.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cudarc::driver::sys;
use samebits_core::{Error, Result};
use samebits_cuda::Address;

use super::Context;
use super::caller::{Owner, Queue};

/// Work that is already queued may go on using it after it is dropped.
pub(in crate::cuda) struct Memory {
    pub address: Address,
    context: Arc<Context>,
    /// Unless it is from our pool.
    owner: Option<Owner>,
    /// Where it was allocated. Whoever lends memory orders the work on it.
    home: Option<Queue>,
    /// The stream that has used it last.
    latest: AtomicUsize,
    /// Whether a graph has its address, and nothing to keep it allocated.
    is_in_graph: AtomicBool,
}

impl Context {
    /// Memory with unspecified contents, aligned to 16 bytes or more.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Memory> {
        match self.allocator().filter(|_| (1..=self.memory_bytes).contains(&bytes)) {
            Some(allocator) => {
                let (address, owner) = allocator(bytes)?;
                Ok(self.memory(Address(address), Some(owner), Some(self.queue())))
            }
            None => self.allocate_own(bytes),
        }
    }

    /// The same from our own pool, whoever calls.
    pub fn allocate_own(self: &Arc<Self>, bytes: usize) -> Result<Memory> {
        let address = match bytes {
            0 => return Ok(self.memory(Address::NONE, None, None)),
            _ if bytes > self.memory_bytes => return Err(self.no_room_for(bytes)),
            _ => match self.try_allocate(bytes) {
                Err(Error::OutOfMemory(_)) => self.allocate_after_trimming(bytes),
                outcome => outcome,
            }?,
        };
        Ok(self.memory(address, None, Some(self.queue())))
    }

    pub fn borrow(self: &Arc<Self>, address: Address, lender: Owner) -> Memory {
        self.memory(address, Some(lender), None)
    }

    fn memory(
        self: &Arc<Self>,
        address: Address,
        owner: Option<Owner>,
        home: Option<Queue>,
    ) -> Memory {
        let (context, latest) = (Arc::clone(self), home.map_or(0, |home| home.handle).into());
        Memory { address, context, owner, home, latest, is_in_graph: false.into() }
    }

    fn try_allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: both write one address.
        self.call("allocate", || unsafe {
            if self.pool.is_null() {
                sys::cuMemAlloc_v2(&mut address, bytes)
            } else {
                sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, self.stream())
            }
        })?;
        Ok(Address(address))
    }

    /// The pool may hold enough, in pieces that are too small or not yet free.
    fn allocate_after_trimming(&self, bytes: usize) -> Result<Address> {
        self.synchronize()?;
        if !self.pool.is_null() {
            // SAFETY: it releases only what no allocation uses.
            self.call("trim its pool", || unsafe { sys::cuMemPoolTrimTo(self.pool, 0) })?;
        }
        self.try_allocate(bytes).map_err(|error| match error {
            Error::OutOfMemory(_) => self.no_room_for(bytes),
            other => other,
        })
    }

    fn no_room_for(&self, bytes: usize) -> Error {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        let asked = self
            .call("measure its memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) });
        asked.err().unwrap_or_else(|| {
            Error::OutOfMemory(format!(
                "{bytes} bytes are needed, and the GPU has {free} of {total} free"
            ))
        })
    }
}

impl Memory {
    /// Its address, for work that is about to be queued. That comes after any use in another stream.
    pub fn for_use(&self) -> Result<Address> {
        let Some(home) = self.home else { return Ok(self.address) };
        let now = self.context.queue();
        if now.is_captured && !home.is_captured {
            self.is_in_graph.store(true, Ordering::Relaxed);
        } else {
            self.follow(now.handle)?;
        }
        Ok(self.address)
    }

    fn follow(&self, stream: usize) -> Result<()> {
        let (latest, context) = (self.latest.swap(stream, Ordering::Relaxed), &self.context);
        // Nothing can be ordered across the border of a capture, so its caller waits for the card first.
        if latest == stream || context.is_captured(latest) != context.is_captured(stream) {
            return Ok(());
        }
        // SAFETY: both are ours or a caller's, and so outlive this memory.
        unsafe { context.order(latest, stream) }
    }

    /// What a caller's allocator has given for it.
    pub fn allocation(&self) -> Option<&(dyn Any + Send + Sync)> {
        self.home.and(self.owner.as_deref())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(home) = self.home else { return };
        if *self.is_in_graph.get_mut() {
            return std::mem::forget(self.owner.take());
        }
        // A failure means that the device is lost, which the next read reports.
        let _ = self.follow(home.handle);
        if self.owner.is_some() {
            return;
        }
        let (context, stream) = (&self.context, home.handle as sys::CUstream);
        // SAFETY: this is the allocation's one owner, and both ways let queued work finish first.
        let _ = context.within(|| unsafe {
            if context.pool.is_null() {
                let _ = sys::cuStreamSynchronize(stream);
                sys::cuMemFree_v2(self.address.0)
            } else {
                sys::cuMemFreeAsync(self.address.0, stream)
            }
        });
    }
}
