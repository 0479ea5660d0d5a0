//! A device's global memory: allocations with exact bounds, at addresses that are never reused.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::fault::Kind;
use crate::pages::Pages;

const GAP: u64 = 1 << 20;
const REMEMBERED_FREES: usize = 1 << 16;

/// Where a process can have memory. Device addresses lie above, so that none is also the host's.
const HOST_ADDRESSES: Range<u64> = 1 << 16..1 << 56;

/// One counter for all devices, so that another device's pointer is an invalid one.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(HOST_ADDRESSES.end + 0x70_0000_0000);

#[derive(Clone)]
struct Allocation {
    range: Range<u64>,
    pages: Arc<Pages>,
}

/// The live allocations at one moment, by address. It keeps their memory alive.
#[derive(Clone, Default)]
pub struct Snapshot {
    allocations: Arc<Vec<Allocation>>,
    /// Whether the device reaches all host memory, and not only what is pinned.
    reaches_host: bool,
}

impl Snapshot {
    fn count_up_to(&self, address: u64) -> usize {
        self.allocations.partition_point(|allocation| allocation.range.start <= address)
    }

    fn at_or_below(&self, address: u64) -> Option<&Allocation> {
        self.allocations[..self.count_up_to(address)].last()
    }

    /// The host address of `len` bytes, if one allocation holds them all.
    pub fn find(&self, address: u64, len: u64) -> Option<*mut u8> {
        let end = address.checked_add(len)?;
        if self.reaches_host && address >= HOST_ADDRESSES.start && end <= HOST_ADDRESSES.end {
            return Some(address as *mut u8);
        }
        let Allocation { range, pages } = self.at_or_below(address)?;
        (end <= range.end).then(|| pages.start().wrapping_add((address - range.start) as usize))
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        HOST_ADDRESSES.contains(&address)
            && self.at_or_below(address).is_some_and(|found| found.range.contains(&address))
    }
}

#[derive(Default)]
struct State {
    live: Snapshot,
    freed: VecDeque<Range<u64>>,
    used: u64,
    /// The addresses that graphs allocate at, in every launch.
    of_graphs: HashSet<u64>,
}

impl State {
    fn insert(&mut self, range: Range<u64>, pages: Arc<Pages>) {
        let index = self.live.count_up_to(range.start);
        Arc::make_mut(&mut self.live.allocations).insert(index, Allocation { range, pages });
    }

    /// The size of the allocation that started at `address`.
    fn remove(&mut self, address: u64) -> Option<u64> {
        self.live.at_or_below(address).filter(|found| found.range.start == address)?;
        let index = self.live.count_up_to(address) - 1;
        let Allocation { range, .. } = Arc::make_mut(&mut self.live.allocations).remove(index);
        if self.freed.len() == REMEMBERED_FREES {
            self.freed.pop_front();
        }
        self.freed.push_back(range.clone());
        Some(range.end - range.start)
    }
}

pub struct Memory {
    pub capacity: u64,
    state: Mutex<State>,
}

/// Locks despite an earlier panic, which was reported when it happened.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Memory {
    pub fn new(capacity: u64, reaches_host: bool) -> Self {
        let live = Snapshot { reaches_host, ..Snapshot::default() };
        Self { capacity, state: Mutex::new(State { live, ..State::default() }) }
    }

    pub fn available(&self) -> u64 {
        self.capacity - lock(&self.state).used
    }

    pub fn snapshot(&self) -> Snapshot {
        lock(&self.state).live.clone()
    }

    /// A fresh address for `place`. Like that and `allocate`, it is `None` when out of memory.
    pub fn reserve(&self, len: u64, is_for_a_graph: bool) -> Option<u64> {
        if len > self.capacity {
            return None;
        }
        // An odd multiple of 256, which is all the alignment the driver promises.
        let start =
            NEXT_ADDRESS.fetch_add(len.next_multiple_of(512) + GAP, Ordering::Relaxed) + 256;
        lock(&self.state).of_graphs.extend(is_for_a_graph.then_some(start));
        Some(start)
    }

    pub fn is_of_a_graph(&self, address: u64) -> bool {
        lock(&self.state).of_graphs.contains(&address)
    }

    pub fn place(&self, address: u64, len: u64) -> Option<()> {
        if len > self.available() {
            return None;
        }
        let pages = Arc::new(Pages::poisoned(len as usize)?);
        let mut state = lock(&self.state);
        state.used = state.used.checked_add(len).filter(|&used| used <= self.capacity)?;
        state.insert(address..address + len, pages);
        Some(())
    }

    pub fn allocate(&self, len: u64) -> Option<u64> {
        let address = self.reserve(len, false)?;
        self.place(address, len).map(|()| address)
    }

    /// The size of the device allocation that started at `address`, if one did.
    pub fn free(&self, address: u64) -> Option<u64> {
        let mut state = lock(&self.state);
        let len = (address >= HOST_ADDRESSES.end).then(|| state.remove(address))??;
        state.used -= len;
        Some(len)
    }

    /// Lets the device reach host memory, at the host's address.
    pub fn pin(&self, pages: &Arc<Pages>, len: u64) {
        let start = pages.start() as u64;
        lock(&self.state).insert(start..start + len, pages.clone());
    }

    /// Whether pinned memory started at `address`.
    pub fn unpin(&self, address: u64) -> bool {
        address < HOST_ADDRESSES.end && lock(&self.state).remove(address).is_some()
    }

    /// Pinned memory stays, since another context may have made it.
    pub fn free_all(&self) {
        let mut state = lock(&self.state);
        let mut live = std::mem::take(&mut state.live);
        Arc::make_mut(&mut live.allocations).retain(|kept| kept.range.start < HOST_ADDRESSES.end);
        *state = State { live, ..State::default() };
    }

    /// Why `find` refused these bytes.
    #[cold]
    pub fn explain(&self, address: u64, len: u64) -> (Kind, String) {
        let state = lock(&self.state);
        let place = |range: &Range<u64>| {
            let (offset, size) =
                (address.wrapping_sub(range.start) as i64, range.end - range.start);
            format!("{len} bytes at offset {offset} of an allocation of {size} bytes")
        };
        if let Some(range) = state.freed.iter().find(|range| range.contains(&address)) {
            return (Kind::UseAfterFree, place(range));
        }
        let nearest = state.live.at_or_below(address.saturating_add(GAP / 2));
        let detail = match nearest.filter(|nearest| address < nearest.range.end + GAP / 2) {
            Some(nearest) => place(&nearest.range),
            None => format!("{len} bytes at {address:#x}, far from any allocation"),
        };
        (Kind::GlobalOverrun, detail)
    }
}
