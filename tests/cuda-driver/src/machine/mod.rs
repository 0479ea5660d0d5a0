//! Runs a launch: one cluster after another, and within a cluster one warp at a time.

mod accumulators;
mod address;
mod barriers;
mod clocks;
mod cluster;
mod mbarrier;
mod registers;
mod shared;
mod stores;
mod traffic;
mod warp;

use std::sync::Mutex;

pub use address::{Address, Space, address_in_block};
pub use barriers::BARRIERS;
pub use registers::{
    ALL_LANES, LANES, Lanes, Mask, Registers, Results, Slot, Value, first_lane, lanes_of,
    mask_where,
};
pub use shared::{Access, Accessor};
pub use warp::PendingCopy;

use crate::fault::{Checked, Fault, Kind};
use crate::footprint::Footprint;
use crate::memory::{Memory, Snapshot, lock};
use crate::ptx::{Kernel, source_line};
use cluster::{Cluster, Runner};
use registers::spread;
use warp::Warp;

pub type Compute = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;
pub type Effect = Box<dyn Fn(&mut Issue) -> Checked<Flow> + Send + Sync>;

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub grid: [u32; 3],
    /// If set, only the clusters of this many blocks at each end of the grid's first axis run.
    pub grid_ends: Option<u32>,
    pub block: [u32; 3],
    /// In blocks, if the launch has clusters.
    pub cluster: Option<[u32; 3]>,
    pub dynamic_shared: u32,
    /// Laid out as `Kernel::parameters` says.
    pub parameters: &'a [u8],
    pub memory: &'a Memory,
    pub allocations: Snapshot,
    pub is_logged: bool,
}

/// One instruction being executed by some lanes of one warp.
pub struct Issue<'a> {
    pub launch: &'a Launch<'a>,
    pub cluster: &'a mut Cluster,
    pub warp: &'a mut Warp,
    pub active: Mask,
    pub line: u32,
}

/// What the active lanes do after an instruction.
pub enum Flow {
    Next,
    /// Go on, but let others run first: a poll has failed.
    Yield,
    /// These lanes wait at a barrier, and will try the instruction again.
    Wait(Mask),
    /// All wait for more lanes of their warp to reach this instruction.
    Gather,
}

/// Instructions executed, counted once for each warp, and bytes of global memory.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub wgmma: u64,
    pub mma: u64,
    pub mma_block_scale: u64,
    pub cvt_fp8: u64,
    /// The distinct bytes that each block loads, summed over the blocks.
    pub read: u64,
    /// All bytes that loads and copies fetch.
    pub loaded: u64,
    pub multicast: u64,
    pub bulk_store: u64,
}

/// A fault and its place.
pub struct Report {
    fault: Box<Fault>,
    block: [u32; 3],
    warp: usize,
    line: u32,
}

impl Report {
    pub fn kind(&self) -> Kind {
        self.fault.kind
    }

    pub fn describe(&self, launch: &Launch, source: &str) -> String {
        let Self { fault, block, warp, line } = self;
        let thread = coordinates((warp * LANES + fault.lane) as u32, launch.block);
        let (kind, name, text) =
            (fault.kind.name(), &launch.kernel.name, source_line(source, *line));
        let place = format!("kernel {name}, block {block:?}, thread {thread:?}, PTX line {line}");
        format!("{kind} in {place} `{text}`: {}", fault.detail)
    }
}

fn coordinates(index: u32, [width, height, _]: [u32; 3]) -> [u32; 3] {
    [index % width, index / width % height, index / (width * height)]
}

/// One step of a hash.
pub fn mix(state: u64, value: u64) -> u64 {
    (state.rotate_left(23) ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Issue<'_> {
    /// The lanes of this warp that have not exited.
    pub fn live(&self) -> Mask {
        self.cluster.live[self.warp.index]
    }

    pub fn accessor(&self, lanes: Mask) -> Accessor {
        Accessor { warp: self.warp.index, lanes, line: self.line }
    }

    /// `Cluster::access` in this warp's own block.
    #[inline]
    pub fn shared(
        &mut self,
        lanes: Mask,
        access: Access,
        address: u64,
        len: u32,
    ) -> Checked<&mut [u8]> {
        self.cluster.access(self.warp.block, self.accessor(lanes), access, address, len)
    }

    /// For instructions that need all 32 lanes: whether they are here yet.
    pub fn has_whole_warp(&self) -> Checked<bool> {
        if self.live() != ALL_LANES {
            let detail =
                format!("all 32 lanes must take part, but only {:#010x} are alive", self.live());
            return Err(Kind::TooFewLanes.at(first_lane(self.active), detail));
        }
        Ok(self.active == ALL_LANES)
    }
}

impl Launch<'_> {
    fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    fn cluster_shape(&self) -> [u32; 3] {
        self.cluster.unwrap_or([1; 3])
    }

    fn cluster_size(&self) -> usize {
        self.cluster_shape().iter().product::<u32>() as usize
    }

    /// The grid, in clusters.
    fn clusters(&self) -> [u32; 3] {
        [0, 1, 2].map(|axis| self.grid[axis] / self.cluster_shape()[axis])
    }

    pub fn run(&self) -> (Counts, Footprint, Result<(), Report>) {
        // Most launches are so short that fresh buffers would cost more than the work.
        static IDLE: Mutex<Vec<Runner>> = Mutex::new(Vec::new());
        let mut runner = lock(&IDLE).pop().unwrap_or_default();
        runner.prepare(self);
        let [width, height, depth] = self.clusters();
        let rows = (0..depth).flat_map(|z| (0..height).map(move |y| (y, z)));
        let head = self
            .grid_ends
            .map_or(width, |blocks| blocks.div_ceil(self.cluster_shape()[0]).min(width));
        let columns = (0..head).chain(head.max(width - head)..width);
        let mut clusters = rows.flat_map(|(y, z)| columns.clone().map(move |x| [x, y, z]));
        let outcome = clusters.try_for_each(|cluster| runner.run(self, cluster));
        let (counts, footprint) = runner.finish();
        lock(&IDLE).push(runner);
        (counts, footprint, outcome)
    }
}
