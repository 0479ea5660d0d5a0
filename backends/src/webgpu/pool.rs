//! Buffers that are kept for reuse.
//!
//! A buffer comes back as soon as nothing on the host names it, though queued dispatches may still use
//! it. That is safe because its next user's work, uploads included, runs after those.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use samebits_core::host::lock;
use wgpu::BufferUsages;

pub(super) const KEPT_BYTES: u64 = 512 << 20;
/// What a small buffer counts as, which bounds their number too.
const LEAST_COUNTED_BYTES: u64 = 32 << 10;

/// A size and a usage.
type Kind = (u64, BufferUsages);

#[derive(Default)]
struct Shelves {
    /// Those of each kind, by when they came back.
    buffers: HashMap<Kind, BTreeMap<u64, wgpu::Buffer>>,
    kinds_by_age: BTreeMap<u64, Kind>,
    clock: u64,
    bytes: u64,
}

impl Shelves {
    fn remove(&mut self, kind: Kind, time: u64) -> Option<wgpu::Buffer> {
        self.kinds_by_age.remove(&time);
        self.bytes -= counted(kind.0);
        let shelf = self.buffers.get_mut(&kind)?;
        let buffer = shelf.remove(&time);
        if shelf.is_empty() {
            self.buffers.remove(&kind);
        }
        buffer
    }
}

pub(super) fn counted(bytes: u64) -> u64 {
    bytes.max(LEAST_COUNTED_BYTES)
}

#[derive(Clone, Default)]
pub(super) struct Pool(Arc<Mutex<Shelves>>);

impl Pool {
    /// The most recently used buffer of this size and usage.
    pub fn take(&self, size: u64, usage: BufferUsages) -> Option<wgpu::Buffer> {
        let (mut shelves, kind) = (lock(&self.0), (size, usage));
        let (&time, _) = shelves.buffers.get(&kind)?.last_key_value()?;
        shelves.remove(kind, time)
    }

    /// Makes room for it by dropping those that have lain unused the longest.
    pub fn keep(&self, buffer: wgpu::Buffer) {
        if buffer.size() > KEPT_BYTES {
            return;
        }
        let mut shelves = lock(&self.0);
        let (kind, time) = ((buffer.size(), buffer.usage()), shelves.clock);
        shelves.clock += 1;
        shelves.bytes += counted(buffer.size());
        shelves.kinds_by_age.insert(time, kind);
        shelves.buffers.entry(kind).or_default().insert(time, buffer);
        while shelves.bytes > KEPT_BYTES
            && let Some((&time, &kind)) = shelves.kinds_by_age.first_key_value()
        {
            shelves.remove(kind, time);
        }
    }

    pub fn release_all(&self) {
        *lock(&self.0) = Shelves::default();
    }

    pub fn kept_bytes(&self) -> u64 {
        lock(&self.0).bytes
    }

    /// All pieces but the last have one size.
    pub fn lease(&self, pieces: Vec<wgpu::Buffer>) -> Lease {
        Lease(Arc::new(Loan { pieces, pool: self.clone() }))
    }
}

struct Loan {
    pieces: Vec<wgpu::Buffer>,
    pool: Pool,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pieces.drain(..).for_each(|piece| self.pool.keep(piece));
    }
}

/// Some bytes of one buffer. It does not keep that from the pool.
#[derive(Clone)]
pub(super) struct Window {
    pub buffer: wgpu::Buffer,
    pub bytes: Range<usize>,
}

/// The memory of a tensor: one buffer, or several where none may be so large. They return to the pool
/// when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Lease(Arc<Loan>);

impl Lease {
    pub fn bytes(&self) -> usize {
        self.0.pieces.iter().map(|piece| piece.size() as usize).sum()
    }

    /// Where it keeps these bytes, in order.
    pub fn windows(&self, bytes: Range<usize>) -> impl Iterator<Item = Window> + '_ {
        let size = self.first().size() as usize;
        let indices =
            if bytes.is_empty() { 0..0 } else { bytes.start / size..bytes.end.div_ceil(size) };
        indices.map(move |index| Window {
            buffer: self.0.pieces[index].clone(),
            bytes: bytes.start.saturating_sub(index * size)..size.min(bytes.end - index * size),
        })
    }

    /// The most bytes from `start` on that lie in one buffer.
    pub fn piece_from(&self, start: usize) -> usize {
        let size = self.first().size() as usize;
        size - start % size
    }

    /// The first buffer, which is all of a small lease.
    pub fn first(&self) -> &wgpu::Buffer {
        &self.0.pieces[0]
    }
}
