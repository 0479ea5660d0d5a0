//! A cluster of thread blocks, which is one block in a launch without clusters: what its warps share,
//! and the scheduler that takes them in turn. Warps and threads are numbered through the cluster.

use std::collections::BTreeMap;
use std::ops::Range;

use super::barriers::Barriers;
use super::clocks::Clocks;
use super::mbarrier::Mbarriers;
use super::shared::Shared;
use super::traffic::Traffic;
use super::warp::Warp;
use super::{
    ALL_LANES, Access, Accessor, Counts, LANES, Launch, Mask, Registers, Report, coordinates,
};
use crate::chip::REGISTERS_PER_BLOCK;
use crate::fault::{Checked, Fault, Kind};
use crate::footprint::Footprint;

/// Polling for this many rounds while nothing else happens is a deadlock.
const IDLE_ROUNDS: u32 = 1000;
const WARPGROUP: usize = 4;

#[derive(Default)]
pub struct Cluster {
    pub index: [u32; 3],
    pub warps_per_block: usize,
    /// For each warp, the lanes that have not exited.
    pub live: Vec<Mask>,
    /// By block.
    pub shared: Vec<Shared>,
    pub clocks: Clocks,
    pub barriers: Barriers,
    pub mbarriers: Mbarriers,
    pub counts: Counts,
    pub traffic: Traffic,
    /// Set by anything that could end another warp's wait.
    pub progressed: bool,
    /// Time passes only while nothing else happens.
    idle_rounds: u32,
    /// By block and by a thread of another block, that thread's latest access and its epoch.
    guests: BTreeMap<(usize, usize), (Accessor, u32)>,
}

impl Cluster {
    /// `%clock_hi`. A kernel that bounds its waits gives up long before a deadlock is reported.
    pub fn coarse_clock(&self) -> u32 {
        self.idle_rounds / (IDLE_ROUNDS / 20)
    }

    pub fn block_of(&self, warp: usize) -> usize {
        warp / self.warps_per_block
    }

    pub fn warps_of(&self, block: usize) -> Range<usize> {
        block * self.warps_per_block..(block + 1) * self.warps_per_block
    }

    /// A block's place in the grid.
    pub fn block_index(&self, launch: &Launch, block: usize) -> [u32; 3] {
        let within = coordinates(block as u32, launch.cluster_shape());
        [0, 1, 2].map(|axis| self.index[axis] * launch.cluster_shape()[axis] + within[axis])
    }

    /// Checks and records an access to a block's shared memory, and returns its bytes.
    #[inline]
    pub fn access(
        &mut self,
        block: usize,
        who: Accessor,
        access: Access,
        address: u64,
        len: u32,
    ) -> Checked<&mut [u8]> {
        self.shared[block].access(&self.clocks, who, access, address, len)
    }

    /// Notes an access that the block must outlast.
    pub fn note_guest(&mut self, block: usize, who: Accessor) {
        if block != self.block_of(who.warp) {
            self.guests.insert((block, who.thread()), (who, self.clocks.epoch(who.warp)));
        }
    }

    /// An access to another block, which none of that block's threads waited for before it exited.
    fn stranded_guest(&self) -> Option<(usize, Accessor)> {
        self.guests.iter().find_map(|(&(block, thread), &(who, epoch))| {
            let knows =
                |warp| (0..LANES).any(|lane| self.clocks.knows(warp, 1 << lane, thread, epoch));
            (!self.warps_of(block).any(knows)).then_some((block, who))
        })
    }
}

#[derive(Default)]
pub struct Runner {
    cluster: Cluster,
    warps: Vec<Warp>,
    /// Register files that hold this launch's constants. A warp takes one when it first runs, so
    /// warps that never wait all use the same, which stays in the cache.
    ready: Vec<Registers>,
    stale: Vec<Registers>,
}

/// A warp, and the line of its fault.
type Located = (usize, (u32, Box<Fault>));

impl Runner {
    pub fn prepare(&mut self, launch: &Launch) {
        let (blocks, warps) = (launch.cluster_size(), launch.threads().div_ceil(LANES));
        self.stale.extend(self.warps.iter_mut().filter_map(Warp::take_registers));
        self.stale.append(&mut self.ready);
        self.warps.resize_with(blocks * warps, Warp::default);
        let cluster = &mut self.cluster;
        (cluster.counts, cluster.warps_per_block) = (Counts::default(), warps);
        cluster.traffic.prepare(if launch.is_logged { blocks } else { 0 });
        cluster.shared.resize_with(blocks, Shared::default);
        for (block, shared) in cluster.shared.iter_mut().enumerate() {
            shared.prepare(launch, block * warps, warps);
        }
        cluster.clocks.prepare(
            &launch.kernel.traits,
            blocks * warps,
            !cluster.shared[0].is_empty(),
        );
    }

