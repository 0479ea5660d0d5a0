//! PTX text to runnable kernels.

mod body;
mod lexer;
mod module;
mod operand;
mod order;
mod symbols;

use std::ops::Range;

pub use module::parse;
pub use operand::Operand;
pub use symbols::{Special, Symbols};

use crate::chip::Chip;
use crate::config::Config;
use crate::machine::{Compute, Effect, Slot};

pub struct Module {
    pub source: String,
    pub kernels: Vec<Kernel>,
    /// The device addresses of its `.global` and `.const` variables.
    pub variables: Vec<u64>,
}

pub enum LoadError {
    Invalid { line: u32, reason: String },
    TooNew,
    OutOfMemory,
}

/// The text of a line, counted from 1, on one line of a report.
pub fn source_line(source: &str, line: u32) -> String {
    let text = source.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
    let mut text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some((cut, _)) = text.char_indices().nth(160) {
        text.replace_range(cut.., "...");
    }
    text
}

/// What a module was written for, and what it will run on.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub sm: u32,
    /// The `a` of `sm_90a`: features of this architecture alone.
    pub specific: bool,
    pub chip: &'a Chip,
    pub config: &'a Config,
}

/// The variables of one state space. Gaps lie between them, so that an overrun hits none.
#[derive(Clone, Default)]
pub struct Regions(pub Vec<Range<u32>>);

impl Regions {
    const GAP: u32 = 16;

    pub fn end(&self) -> u32 {
        self.0.last().map_or(0, |last| last.end)
    }

    /// The sum of the variables' sizes.
    pub fn bytes(&self) -> u32 {
        self.0.iter().map(|region| region.end - region.start).sum()
    }

    /// Where the next variable goes, at `floor` or above.
    pub fn next(&self, floor: u32, alignment: u32) -> u32 {
        (self.end().max(floor) + Self::GAP).next_multiple_of(alignment)
    }

    pub fn add(&mut self, floor: u32, alignment: u32, size: u32) -> u32 {
        let start = self.next(floor, alignment);
        self.0.push(start..start + size);
        start
    }

    #[inline]
    pub fn holds(&self, address: u64, len: u64) -> bool {
        let end = address.saturating_add(len);
        self.0.iter().any(|region| address >= region.start.into() && end <= region.end.into())
    }
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    /// The registers that instructions name; see `Instruction::operands`.
    pub operands: Vec<Use>,
    pub slots: u32,
    pub constants: Vec<(Slot, u32)>,
    pub specials: Vec<(Slot, Special)>,
    pub parameters: Regions,
    pub local: Regions,
    pub static_shared: Regions,
    pub dynamic_shared_start: u32,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub needs_clusters: bool,
    pub required_cluster: Option<[u32; 3]>,
    pub max_cluster_size: Option<u32>,
    pub traits: Traits,
}

/// What the instructions of a kernel do, so that a launch pays only for the checks it needs.
#[derive(Default)]
pub struct Traits {
    pub smallest_shared_write: Option<u32>,
    pub smallest_generic_write: Option<u32>,
    pub has_generic_shared: bool,
    pub has_mbarrier: bool,
    pub has_wgmma: bool,
}

#[derive(Clone, Copy)]
pub struct Use {
    pub slot: Slot,
    pub written: bool,
}

pub struct Instruction {
    pub action: Action,
    /// A predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub line: u32,
    /// Of a warp's diverged paths, the one with the lowest rank runs first.
    pub rank: u32,
    /// Whether paths can meet here.
    pub starts_block: bool,
    pub role: Role,
    /// A range of `Kernel::operands`.
    pub operands: Range<u32>,
}

/// How an instruction bears on accumulators that a `wgmma` is still writing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Ordinary,
    /// A plain `mov`, which ptxas removes.
    Copy { to: Slot, from: Slot },
    /// Does its own checking.
    Wgmma,
}

pub enum Action {
    /// Touches registers only, and cannot fail.
    Compute(Compute),
    Effect(Effect),
    Branch(u32),
    IndexedBranch {
        index: Slot,
        targets: Box<[u32]>,
    },
    Exit,
    Nothing,
}
