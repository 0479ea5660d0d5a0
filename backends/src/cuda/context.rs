//! A card's primary context, our stream in it, and its memory.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};
use samebits_core::host::lock;
use samebits_core::{Error, Result};
use samebits_cuda::Address;

use super::Card;
use super::driver::check;

/// Uploads up to this size do not wait for the stream.
const STAGED_BYTES: usize = 64 << 10;
/// Nor does any of them, until this many are queued.
const STAGED_UPLOADS: usize = 256;

pub(super) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    /// All work, and every allocation and release, is in its order.
    pub stream: sys::CUstream,
    /// Null on the few virtual GPUs that have no pools.
    pool: sys::CUmemoryPool,
    memory_bytes: usize,
    /// The sources of queued uploads. Some platforms read even pageable memory after the call returns.
    staged: Mutex<Vec<Vec<u8>>>,
    /// All but the launches.
    pub traffic: Mutex<samebits_core::Traffic>,
}

// SAFETY: the driver's handles belong to no thread, and it locks them itself.
unsafe impl Send for Context {}
// SAFETY: as for `Send`; no handle changes after opening.
unsafe impl Sync for Context {}

/// Device memory. Work that is already queued may go on using it after it is dropped.
pub(super) struct Memory {
    pub address: Address,
    context: Arc<Context>,
    /// What keeps it alive, if it is another library's.
    lender: Option<Box<dyn Send + Sync>>,
}

impl Context {
    pub fn open(card: &Card) -> Result<Arc<Self>> {
        let (device, mut handle) = (card.device, null_mut());
        // SAFETY: it writes one handle.
        let retained = unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, device) };
        // A card that is full, or held by another process, is one for `auto` to pass over.
        check("open the device", retained)
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        let (mut stream, mut pool) = (null_mut(), null_mut());
        let mut context = Self {
            device,
            handle,
            stream,
            pool,
            memory_bytes: card.memory_bytes,
            staged: Mutex::default(),
            traffic: Mutex::default(),
        };

        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        context.call("create a stream", || unsafe { sys::cuStreamCreate(&mut stream, flags) })?;
        context.stream = stream;
        if card.has_pools {
            let properties = sys::CUmemPoolProps {
                allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
                location: sys::CUmemLocation {
                    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                    id: card.ordinal,
                },
                win32SecurityAttributes: null_mut(),
                maxSize: 0,
                usage: 0,
                reserved: [0; _],
            };
            // SAFETY: it reads the properties and writes one handle.
            context.call("create a pool", || unsafe {
                sys::cuMemPoolCreate(&mut pool, &properties)
            })?;
            context.pool = pool;
            // By default a pool gives its free memory back at every read, and mapping it again is slow.
            let (keep, mut all) =
                (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: this attribute is one u64.
            context.call("set up a pool", || unsafe {
                sys::cuMemPoolSetAttribute(pool, keep, (&raw mut all).cast())
            })?;
        }
        Ok(Arc::new(context))
    }

    /// Runs `work` with this context current, and leaves the thread's own as it was.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the context is retained until `self` is dropped.
        check("enter its context", unsafe { sys::cuCtxPushCurrent_v2(self.handle) })?;
        let result = work();
        // SAFETY: it writes one handle, and pops what was pushed above.
        check("leave its context", unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) })?;
        Ok(result)
    }

    pub fn call(&self, what: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(what, self.within(call)?)
    }

    pub fn synchronize(&self) -> Result<()> {
        // Taken first: these are queued already, so they have been read when the stream has finished.
        let _staged = std::mem::take(&mut *lock(&self.staged));
        lock(&self.traffic).waits += 1;
        // SAFETY: the stream lives as long as `self`.
        self.call("finish its work", || unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// Memory with unspecified contents, aligned to 256 bytes.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Memory> {
        let address = match bytes {
            0 => Address::NONE,
            _ if bytes > self.memory_bytes => return Err(self.no_room_for(bytes)),
            _ => match self.try_allocate(bytes) {
                Err(Error::OutOfMemory(_)) => self.allocate_after_trimming(bytes),
                outcome => outcome,
            }?,
        };
        Ok(Memory { address, context: Arc::clone(self), lender: None })
    }

    pub fn borrow(self: &Arc<Self>, address: Address, lender: Box<dyn Send + Sync>) -> Memory {
        Memory { address, context: Arc::clone(self), lender: Some(lender) }
    }

    fn try_allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: both write one address.
        self.call("allocate", || unsafe {
            if self.pool.is_null() {
                sys::cuMemAlloc_v2(&mut address, bytes)
            } else {
                sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, self.stream)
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

    pub fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        lock(&self.traffic).uploaded += bytes.len() as u64;
        let staged = (bytes.len() <= STAGED_BYTES).then(|| bytes.to_vec());
        let from = staged.as_deref().unwrap_or(bytes);
        // SAFETY: the source stays borrowed, or is kept in `self.staged`, until the stream has finished.
        self.call("copy to the device", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), from.len(), self.stream)
        })?;
        let must_wait = staged.is_none_or(|staged| {
            let mut queued = lock(&self.staged);
            queued.push(staged);
            queued.len() >= STAGED_UPLOADS
        });
        if must_wait { self.synchronize() } else { Ok(()) }
    }

    /// Waits for all queued work.
    pub fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        lock(&self.traffic).downloaded += bytes.len() as u64;
        if !bytes.is_empty() {
            // SAFETY: `bytes` stays borrowed until the stream has finished.
            self.call("copy from the device", || unsafe {
                sys::cuMemcpyDtoHAsync_v2(
                    bytes.as_mut_ptr().cast(),
                    from.0,
                    bytes.len(),
                    self.stream,
                )
            })?;
        }
        self.synchronize()
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        self.call("copy", || unsafe { sys::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.stream) })
    }

    pub fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: it touches no host memory.
        self.call("clear memory", || unsafe { sys::cuMemsetD8Async(at.0, 0, bytes, self.stream) })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (context, Address(address)) = (&self.context, self.address);
        if address == 0 || self.lender.is_some() {
            return;
        }
        // SAFETY: this is the allocation's one owner, and both ways let queued work finish first. A
        // failure means that the device is lost, which the next read reports.
        let _ = context.within(|| unsafe {
            if context.pool.is_null() {
                let _ = sys::cuStreamSynchronize(context.stream);
                sys::cuMemFree_v2(address)
            } else {
                sys::cuMemFreeAsync(address, context.stream)
            }
        });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all memory and all modules hold this context, so none is left, and each handle is
        // released once. Nobody is left to hear of a failure.
        unsafe {
            let _ = self.within(|| {
                if !self.stream.is_null() {
                    let _ = sys::cuStreamSynchronize(self.stream);
                    let _ = sys::cuStreamDestroy_v2(self.stream);
                }
                if !self.pool.is_null() {
                    let _ = sys::cuMemPoolDestroy(self.pool);
                }
            });
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