    pub fn finish(&mut self) -> (Counts, Footprint) {
        (self.cluster.counts, self.cluster.traffic.take_footprint())
    }

    fn registers(
        ready: &mut Vec<Registers>,
        stale: &mut Vec<Registers>,
        launch: &Launch,
    ) -> Registers {
        ready.pop().unwrap_or_else(|| {
            let mut registers = stale.pop().unwrap_or_default();
            registers.reserve(launch.kernel.slots);
            for &(slot, value) in &launch.kernel.constants {
                registers.row_mut(slot).fill(value);
            }
            registers
        })
    }

    pub fn run(&mut self, launch: &Launch, index: [u32; 3]) -> Result<(), Report> {
        let cluster = &mut self.cluster;
        (cluster.index, cluster.idle_rounds) = (index, 0);
        cluster.live.clear();
        for shared in &mut cluster.shared {
            let lanes_from = |first| ALL_LANES >> LANES.saturating_sub(launch.threads() - first);
            cluster.live.extend((0..launch.threads()).step_by(LANES).map(lanes_from));
            shared.reset();
        }
        cluster.clocks.reset();
        cluster.barriers.reset(self.warps.len());
        cluster.mbarriers.reset();
        cluster.guests.clear();

        let outcome = self.take_turns(launch).and_then(|()| self.check_finished());
        let cluster = &mut self.cluster;
        cluster.traffic.count(&mut cluster.counts);
        outcome.map_err(|(warp, (line, fault))| {
            let block = cluster.block_index(launch, cluster.block_of(warp));
            Report { fault, block, warp: warp % cluster.warps_per_block, line }
        })
    }

    fn take_turns(&mut self, launch: &Launch) -> Result<(), Located> {
        let Self { cluster, warps, ready, stale } = self;
        let mut is_first_round = true;
        while cluster.live.iter().any(|&lanes| lanes != 0) {
            cluster.progressed = false;
            for (number, warp) in warps.iter_mut().enumerate() {
                if is_first_round {
                    warp.start(launch, cluster, number, Self::registers(ready, stale, launch));
                }
                warp.run(launch, cluster).map_err(|fault| (number, fault))?;
                if cluster.live[number] == 0 {
                    ready.extend(warp.take_registers());
                }
            }
            is_first_round = false;
            cluster.idle_rounds = if cluster.progressed { 0 } else { cluster.idle_rounds + 1 };
            if cluster.idle_rounds == IDLE_ROUNDS {
                let stuck =
                    warps.iter().filter_map(|warp| Some((warp.index, warp.diagnose(launch)?)));
                let cause = stuck.min_by_key(|(_, (_, fault))| fault.kind == Kind::Deadlock);
                return Err(cause.expect("a live warp has a path"));
            }
        }
        Ok(())
    }

    /// The faults that show only once every thread has exited.
    fn check_finished(&self) -> Result<(), Located> {
        self.warps.chunks(self.cluster.warps_per_block).try_for_each(check_warpgroups)?;
        let at = |who: Accessor, kind: Kind, detail: &str| {
            Err((who.warp, (who.line, kind.at(who.lane(), detail))))
        };
        let store = self.warps.iter().find_map(|warp| warp.stores.unawaited());
        if let Some(issuer) = self.cluster.mbarriers.unawaited_copy().or(store) {
            return at(issuer, Kind::MissingWait, "the block exited before this copy was awaited");
        }
        if let Some((block, guest)) = self.cluster.stranded_guest() {
            return at(
                guest,
                Kind::MissingWait,
                &format!("block {block} of the cluster may have exited before this"),
            );
        }
        Ok(())
    }
}

fn check_warpgroups(block: &[Warp]) -> Result<(), Located> {
    for group in block.chunks(WARPGROUP) {
        let Some(leader) = group.iter().find(|warp| warp.warpgroup_line != 0) else { continue };
        let agrees = |warp: &Warp| warp.warpgroup_history == leader.warpgroup_history;
        if group.len() < WARPGROUP || !group.iter().all(agrees) {
            let detail =
                "the four warps of a warpgroup did not execute the same warpgroup instructions";
            return Err((leader.index, (leader.warpgroup_line, Kind::TooFewLanes.at(0, detail))));
        }
    }
    let claimed: u32 = block.iter().map(|warp| warp.claimed_registers * LANES as u32).sum();
    // A block can only share out what it was launched with: the same multiple of 8 for each thread.
    let threads = (block.len() * LANES) as u32;
    let pool = REGISTERS_PER_BLOCK / threads / 8 * 8 * threads;
    match block.iter().max_by_key(|warp| warp.claimed_registers).filter(|_| claimed > pool) {
        None => Ok(()),
        Some(warp) => {
            let detail = format!("setmaxnreg claims {claimed} registers of at most {pool}");
            Err((warp.index, (warp.warpgroup_line, Kind::Deadlock.at(0, detail))))
        }
    }
}
