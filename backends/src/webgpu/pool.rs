//! Buffers that are kept for reuse.
//!
//! A buffer comes back as soon as nothing on the host names it, though queued dispatches may still use
//! it. That is safe because its next user's work, uploads included, runs after those.
//!
//! A loop of steps needs the same buffers again, but not all at one time. So buffers in use and kept ones may
//! together take as much as was ever in use at once, and some slack.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use samebits_core::host::lock;
use wgpu::BufferUsages;

/// The slack is this and a quarter of the peak.
pub(super) const LEAST_SLACK: u64 = 512 << 20;
/// The peak counts as at most so many times what is in use now, so the memory of a model goes when it does.
const PEAK_RATIO: u64 = 16;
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
    /// The bytes of those, of the buffers in use, and of the most that were in use at once.
    bytes: u64,
    lent: u64,
    peak: u64,
    /// The bytes that have been dropped since the last wait. They live until the work that uses them has run.
    dropped: u64,
}

impl Shelves {
    fn slack(&self) -> u64 {
        LEAST_SLACK + self.peak / 4
    }

    /// Drops those that have lain unused the longest, until the rest are within the bound.
    fn trim(&mut self) {
        self.peak = self.peak.clamp(self.lent, self.lent.saturating_mul(PEAK_RATIO));
        while self.lent + self.bytes > self.peak + self.slack()
            && let Some((&time, &kind)) = self.kinds_by_age.first_key_value()
        {
            self.dropped += counted(kind.0);
            self.remove(kind, time);
        }
    }

    fn insert(&mut self, buffer: wgpu::Buffer) {
        let (kind, time) = ((buffer.size(), buffer.usage()), self.clock);
        self.clock += 1;
        self.bytes += counted(buffer.size());
        self.kinds_by_age.insert(time, kind);
        self.buffers.entry(kind).or_default().insert(time, buffer);
        self.trim();
    }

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

fn counted(bytes: u64) -> u64 {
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

    /// Takes in a buffer that no lease has held.
    pub fn keep(&self, buffer: wgpu::Buffer) {
        lock(&self.0).insert(buffer);
    }

    pub fn release_all(&self) {
        let mut shelves = lock(&self.0);
        *shelves = Shelves { lent: shelves.lent, ..Shelves::default() };
    }

    /// Whether the host should wait before it makes another buffer, so that a loop which never reads cannot
    /// fill the device.
    pub fn has_dropped_much(&self) -> bool {
        let shelves = lock(&self.0);
        shelves.dropped > shelves.slack()
    }

    pub fn forget_dropped(&self) {
        lock(&self.0).dropped = 0;
    }

    pub fn kept_bytes(&self) -> u64 {
        lock(&self.0).bytes
    }

    /// All pieces but the last have one size.
    pub fn lease(&self, pieces: Vec<wgpu::Buffer>) -> Lease {
        let mut shelves = lock(&self.0);
        shelves.lent += pieces.iter().map(|piece| counted(piece.size())).sum::<u64>();
        shelves.trim();
        Lease(Arc::new(Loan { pieces, pool: self.clone() }))
    }
}

struct Loan {
    pieces: Vec<wgpu::Buffer>,
    pool: Pool,
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut shelves = lock(&self.pool.0);
        for piece in self.pieces.drain(..) {
            shelves.lent -= counted(piece.size());
            shelves.insert(piece);
        }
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

impl PartialEq for Lease {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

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
