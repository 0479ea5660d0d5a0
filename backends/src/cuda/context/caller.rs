//! Another library's streams and allocator, which take the place of ours while it calls.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use cudarc::driver::sys;
use samebits_core::Result;

use super::Context;

/// What keeps some of a caller's memory allocated.
pub type Owner = Box<dyn Any + Send + Sync>;

/// Gives so many bytes, aligned to 16 or more, for work in the caller's stream: their address, and their
/// owner. Work that is queued there must be able to go on using them after that has been dropped.
pub type Allocator = Arc<dyn Fn(usize) -> Result<(u64, Owner)> + Send + Sync>;

/// Where another library wants the work on one card.
pub struct Caller {
    ordinal: i32,
    stream: usize,
    allocator: Allocator,
    is_captured: OnceCell<bool>,
}

thread_local! {
    static CALLERS: RefCell<Vec<Caller>> = const { RefCell::new(Vec::new()) };
}

impl Caller {
    /// # Safety
    ///
    /// `stream` must be a stream of this card's primary context that outlives all our memory, and
    /// `allocator` must do as its type says.
    pub unsafe fn new(ordinal: i32, stream: usize, allocator: Allocator) -> Self {
        Self { ordinal, stream, allocator, is_captured: OnceCell::new() }
    }
}

/// Runs `work` for these callers. On any other card, it has our own stream and memory.
pub fn on_behalf_of<T>(callers: Vec<Caller>, work: impl FnOnce() -> T) -> T {
    struct Restore(Vec<Caller>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CALLERS.set(std::mem::take(&mut self.0));
        }
    }
    let _outer = Restore(CALLERS.replace(callers));
    work()
}

/// The stream that work goes to.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Queue {
    pub handle: usize,
    /// Whether the work only becomes part of a graph.
    pub is_captured: bool,
}

impl Context {
    fn of_caller<T>(&self, part: impl FnOnce(&Caller) -> T) -> Option<T> {
        CALLERS.with_borrow(|all| all.iter().find(|it| it.ordinal == self.ordinal).map(part))
    }

    pub fn queue(&self) -> Queue {
        let of_caller = self.of_caller(|Caller { stream, is_captured, .. }| Queue {
            handle: *stream,
            is_captured: *is_captured.get_or_init(|| self.is_captured(*stream)),
        });
        of_caller.unwrap_or(Queue { handle: self.own_stream as usize, is_captured: false })
    }

    pub fn stream(&self) -> sys::CUstream {
        self.queue().handle as sys::CUstream
    }

    pub(super) fn allocator(&self) -> Option<Allocator> {
        self.of_caller(|caller| Arc::clone(&caller.allocator))
    }

    /// After a failure, the next call in that stream fails too, and says why.
    pub(super) fn is_captured(&self, stream: usize) -> bool {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // The legacy stream, which is 0 or 1, cannot be captured.
        if stream > 1 {
            // SAFETY: the stream is ours or a caller's, and one status is written.
            let _ = self.within(|| unsafe {
                sys::cuStreamIsCapturing(stream as sys::CUstream, &mut status)
            });
        }
        status != none
    }
}
