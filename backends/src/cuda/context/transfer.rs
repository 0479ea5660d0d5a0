//! Copies to, from and within device memory.

use cudarc::driver::sys::{self, CUresult};
use samebits_core::Result;
use samebits_core::host::lock;
use samebits_cuda::Address;

use super::{Context, Event};

/// The driver takes this much of pageable memory without waiting for the stream.
const PIECE_BYTES: usize = 64 << 10;
/// A larger upload waits, and needs no copy on the host.
pub(in crate::cuda) const SMALL_UPLOAD_BYTES: usize = 1 << 20;

/// The source of a queued upload. Some platforms read even pageable memory after the call has returned.
pub(super) struct Staged {
    _bytes: Vec<u8>,
    pub done: Event,
}

impl Context {
    pub fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let send = |to: Address, from: &[u8]| {
            // SAFETY: the source stays borrowed, or stays in `self.staged`, until the copy is done.
            self.call("copy to the device", || unsafe {
                sys::cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), from.len(), self.stream())
            })
        };
        lock(&self.traffic).uploaded += bytes.len() as u64;
        if bytes.len() > SMALL_UPLOAD_BYTES {
            return self.ensure_may_wait().and_then(|()| send(to, bytes)).and(self.synchronize());
        }
        self.release_staged()?;
        for (index, piece) in bytes.chunks(PIECE_BYTES).map(<[u8]>::to_vec).enumerate() {
            send(to + index * PIECE_BYTES, &piece)?;
            // SAFETY: the stream is ours or a caller's.
            let done = unsafe { self.event_in(self.queue().handle) }?;
            lock(&self.staged).push_back(Staged { _bytes: piece, done });
        }
        Ok(())
    }

    fn release_staged(&self) -> Result<()> {
        let mut staged = lock(&self.staged);
        // SAFETY: each event is in the list until it is destroyed here.
        self.within(|| unsafe {
            while let Some(oldest) = staged.front()
                && sys::cuEventQuery(oldest.done.0) == CUresult::CUDA_SUCCESS
            {
                let _ = sys::cuEventDestroy_v2(oldest.done.0);
                staged.pop_front();
            }
        })
    }

    /// Waits for all queued work.
    pub fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.ensure_may_wait()?;
        lock(&self.traffic).downloaded += bytes.len() as u64;
        if !bytes.is_empty() {
            // SAFETY: `bytes` stays borrowed until the stream has finished.
            self.call("copy from the device", || unsafe {
                sys::cuMemcpyDtoHAsync_v2(
                    bytes.as_mut_ptr().cast(),
                    from.0,
                    bytes.len(),
                    self.stream(),
                )
            })?;
        }
        self.synchronize()
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        self.call("copy", || unsafe {
            sys::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.stream())
        })
    }

    pub fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: it touches no host memory.
        self.call("clear memory", || unsafe { sys::cuMemsetD8Async(at.0, 0, bytes, self.stream()) })
    }
}
