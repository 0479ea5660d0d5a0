//! `bar.sync`, `bar.warp.sync` and `barrier.cluster`. A waiting lane retries its instruction until it is released.

use super::clocks::Clock;
use super::cluster::Cluster;
use super::{ALL_LANES, Accessor, LANES, Lanes, Mask, lanes_of};
use crate::fault::{Checked, Kind};

pub const BARRIERS: usize = 16;

#[derive(Clone, Default)]
struct WarpState {
    /// The lanes counted at each block barrier.
    arrived: [Mask; BARRIERS],
    /// The lanes at a warp barrier, whichever instruction they wait at.
    at_warp_barrier: Mask,
    /// Lanes whose barrier has completed, and which have yet to notice.
    released: Mask,
    /// The lanes counted at the cluster's barrier, and those that have yet to pass its wait.
    at_cluster_barrier: Mask,
    owes_cluster_wait: Mask,
}

#[derive(Default)]
pub struct Barriers {
    warps: Vec<WarpState>,
    /// What the arrivals at the cluster's barrier have released, and those of its completed rounds.
    gathered: Clock,
    published: Clock,
}

impl Barriers {
    pub fn reset(&mut self, warps: usize) {
        self.gathered.clear();
        self.warps.clear();
        self.warps.resize(warps, WarpState::default());
    }

    /// Lets the released ones among these lanes go, and returns the rest.
    fn still_waiting(&mut self, warp: usize, lanes: Mask) -> Mask {
        let released = &mut self.warps[warp].released;
        let waiting = lanes & !*released;
        *released &= !lanes;
        waiting
    }
}

impl Cluster {
    /// Completes a barrier for `threads` threads, or for all. Threads that exited count as there.
    fn try_barrier(&mut self, block: usize, id: usize, threads: Option<u32>) {
        let own = self.warps_of(block);
        let (first, states, live) =
            (own.start, &mut self.barriers.warps[own.clone()], &self.live[own]);
        let is_there = |warp: usize| {
            let arrived = states[warp].arrived[id];
            live[warp] & !arrived == 0 && (arrived != 0 || threads.is_none())
        };
        let present = (0..live.len()).filter(|&warp| is_there(warp));
        let needed = threads.map_or(live.len(), |threads| threads as usize / LANES);
        let warps = present.take(needed).fold(0u32, |warps, warp| warps | 1 << warp);
        if (warps.count_ones() as usize) < needed {
            return;
        }
        self.clocks.synchronise(lanes_of(warps).map(|warp| (first + warp, ALL_LANES)), &self.live);
        for warp in lanes_of(warps) {
            states[warp].released |= std::mem::take(&mut states[warp].arrived[id]);
        }
        self.progressed = true;
    }

    /// Returns the lanes that must go on waiting.
    pub fn sync_block(
        &mut self,
        warp: usize,
        lanes: Mask,
        id: usize,
        threads: Option<u32>,
    ) -> Mask {
        let state = &mut self.barriers.warps[warp];
        let arriving = lanes & !state.released;
        if arriving != 0 {
            state.arrived[id] |= arriving;
            self.try_barrier(self.block_of(warp), id, threads);
        }
        self.barriers.still_waiting(warp, lanes)
    }

    /// Returns the lanes that must go on waiting.
    pub fn sync_warp(&mut self, warp: usize, lanes: Mask, members: &Lanes<Mask>) -> Mask {
        let state = &mut self.barriers.warps[warp];
        state.at_warp_barrier |= lanes & !state.released;
        for lane in lanes_of(lanes) {
            let group = members[lane] & self.live[warp];
            if group & !state.at_warp_barrier == 0 {
                state.at_warp_barrier &= !group;
                state.released |= group;
                self.clocks.synchronise(std::iter::once((warp, members[lane])), &self.live);
                self.progressed |= group & !lanes != 0;
            }
        }
        self.barriers.still_waiting(warp, lanes)
    }

    pub fn arrive_in_cluster(&mut self, who: Accessor, releases: bool) -> Checked {
        let Barriers { warps, gathered, .. } = &mut self.barriers;
        let state = &mut warps[who.warp];
        if state.owes_cluster_wait & who.lanes != 0 {
            return Err(
                Kind::IllegalOperand.at(who.lane(), "a second arrival without a wait between")
            );
        }
        state.at_cluster_barrier |= who.lanes;
        state.owes_cluster_wait |= who.lanes;
        if gathered.is_empty() {
            *gathered = self.clocks.blank();
        }
        if releases {
            self.clocks.release(who.warp, who.lanes, gathered);
        }
        self.progressed = true;
        Ok(())
    }

    /// Returns the lanes that must go on waiting. Threads that exited count as arrived.
    pub fn wait_in_cluster(&mut self, who: Accessor) -> Checked<Mask> {
        let Barriers { warps, gathered, published } = &mut self.barriers;
        if who.lanes & !warps[who.warp].owes_cluster_wait != 0 {
            return Err(Kind::Deadlock.at(who.lane(), "a thread waits without having arrived"));
        }
        if warps.iter().zip(&self.live).all(|(state, live)| live & !state.at_cluster_barrier == 0) {
            warps.iter_mut().for_each(|state| state.at_cluster_barrier = 0);
            published.clone_from(gathered);
            self.progressed = true;
        }
        let state = &mut warps[who.warp];
        if who.lanes & state.at_cluster_barrier != 0 {
            return Ok(who.lanes);
        }
        state.owes_cluster_wait &= !who.lanes;
        self.clocks.acquire(who.warp, who.lanes, self.live[who.warp], published);
        Ok(0)
    }
}
