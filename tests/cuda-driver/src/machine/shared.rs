//! A block's shared memory, with a record of who last wrote and has since read each part.
//!
//! The record has one cell for each granule, the size of the kernel's smallest shared write. Every
//! write covers whole granules, so nothing finer could show another conflict. The asynchronous
//! units move whole chunks, so a page that only they have touched has one cell for each chunk.

use std::ops::Range;

use super::clocks::{Agent, Clocks};
use super::{LANES, Lanes, Launch, Mask, first_lane, lanes_of, mask_where};
use crate::fault::{Checked, Fault, Kind};
use crate::pages::POISON;
use crate::ptx::Regions;

const CHUNK_BITS: u32 = 4;
const PAGE_BITS: u32 = 10;

/// Epochs that no clock reaches.
const COPY_IN_FLIGHT: u32 = u32::MAX;
const HOLDS_MBARRIER: u32 = u32::MAX - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Atomic,
    /// The destination of a `cp.async`.
    CopyWrite,
    BulkWrite {
        agent: usize,
        phase: u32,
    },
    WgmmaRead {
        group: u32,
    },
    /// The source of a warp's bulk store of this number.
    BulkRead {
        number: u32,
    },
    MbarrierInit,
}

impl Access {
    /// Whether a unit makes it that sees threads' stores only after a proxy fence.
    fn is_asynchronous(self) -> bool {
        matches!(self, Self::BulkWrite { .. } | Self::BulkRead { .. } | Self::WgmmaRead { .. })
    }
}

/// One lane, or all of them for a `wgmma`.
#[derive(Clone, Copy)]
pub struct Accessor {
    pub warp: usize,
    pub lanes: Mask,
    pub line: u32,
}

impl Accessor {
    pub fn lane(self) -> usize {
        first_lane(self.lanes)
    }

    pub fn thread(self) -> usize {
        self.warp * LANES + self.lane()
    }

    /// Whether this access comes after an agent's epoch, by program order or synchronisation.
    #[inline]
    pub fn follows(self, clocks: &Clocks, agent: usize, epoch: u32) -> bool {
        let is_own =
            agent == self.thread() && self.lanes.is_power_of_two() && epoch < HOLDS_MBARRIER;
        is_own || clocks.knows(self.warp, self.lanes, agent, epoch)
    }
}

/// The kinds of access that do not conflict with their own kind.
const READS: usize = 0;
const ATOMICS: usize = 1;
const WGMMA_READS: usize = 2;
const BULK_READS: usize = 3;
const KINDS: usize = 4;

#[derive(Clone, Copy, Default)]
struct Cell {
    /// The last write. Epoch 0 means none.
    agent: u32,
    epoch: u32,
    line: u32,
    /// For each kind, the warps with a `Visit` since.
    visitors: [u32; KINDS],
}

/// One warp's latest accesses of one kind to one cell.
#[derive(Clone, Copy, Default)]
struct Visit {
    lanes: Mask,
    epoch: u32,
    line: u32,
}

impl Visit {
    #[inline(always)]
    fn renew(&mut self, visitors: &mut u32, warp: usize, who: Accessor, epoch: u32) {
        let continues = *visitors >> warp & 1 != 0 && self.epoch == epoch;
        let lanes = who.lanes | if continues { self.lanes } else { 0 };
        *self = Self { lanes, epoch, line: who.line };
        *visitors |= 1 << warp;
    }
}

/// One warp's visits, by cell.
#[inline(always)]
fn visits_of(all: &mut Vec<Visit>, warp: usize, warps: usize, cells: usize) -> &mut [Visit] {
    if all.len() < warps * cells {
        all.resize(warps * cells, Visit::default());
    }
    &mut all[warp * cells..][..cells]
}

#[derive(Default)]
pub struct Shared {
    pub bytes: Vec<u8>,
    regions: Regions,
    granule_bits: u32,
    /// Only the block's own warps visit it, and are counted from the first of them.
    first_warp: usize,
    warps: usize,
    /// Those of granules, and from `first_coarse` on those of chunks.
    cells: Vec<Cell>,
    first_coarse: usize,
    /// By page. There are none in a kernel that has no use for them.
    is_coarse: Vec<bool>,
    /// For each kind, by warp and then by cell. Only those that a cell lists are current.
    visits: [Vec<Visit>; KINDS],
}

