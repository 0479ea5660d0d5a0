//! Vector clocks: which shared-memory accesses each thread is ordered after.
//!
//! An access is stamped with an agent and an epoch. Agents are the cluster's threads, then one for
//! each warp's `wgmma`s (whose epochs are groups), one for each warp's bulk stores (whose epochs
//! count them), and one for the bulk loads of each mbarrier (whose epochs are phases). A last stretch
//! repeats the threads, for stores that a proxy fence has also made visible to the asynchronous units.

use super::{LANES, Mask, lanes_of};
use crate::ptx::Traits;

pub const MAX_MBARRIERS: usize = 128;

/// For each agent, the last epoch known.
pub type Clock = Vec<u32>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Agent {
    Thread(usize),
    Wgmma,
    BulkStore,
    BulkCopy,
}

#[derive(Default)]
struct WarpClock {
    epoch: u32,
    /// What every lane knows.
    common: Clock,
    /// What only some lanes know.
    partial: Vec<(Mask, Clock)>,
}

#[derive(Default)]
pub struct Clocks {
    warps: Vec<WarpClock>,
    /// Zero when the block has no shared memory, and so nothing to order.
    len: usize,
    scratch: Clock,
}

fn join(into: &mut [u32], from: &[u32]) {
    into.iter_mut().zip(from).for_each(|(into, &from)| *into = from.max(*into));
}

impl Clocks {
    pub fn prepare(&mut self, traits: &Traits, warps: usize, has_shared: bool) {
        self.warps.resize_with(warps, WarpClock::default);
        self.len = match traits.has_mbarrier || traits.has_wgmma {
            true => self.fenced(self.threads()),
            false if has_shared => self.threads(),
            false => 0,
        };
    }

    pub fn reset(&mut self) {
        for warp in &mut self.warps {
            warp.epoch = 1;
            warp.common.clear();
            warp.common.resize(self.len, 0);
            warp.partial.clear();
        }
    }

    fn threads(&self) -> usize {
        self.warps.len() * LANES
    }

    pub fn wgmma(&self, warp: usize) -> usize {
        self.threads() + warp
    }

    pub fn bulk_store(&self, warp: usize) -> usize {
        self.wgmma(self.warps.len()) + warp
    }

    pub fn bulk_copy(&self, mbarrier: usize) -> usize {
        self.bulk_store(self.warps.len()) + mbarrier
    }

    pub fn fenced(&self, thread: usize) -> usize {
        self.bulk_copy(MAX_MBARRIERS) + thread
    }

    pub fn agent(&self, index: usize) -> Agent {
        match index {
            _ if index < self.threads() => Agent::Thread(index),
            _ if index < self.bulk_store(0) => Agent::Wgmma,
            _ if index < self.bulk_copy(0) => Agent::BulkStore,
            _ => Agent::BulkCopy,
        }
    }

    pub fn blank(&self) -> Clock {
        vec![0; self.len]
    }

    #[inline]
    pub fn epoch(&self, warp: usize) -> u32 {
        self.warps[warp].epoch
    }

    /// What every lane of the warp knows.
    pub fn common(&self, warp: usize) -> &[u32] {
        &self.warps[warp].common
    }

    /// Whether all these lanes are ordered after the agent's epoch.
    #[inline]
    pub fn knows(&self, warp: usize, lanes: Mask, agent: usize, epoch: u32) -> bool {
        let WarpClock { common, partial, .. } = &self.warps[warp];
        let informed = partial.iter().filter(|(_, clock)| clock[agent] >= epoch);
        common[agent] >= epoch || lanes & !informed.fold(0, |all, (lanes, _)| all | lanes) == 0
    }

    /// Adds all that these lanes have done or know of to `clock`.
    pub fn release(&mut self, warp: usize, lanes: Mask, clock: &mut [u32]) {
        if self.len == 0 {
            return;
        }
        let own = &mut self.warps[warp];
        join(clock, &own.common);
        for (_, partial) in own.partial.iter().filter(|(some, _)| some & lanes != 0) {
            join(clock, partial);
        }
        lanes_of(lanes).for_each(|lane| clock[warp * LANES + lane] = own.epoch);
        own.epoch += 1;
    }

    pub fn acquire(&mut self, warp: usize, lanes: Mask, live: Mask, clock: &[u32]) {
        let own = &mut self.warps[warp];
        if live & !lanes == 0 {
            join(&mut own.common, clock);
        } else if let Some((_, partial)) = own.partial.iter_mut().find(|(some, _)| *some == lanes) {
            join(partial, clock);
        } else {
            own.partial.push((lanes, clock.to_vec()));
        }
    }

    fn with_scratch(&mut self, work: impl FnOnce(&mut Self, &mut [u32])) {
        let mut clock = std::mem::take(&mut self.scratch);
        clock.clear();
        clock.resize(self.len, 0);
        work(self, &mut clock);
        self.scratch = clock;
    }

    /// Orders the given lanes of the given warps after one another.
    pub fn synchronise(
        &mut self,
        members: impl Iterator<Item = (usize, Mask)> + Clone,
        live: &[Mask],
    ) {
        if self.len == 0 {
            return;
        }
        self.with_scratch(|clocks, clock| {
            members.clone().for_each(|(warp, lanes)| clocks.release(warp, lanes, clock));
            for (warp, lanes) in members {
                clocks.acquire(warp, lanes, live[warp], clock);
                if live[warp] & !lanes == 0 {
                    clocks.warps[warp].partial.clear();
                }
            }
        });
    }

    /// Makes the stores that these lanes have done or know of visible to the asynchronous units.
    pub fn fence_proxy(&mut self, warp: usize, lanes: Mask, live: Mask) {
        let (threads, fenced) = (self.threads(), self.fenced(0));
        if self.len > fenced {
            self.with_scratch(|clocks, clock| {
                clocks.release(warp, lanes, clock);
                clock.copy_within(..threads, fenced);
                // The lanes have not synchronised with each other.
                clock[..fenced].fill(0);
                clocks.acquire(warp, lanes, live, clock);
            });
        }
    }

    pub fn complete_bulk_stores(&mut self, warp: usize, lanes: Mask, live: Mask, count: u32) {
        self.with_scratch(|clocks, clock| {
            clock[clocks.bulk_store(warp)] = count;
            clocks.acquire(warp, lanes, live, clock);
        });
    }

    pub fn complete_wgmma(&mut self, warp: usize, group: u32) {
        let agent = self.wgmma(warp);
        self.warps[warp].common[agent] = group;
    }
}
