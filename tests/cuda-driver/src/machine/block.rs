//! A thread block: what its warps share, and the scheduler that takes them in turn.

use super::barriers::Barriers;
use super::clocks::Clocks;
use super::mbarrier::Mbarriers;
use super::shared::Shared;
use super::traffic::Traffic;
use super::warp::Warp;
use super::{ALL_LANES, Counts, LANES, Launch, Mask, Registers, Report};
use crate::chip::REGISTERS_PER_BLOCK;
use crate::fault::{Fault, Kind};
use crate::footprint::Footprint;

/// Polling for this many rounds while nothing else happens is a deadlock.
const IDLE_ROUNDS: u32 = 1000;
const WARPGROUP: usize = 4;

#[derive(Default)]
pub struct Block {
    pub index: [u32; 3],
    /// For each warp, the lanes that have not exited.
    pub live: Vec<Mask>,
    pub shared: Shared,
    pub clocks: Clocks,
    pub barriers: Barriers,
    pub mbarriers: Mbarriers,
    pub counts: Counts,
    pub traffic: Traffic,
    /// Set by anything that could end another warp's wait.
    pub progressed: bool,
    /// Time passes only while nothing else happens.
    idle_rounds: u32,
}

impl Block {
    /// `%clock_hi`. A kernel that bounds its waits gives up long before a deadlock is reported.
    pub fn coarse_clock(&self) -> u32 {
        self.idle_rounds / (IDLE_ROUNDS / 20)
    }
}

#[derive(Default)]
pub struct Runner {
    block: Block,
    warps: Vec<Warp>,
    /// Register files that hold this launch's constants. A warp takes one when it first runs, so
    /// warps that never wait all use the same, which stays in the cache.
    ready: Vec<Registers>,
    stale: Vec<Registers>,
}

impl Runner {
    pub fn prepare(&mut self, launch: &Launch) {
        let warps = launch.threads().div_ceil(LANES);
        self.stale.extend(self.warps.iter_mut().filter_map(Warp::take_registers));
        self.stale.append(&mut self.ready);
        self.warps.resize_with(warps, Warp::default);
        self.block.counts = Counts::default();
        self.block.traffic.prepare(launch.is_logged.into());
        self.block.shared.prepare(launch, warps);
        self.block.clocks.prepare(&launch.kernel.traits, warps, !self.block.shared.is_empty());
    }

    pub fn finish(&mut self) -> (Counts, Footprint) {
        let Block { traffic, counts, .. } = &mut self.block;
        traffic.count(counts);
        (*counts, traffic.take_footprint())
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
        let Self { block, warps, ready, stale } = self;
        block.traffic.count(&mut block.counts);
        block.index = index;
        block.live.clear();
        let lanes_from = |first| ALL_LANES >> LANES.saturating_sub(launch.threads() - first);
        block.live.extend((0..launch.threads()).step_by(LANES).map(lanes_from));
        block.shared.reset();
        block.clocks.reset();
        block.barriers.reset(warps.len());
        block.mbarriers.reset();

        let report = |warp, (line, fault)| Report { fault, block: index, warp, line };
        block.idle_rounds = 0;
        let mut is_first_round = true;
        while block.live.iter().any(|&lanes| lanes != 0) {
            block.progressed = false;
            for (number, warp) in warps.iter_mut().enumerate() {
                if is_first_round {
                    warp.start(launch, block, number, Self::registers(ready, stale, launch));
                }
                warp.run(launch, block).map_err(|fault| report(number, fault))?;
                if block.live[number] == 0 {
                    ready.extend(warp.take_registers());
                }
            }
            is_first_round = false;
            block.idle_rounds = if block.progressed { 0 } else { block.idle_rounds + 1 };
            if block.idle_rounds == IDLE_ROUNDS {
                let stuck =
                    warps.iter().filter_map(|warp| Some((warp.index, warp.diagnose(launch)?)));
                let cause = stuck.min_by_key(|(_, (_, fault))| fault.kind == Kind::Deadlock);
                let (warp, fault) = cause.expect("a live warp has a path");
                return Err(report(warp, fault));
            }
        }
        self.check_finished().map_or(Ok(()), |(warp, fault)| Err(report(warp, fault)))
    }

    /// The faults that show only once every thread has exited.
    fn check_finished(&self) -> Option<(usize, (u32, Box<Fault>))> {
        for group in self.warps.chunks(WARPGROUP) {
            let Some(leader) = group.iter().find(|warp| warp.warpgroup_line != 0) else { continue };
            let agrees = |warp: &Warp| warp.warpgroup_history == leader.warpgroup_history;
            if group.len() < WARPGROUP || !group.iter().all(agrees) {
                let detail =
                    "the four warps of a warpgroup did not execute the same warpgroup instructions";
                return Some((
                    leader.index,
                    (leader.warpgroup_line, Kind::TooFewLanes.at(0, detail)),
                ));
            }
        }
        let claimed: u32 =
            self.warps.iter().map(|warp| warp.claimed_registers * LANES as u32).sum();
        // A block can only share out what it was launched with: the same multiple of 8 for each thread.
        let threads = (self.warps.len() * LANES) as u32;
        let pool = REGISTERS_PER_BLOCK / threads / 8 * 8 * threads;
        if claimed > pool {
            let warp = self.warps.iter().max_by_key(|warp| warp.claimed_registers)?;
            let detail = format!("setmaxnreg claims {claimed} registers of at most {pool}");
            return Some((warp.index, (warp.warpgroup_line, Kind::Deadlock.at(0, detail))));
        }
        let issuer = self.block.mbarriers.unawaited_copy()?;
        let fault =
            Kind::MissingWait.at(issuer.lane(), "the block exited before this copy was awaited");
        Some((issuer.warp, (issuer.line, fault)))
    }
}
