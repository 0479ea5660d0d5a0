//! A warp: its lanes follow paths that split at branches and merge where they meet.

use super::accumulators::Accumulators;
use super::cluster::Cluster;
use super::stores::BulkStores;
use super::{
    Flow, Issue, LANES, Lanes, Launch, Mask, Registers, coordinates, first_lane, lanes_of, mix,
};
use crate::chip::MULTIPROCESSORS;
use crate::fault::{Checked, Fault, Kind};
use crate::pages::POISON;
use crate::ptx::{Action, Special};

/// A path gives way after this many branches, in case it is polling memory.
const BRANCHES_PER_TURN: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    Waiting,
    Gathering,
}

#[derive(Clone, Copy)]
struct Path {
    next: u32,
    lanes: Mask,
    state: State,
}

/// A `cp.async` that its thread has not waited for.
pub struct PendingCopy {
    pub lane: usize,
    pub group: u32,
    pub address: u32,
    pub len: u32,
}

#[derive(Default)]
pub struct Warp {
    pub index: usize,
    /// Its block's rank in the cluster, and its own place in that block.
    pub block: usize,
    pub in_block: usize,
    pub registers: Registers,
    has_registers: bool,
    /// One frame after another, by lane.
    pub local: Vec<u8>,
    pub copies: Vec<PendingCopy>,
    pub committed_copy_groups: Lanes<u32>,
    pub stores: BulkStores,
    pub accumulators: Accumulators,
    /// A hash of the warpgroup-wide instructions executed, and the line of the last.
    pub warpgroup_history: u64,
    pub warpgroup_line: u32,
    pub claimed_registers: u32,
    paths: Vec<Path>,
    branches: u32,
}

impl Warp {
    pub fn start(
        &mut self,
        launch: &Launch,
        cluster: &Cluster,
        index: usize,
        registers: Registers,
    ) {
        let kernel = launch.kernel;
        (self.index, self.registers, self.has_registers) = (index, registers, true);
        (self.block, self.in_block) = (cluster.block_of(index), index % cluster.warps_per_block);
        self.local.clear();
        self.local.resize(LANES * kernel.local.end() as usize, POISON);
        self.copies.clear();
        self.committed_copy_groups = [0; LANES];
        self.stores = BulkStores::default();
        self.accumulators.reset(if kernel.traits.has_wgmma { kernel.slots } else { 0 });
        (self.warpgroup_history, self.warpgroup_line, self.claimed_registers) = (0, 0, 0);
        self.branches = 0;
        self.paths.clear();
        self.add_path(0, cluster.live[index], State::Ready);
        for &(slot, special) in &kernel.specials {
            *self.registers.row_mut(slot) =
                special_values(special, launch, cluster, self.block, self.in_block as u32);
        }
    }

    pub fn take_registers(&mut self) -> Option<Registers> {
        std::mem::take(&mut self.has_registers).then(|| std::mem::take(&mut self.registers))
    }

    /// Notes an instruction that all four warps of the group must execute with these operands.
    pub fn note_warpgroup(&mut self, line: u32, operands: &[u64]) {
        let history = mix(self.warpgroup_history, line.into());
        self.warpgroup_history = operands.iter().copied().fold(history, mix);
        self.warpgroup_line = line;
    }

    fn add_path(&mut self, next: u32, lanes: Mask, state: State) {
        if lanes == 0 {
            return;
        }
        match self.paths.iter_mut().find(|path| path.next == next) {
            Some(path) => *path = Path { next, lanes: path.lanes | lanes, state },
            None => self.paths.push(Path { next, lanes, state }),
        }
    }

    /// Runs until every path has exited or must wait. A fault comes with its line.
    pub fn run(&mut self, launch: &Launch, cluster: &mut Cluster) -> Result<(), (u32, Box<Fault>)> {
        let code = &launch.kernel.code;
        self.paths.iter_mut().for_each(|path| path.state = State::Ready);
        loop {
            let ready =
                self.paths.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
            let Some((index, _)) = ready.min_by_key(|(_, path)| code[path.next as usize].rank)
            else {
                return Ok(());
            };
            let Path { mut next, lanes, .. } = self.paths.swap_remove(index);
            let outcome = self.follow(launch, cluster, &mut next, lanes);
            outcome.map_err(|fault| (code[next as usize].line, fault))?;
        }
    }

