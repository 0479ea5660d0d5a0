//! The buffer in which dispatches find their `Params` and small uploads.

use std::ops::Range;

use samebits_shaders::Params;

use super::plan::BINDING_ALIGNMENT;
use super::pool::Lease;

/// What one submission may put there: the `Params` of 4,096 dispatches.
const SUBMISSION_BYTES: usize = 4 << 20;
pub(super) const BYTES: usize = 2 * SUBMISSION_BYTES;

/// Submissions take turns at its halves, since the dispatch that moves an upload may fall into the
/// submission after the one that brought it.
pub(super) struct Inbox {
    pub buffer: Lease,
    start: usize,
    unsent: Vec<u8>,
}

impl Inbox {
    pub fn new(buffer: Lease) -> Self {
        Self { buffer, start: 0, unsent: Vec::new() }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Whether they fit, and the `Params` of the seal after them.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.unsent.len() + bytes.next_multiple_of(BINDING_ALIGNMENT) + size_of::<Params>()
            <= SUBMISSION_BYTES
    }

    /// Returns the whole words that they take.
    pub fn append(&mut self, bytes: &[u8]) -> Range<usize> {
        let start = self.start + self.unsent.len();
        self.unsent.extend_from_slice(bytes);
        self.unsent.resize(self.unsent.len().next_multiple_of(BINDING_ALIGNMENT), 0);
        start..start + bytes.len().next_multiple_of(4)
    }

    pub fn send(&mut self, queue: &wgpu::Queue) {
        queue.write_buffer(self.buffer.first(), self.start as u64, &self.unsent);
        self.unsent.clear();
        self.start = SUBMISSION_BYTES - self.start;
    }
}
