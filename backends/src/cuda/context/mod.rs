//! A card's primary context, and the order of the work in it.

mod caller;
mod memory;
mod transfer;

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};
use samebits_core::host::lock;
use samebits_core::{Error, Result, ensure};

pub use self::caller::{Allocator, Caller, Owner, on_behalf_of};
pub(super) use self::memory::Memory;
pub(super) use self::transfer::SMALL_UPLOAD_BYTES;
use self::transfer::Staged;
use super::Card;
use super::driver::check;

struct Event(sys::CUevent);

pub(super) struct Context {
    device: sys::CUdevice,
    ordinal: i32,
    handle: sys::CUcontext,
    /// For work that no caller has a stream for.
    own_stream: sys::CUstream,
    /// Null on the few virtual GPUs that have no pools.
    pool: sys::CUmemoryPool,
    memory_bytes: usize,
    staged: Mutex<VecDeque<Staged>>,
    /// Pinned memory of the host that is not in use. Freeing it would wait for the card.
    pub spare_pinned: Mutex<Vec<usize>>,
    /// All but the launches.
    pub traffic: Mutex<samebits_core::Traffic>,
}

// SAFETY: the driver's handles belong to no thread, and it locks them itself.
unsafe impl Send for Context {}
// SAFETY: as for `Send`; no handle changes after opening.
unsafe impl Sync for Context {}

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
            ordinal: card.ordinal,
            handle,
            own_stream: stream,
            pool,
            memory_bytes: card.memory_bytes,
            staged: Mutex::default(),
            spare_pinned: Mutex::default(),
            traffic: Mutex::default(),
        };

        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        context.call("create a stream", || unsafe { sys::cuStreamCreate(&mut stream, flags) })?;
        context.own_stream = stream;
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

    /// Runs `work` with this context current, and leaves the thread's own as it was. While a stream is being
    /// captured, the driver would refuse some calls even in other streams, where we know them to be safe.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value with the thread's. That fails only in a context that is lost.
        let mut exchange_mode = || _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        // SAFETY: the context is retained until `self` is dropped.
        check("enter its context", unsafe { sys::cuCtxPushCurrent_v2(self.handle) })?;
        exchange_mode();
        let result = work();
        exchange_mode();
        // SAFETY: it writes one handle, and pops what was pushed above.
        check("leave its context", unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) })?;
        Ok(result)
    }

    pub fn call(&self, what: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(what, self.within(call)?)
    }

    /// Trying would spoil the caller's whole capture.
    fn ensure_may_wait(&self) -> Result<()> {
        ensure!(
            !self.queue().is_captured,
            Option,
            "this call must wait for the card, so it cannot be captured in a CUDA graph"
        );
        Ok(())
    }

    /// Waits for the stream that work goes to.
    pub fn synchronize(&self) -> Result<()> {
        self.ensure_may_wait()?;
        lock(&self.traffic).waits += 1;
        // SAFETY: the stream is ours or a caller's.
        self.call("finish its work", || unsafe { sys::cuStreamSynchronize(self.stream()) })
    }

    /// Waits for all streams, before something that any of them may use is given up. A failure means that
    /// the device is lost, and its work with it.
    pub fn finish(&self) {
        // SAFETY: it takes no pointer.
        let _ = self.within(|| unsafe { sys::cuCtxSynchronize() });
    }

    /// # Safety
    ///
    /// It must be the handle of a live stream of this card, or of a default stream.
    unsafe fn event_in(&self, stream: usize) -> Result<Event> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: one handle is written, and the caller vouches for the stream.
        self.call("order two streams", || unsafe {
            let mut status = sys::cuEventCreate(&mut event, flags);
            if status == CUresult::CUDA_SUCCESS {
                status = sys::cuEventRecord(event, stream as sys::CUstream);
                if status != CUresult::CUDA_SUCCESS {
                    let _ = sys::cuEventDestroy_v2(event);
                }
            }
            status
        })?;
        Ok(Event(event))
    }

    /// Makes what is queued in `later` from now on wait for what `earlier` has now. The host does not wait.
    ///
    /// # Safety
    ///
    /// Both must be handles of live streams of this card, or of its default streams.
    pub unsafe fn order(&self, earlier: usize, later: usize) -> Result<()> {
        // SAFETY: the caller vouches for the streams. An event may be destroyed while a wait on it is queued.
        unsafe {
            let Event(event) = self.event_in(earlier)?;
            self.call("order two streams", || {
                let status = sys::cuStreamWaitEvent(later as sys::CUstream, event, 0);
                let _ = sys::cuEventDestroy_v2(event);
                status
            })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.finish();
        // SAFETY: all memory and all modules hold this context, so none is left, and each handle is
        // released once. Nobody is left to hear of a failure.
        unsafe {
            let _ = self.within(|| {
                lock(&self.staged).drain(..).for_each(|it| _ = sys::cuEventDestroy_v2(it.done.0));
                lock(&self.spare_pinned)
                    .drain(..)
                    .for_each(|it| _ = sys::cuMemFreeHost(it as *mut _));
                if !self.own_stream.is_null() {
                    let _ = sys::cuStreamDestroy_v2(self.own_stream);
                }
                if !self.pool.is_null() {
                    let _ = sys::cuMemPoolDestroy(self.pool);
                }
            });
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