impl Shared {
    pub fn prepare(&mut self, launch: &Launch, first_warp: usize, warps: usize) {
        let kernel = launch.kernel;
        self.regions.clone_from(&kernel.static_shared);
        if launch.dynamic_shared > 0 {
            let start = kernel.dynamic_shared_start;
            self.regions.0.push(start..start + launch.dynamic_shared);
        }
        let generic =
            kernel.traits.smallest_generic_write.filter(|_| kernel.traits.has_generic_shared);
        let granule =
            generic.into_iter().chain(kernel.traits.smallest_shared_write).fold(16, u32::min);
        (self.granule_bits, self.first_warp, self.warps) = (granule.ilog2(), first_warp, warps);
        self.bytes.resize(self.regions.end() as usize, 0);
        let is_mixed =
            granule.ilog2() < CHUNK_BITS && (kernel.traits.has_wgmma || kernel.traits.has_mbarrier);
        let pages = self.bytes.len().div_ceil(1 << PAGE_BITS);
        self.is_coarse.resize(if is_mixed { pages } else { 0 }, true);
        let covered = self.bytes.len().max(self.is_coarse.len() << PAGE_BITS);
        self.first_coarse = covered.div_ceil(granule as usize);
        let coarse = self.is_coarse.len() << (PAGE_BITS - CHUNK_BITS);
        self.cells.resize(self.first_coarse + coarse, Cell::default());
    }

    pub fn reset(&mut self) {
        self.bytes.fill(POISON);
        self.is_coarse.fill(true);
        let first_in_use = if self.is_coarse.is_empty() { 0 } else { self.first_coarse };
        self.cells[first_in_use..].fill(Cell::default());
    }

    /// Gives the pages of these bytes a cell for each granule, with the history of its chunk.
    #[inline]
    fn refine(&mut self, bytes: Range<u64>) {
        let pages =
            (bytes.start >> PAGE_BITS) as usize..((bytes.end - 1) >> PAGE_BITS) as usize + 1;
        for page in pages.start..pages.end.min(self.is_coarse.len()) {
            if std::mem::take(&mut self.is_coarse[page]) {
                self.cells_of((page as u32) << PAGE_BITS, 1 << PAGE_BITS)
                    .for_each(|fine| self.inherit(fine));
            }
        }
    }

