//! What launches need besides their tensors: room, tables and counters.

use samebits_core::host::lock;
use samebits_core::{Result, ensure};
use samebits_cuda::args::PutArgs;
use samebits_cuda::{Address, kernels};

use super::Cuda;
use super::context::{Memory, SMALL_UPLOAD_BYTES};

/// The counters that each stream keeps.
const KEPT_COUNTERS: usize = 1024;
/// CUDA's handle for a stream that is another in each thread.
const PER_THREAD_STREAM: usize = 2;

impl Cuda {
    /// Memory that lives until `owner` is dropped, which may be as soon as its launches are queued.
    pub(super) fn scratch(&self, bytes: usize, owner: &mut Vec<Memory>) -> Result<Address> {
        let memory = self.context.allocate(bytes)?;
        let address = memory.address;
        owner.push(memory);
        Ok(address)
    }

    /// The same, with these contents.
    pub(super) fn table(&self, bytes: &[u8], owner: &mut Vec<Memory>) -> Result<Address> {
        let table = self.scratch(bytes.len(), owner)?;
        self.send(table, bytes).map(|()| table)
    }

    /// Uploads. A graph would read the host's memory long after the call, so there kernels carry the bytes.
    pub(super) fn send(&self, to: Address, bytes: &[u8]) -> Result<()> {
        if !(self.options.uploads_by_kernel || self.context.queue().is_captured) {
            return self.context.upload(to, bytes);
        }
        ensure!(
            bytes.len() <= SMALL_UPLOAD_BYTES,
            TooLarge,
            "a CUDA graph cannot hold {} bytes of the host; move that tensor to the card first",
            bytes.len()
        );
        let mut args = PutArgs { out: to, ..PutArgs::default() };
        for piece in bytes.chunks(size_of_val(&args.words)) {
            bytemuck::cast_slice_mut(args.words.as_flattened_mut())[..piece.len()]
                .copy_from_slice(piece);
            args.len = piece.len() as u32;
            self.launch(&kernels::put(), 1, args)?;
            args.out = args.out + piece.len();
        }
        Ok(())
    }

    /// Words that are 0, for one launch that leaves them so. A graph may run beside the stream that it was
    /// captured from, so it has its own.
    pub(super) fn counters(&self, count: usize, owner: &mut Vec<Memory>) -> Result<Address> {
        let (queue, bytes) = (self.context.queue(), |count| count * size_of::<u32>());
        if count > KEPT_COUNTERS || queue.is_captured || queue.handle == PER_THREAD_STREAM {
            let fresh = self.scratch(bytes(count), owner)?;
            return self.context.clear(fresh, bytes(count)).map(|()| fresh);
        }
        let mut kept = lock(&self.counters);
        if let Some(counters) = kept.get(&queue.handle) {
            return Ok(counters.address);
        }
        let counters = self.context.allocate_own(bytes(KEPT_COUNTERS))?;
        self.context.clear(counters.address, bytes(KEPT_COUNTERS))?;
        Ok(kept.entry(queue.handle).or_insert(counters).address)
    }
}