    /// Follows one path until it ends, splits, waits or may meet another.
    fn follow(
        &mut self,
        launch: &Launch,
        cluster: &mut Cluster,
        next: &mut u32,
        lanes: Mask,
    ) -> Checked {
        let kernel = launch.kernel;
        let is_alone = self.paths.is_empty();
        loop {
            let instruction = &kernel.code[*next as usize];
            let active = match instruction.guard {
                None => lanes,
                Some((slot, false)) => lanes & self.registers.predicate(slot),
                Some((slot, true)) => lanes & !self.registers.predicate(slot),
            };
            let mut following = *next + 1;
            if active != 0 {
                if kernel.traits.has_wgmma {
                    self.accumulators.observe(kernel, instruction, first_lane(active))?;
                }
                match &instruction.action {
                    Action::Compute(compute) => compute(&mut self.registers, active),
                    Action::Nothing => {}
                    Action::Effect(effect) => {
                        let line = instruction.line;
                        let (at, stopped, state) =
                            match effect(&mut Issue { launch, cluster, warp: self, active, line })?
                            {
                                Flow::Next => (following, 0, State::Ready),
                                Flow::Yield => (following, active, State::Waiting),
                                Flow::Wait(waiting) => (*next, waiting, State::Waiting),
                                Flow::Gather => (*next, active, State::Gathering),
                            };
                        if stopped != 0 {
                            self.add_path(following, lanes & !stopped, State::Ready);
                            self.add_path(at, stopped, state);
                            return Ok(());
                        }
                    }
                    &Action::Branch(target) => {
                        self.branches = (self.branches + 1) % BRANCHES_PER_TURN;
                        let gives_way = self.branches == 0;
                        if gives_way || active != lanes {
                            cluster.progressed |= gives_way;
                            self.add_path(following, lanes & !active, State::Ready);
                            self.add_path(
                                target,
                                active,
                                if gives_way { State::Waiting } else { State::Ready },
                            );
                            return Ok(());
                        }
                        following = target;
                    }
                    Action::IndexedBranch { index, targets } => {
                        self.add_path(following, lanes & !active, State::Ready);
                        return self.branch_by_index(*self.registers.row(*index), targets, active);
                    }
                    Action::Exit => {
                        cluster.live[self.index] &= !active;
                        cluster.progressed = true;
                        self.add_path(following, lanes & !active, State::Ready);
                        return Ok(());
                    }
                }
            }
            *next = following;
            if !is_alone && self.should_reschedule(launch, following) {
                self.add_path(following, lanes, State::Ready);
                return Ok(());
            }
        }
    }

    fn should_reschedule(&self, launch: &Launch, next: u32) -> bool {
        launch.kernel.code[next as usize].starts_block
            || self.paths.iter().any(|path| path.next == next)
    }

    fn branch_by_index(&mut self, indices: Lanes<u32>, targets: &[u32], active: Mask) -> Checked {
        for lane in lanes_of(active) {
            let Some(&target) = targets.get(indices[lane] as usize) else {
                let detail =
                    format!("index {} in a table of {} labels", indices[lane], targets.len());
                return Err(Kind::IllegalOperand.at(lane, detail));
            };
            self.add_path(target, 1 << lane, State::Ready);
        }
        Ok(())
    }

    /// Why this warp is stuck, if it has not exited.
    pub fn diagnose(&self, launch: &Launch) -> Option<(u32, Box<Fault>)> {
        let path = self.paths.iter().max_by_key(|path| path.state == State::Gathering)?;
        let (kind, detail) = match path.state {
            State::Gathering => {
                (Kind::TooFewLanes, format!("only lanes {:#010x} arrive", path.lanes))
            }
            _ => (Kind::Deadlock, "every thread of the block is waiting".into()),
        };
        Some((launch.kernel.code[path.next as usize].line, kind.at(first_lane(path.lanes), detail)))
    }
}

fn special_values(
    special: Special,
    launch: &Launch,
    cluster: &Cluster,
    block: usize,
    warp: u32,
) -> Lanes<u32> {
    fn by_lane(value: impl Fn(u32) -> u32) -> Lanes<u32> {
        std::array::from_fn(|lane| value(lane as u32))
    }
    let first = warp * LANES as u32;
    match special {
        Special::Thread(0) if launch.block[1..] == [1, 1] => by_lane(|lane| first + lane),
        Special::Thread(axis) => by_lane(|lane| coordinates(first + lane, launch.block)[axis]),
        Special::BlockSize(axis) => [launch.block[axis]; LANES],
        Special::Block(axis) => [cluster.block_index(launch, block)[axis]; LANES],
        Special::GridSize(axis) => [launch.grid[axis]; LANES],
        Special::Cluster(axis) => [cluster.index[axis]; LANES],
        Special::Clusters(axis) => [launch.clusters()[axis]; LANES],
        Special::BlockInCluster(axis) => {
            [coordinates(block as u32, launch.cluster_shape())[axis]; LANES]
        }
        Special::ClusterShape(axis) => [launch.cluster_shape()[axis]; LANES],
        Special::Rank => [block as u32; LANES],
        Special::ClusterSize => [launch.cluster_size() as u32; LANES],
        Special::HasClusters => [launch.cluster.is_some().into(); LANES],
        Special::Lane => by_lane(|lane| lane),
        Special::Warp => [warp; LANES],
        Special::LaneMask(included) => by_lane(|lane| {
            let parts = [(1 << lane) - 1, 1 << lane, !1 << lane];
            parts.into_iter().zip(included).map(|(part, included)| part * u32::from(included)).sum()
        }),
        Special::Multiprocessor => [cluster.block_index(launch, block)[0] % MULTIPROCESSORS; LANES],
        Special::Multiprocessors => [MULTIPROCESSORS; LANES],
        Special::DynamicSharedSize => [launch.dynamic_shared; LANES],
    }
}