    fn inherit(&mut self, fine: usize) {
        let coarse = self.first_coarse + (fine >> (CHUNK_BITS - self.granule_bits));
        self.cells[fine] = self.cells[coarse];
        for (visits, visitors) in self.visits.iter_mut().zip(self.cells[coarse].visitors) {
            for first in lanes_of(visitors).map(|warp| warp * self.cells.len()) {
                visits[first + fine] = visits[first + coarse];
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn cells_of(&self, address: u32, len: u32) -> Range<usize> {
        (address >> self.granule_bits) as usize
            ..((address + len - 1) >> self.granule_bits) as usize + 1
    }

    /// Checks and records an access, and returns its bytes. An asynchronous one is one chunk.
    #[inline]
    pub fn access(
        &mut self,
        clocks: &Clocks,
        who: Accessor,
        access: Access,
        address: u64,
        len: u32,
    ) -> Checked<&mut [u8]> {
        if !self.regions.holds(address, len.into()) {
            let detail =
                format!("{len} bytes at {address}; the variables lie at {:?}", self.regions.0);
            return Err(Kind::SharedOverrun.at(who.lane(), detail));
        }
        let now = clocks.epoch(who.warp);
        let cells = if access.is_asynchronous()
            && self.is_coarse.get((address >> PAGE_BITS) as usize) == Some(&true)
        {
            let cell = self.first_coarse + (address >> CHUNK_BITS) as usize;
            cell..cell + 1
        } else {
            self.refine(address..address + u64::from(len));
            self.cells_of(address as u32, len)
        };
        for cell in cells {
            self.check_write(clocks, who, access, cell)?;
            let (agent, epoch) = match access {
                Access::Read
                | Access::Atomic
                | Access::WgmmaRead { .. }
                | Access::BulkRead { .. } => {
                    self.visit(clocks, who, access, cell)?;
                    continue;
                }
                Access::Write => (who.thread(), now),
                Access::CopyWrite => (who.thread(), COPY_IN_FLIGHT),
                Access::MbarrierInit => (who.thread(), HOLDS_MBARRIER),
                Access::BulkWrite { agent, phase } => (agent, phase),
            };
            for kind in [READS, ATOMICS, WGMMA_READS, BULK_READS] {
                self.check_visits(clocks, who, kind, cell)?;
            }
            self.cells[cell] =
                Cell { agent: agent as u32, epoch, line: who.line, visitors: [0; KINDS] };
        }
        Ok(&mut self.bytes[address as usize..][..len as usize])
    }

    /// Records the usual read, of `len` bytes a lane that the whole warp is ordered after. `false`
    /// leaves the verdict to `access`. The addresses lie within `extent`, and are aligned.
    pub fn try_read(
        &mut self,
        clocks: &Clocks,
        who: Accessor,
        addresses: &Lanes<u64>,
        len: u32,
        extent: &Range<u64>,
    ) -> bool {
        if !self.regions.holds(extent.start, extent.end - extent.start) {
            return false;
        }
        self.refine(extent.clone());
        let (known, now) = (clocks.common(who.warp), clocks.epoch(who.warp));
        let warp = who.warp - self.first_warp;
        let visits = visits_of(&mut self.visits[READS], warp, self.warps, self.cells.len());
        let firsts = addresses.map(|address| address as u32 >> self.granule_bits);
        let (count, mut rest) = ((len >> self.granule_bits).max(1) as usize, who.lanes);
        while rest != 0 {
            let first = firsts[first_lane(rest)];
            let lanes = rest & mask_where(|lane| firsts[lane] == first);
            let range = first as usize..first as usize + count;
            for (cell, visit) in self.cells[range.clone()].iter_mut().zip(&mut visits[range]) {
                if known[cell.agent as usize] < cell.epoch || cell.visitors[ATOMICS] != 0 {
                    return false;
                }
                visit.renew(&mut cell.visitors[READS], warp, Accessor { lanes, ..who }, now);
            }
            rest &= !lanes;
        }
        true
    }

    /// From now on, a finished `cp.async` counts as a store by the thread that waited for it.
    pub fn complete_copy(&mut self, address: u32, len: u32, epoch: u32) {
        let cells = self.cells_of(address, len);
        self.cells[cells].iter_mut().for_each(|cell| cell.epoch = epoch);
    }

    #[inline(always)]
    fn check_write(&self, clocks: &Clocks, who: Accessor, access: Access, index: usize) -> Checked {
        let Cell { agent, epoch, line, .. } = self.cells[index];
        let agent = agent as usize;
        // Two mbarriers can share a granule.
        if epoch == 0 || (epoch == HOLDS_MBARRIER && access == Access::MbarrierInit) {
            return Ok(());
        }
        if !who.follows(clocks, agent, epoch) {
            return Err(self.conflict(clocks, who, index, ("write", agent, epoch, line)));
        }
        if access.is_asynchronous()
            && clocks.agent(agent) == Agent::Thread(agent)
            && !clocks.knows(who.warp, who.lanes, clocks.fenced(agent), epoch)
        {
            let detail =
                format!("no fence.proxy.async follows the store by thread {agent} at line {line}");
            return Err(Kind::MissingFence.at(who.lane(), detail));
        }
        Ok(())
    }

    #[inline(always)]
    fn check_visits(&self, clocks: &Clocks, who: Accessor, kind: usize, index: usize) -> Checked {
        for warp in lanes_of(self.cells[index].visitors[kind]) {
            let Visit { lanes, epoch, line } = self.visits[kind][warp * self.cells.len() + index];
            let warp = self.first_warp + warp;
            let unordered = |&agent: &usize| !who.follows(clocks, agent, epoch);
            let culprit = match kind {
                WGMMA_READS => Some(clocks.wgmma(warp)).filter(unordered),
                BULK_READS => Some(clocks.bulk_store(warp)).filter(unordered),
                _ => lanes_of(lanes).map(|lane| warp * LANES + lane).find(unordered),
            };
            if let Some(agent) = culprit {
                let what = if kind == ATOMICS { "atomic" } else { "read" };
                return Err(self.conflict(clocks, who, index, (what, agent, epoch, line)));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn visit(&mut self, clocks: &Clocks, who: Accessor, access: Access, index: usize) -> Checked {
        let (kind, epoch) = match access {
            Access::WgmmaRead { group } => (WGMMA_READS, group),
            Access::BulkRead { number } => (BULK_READS, number),
            Access::Atomic => (ATOMICS, clocks.epoch(who.warp)),
            _ => (READS, clocks.epoch(who.warp)),
        };
        if kind == ATOMICS {
            self.check_visits(clocks, who, READS, index)?;
            self.check_visits(clocks, who, WGMMA_READS, index)?;
            self.check_visits(clocks, who, BULK_READS, index)?;
        } else {
            self.check_visits(clocks, who, ATOMICS, index)?;
        }
        let warp = who.warp - self.first_warp;
        let visits = visits_of(&mut self.visits[kind], warp, self.warps, self.cells.len());
        visits[index].renew(&mut self.cells[index].visitors[kind], warp, who, epoch);
        Ok(())
    }

    #[cold]
    fn conflict(
        &self,
        clocks: &Clocks,
        who: Accessor,
        index: usize,
        (what, agent, epoch, line): (&str, usize, u32, u32),
    ) -> Box<Fault> {
        let (kind, other) = match (clocks.agent(agent), epoch) {
            (_, HOLDS_MBARRIER) => (Kind::SharedOverrun, "holds the mbarrier initialised".into()),
            (_, COPY_IN_FLIGHT) => (
                Kind::MissingWait,
                format!("may still be written by the cp.async of thread {agent}"),
            ),
            (Agent::BulkCopy, _) => {
                (Kind::MissingWait, "may still be written by the bulk copy".into())
            }
            (Agent::BulkStore, _) => {
                (Kind::MissingWait, "may still be read by the bulk store".into())
            }
            (Agent::Wgmma, _) => (Kind::MissingWait, "may still be read by the wgmma".into()),
            (Agent::Thread(thread), _) => {
                (Kind::Race, format!("has an unordered {what} by thread {thread}"))
            }
        };
        let address = match index.checked_sub(self.first_coarse) {
            Some(chunk) => chunk << CHUNK_BITS,
            None => index << self.granule_bits,
        };
        kind.at(who.lane(), format!("shared address {address} {other} at line {line}"))
    }
}
