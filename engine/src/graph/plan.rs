//! Decides which nodes of a graph are stored. All others are computed inside the kernels that need them.

use std::collections::BTreeSet;

use samebits_core::MAX_INPUTS;
use samebits_core::formula::PARAMETERS;

use super::{Node, Op};

/// Bounds the time that a kernel takes to compile, and the registers that it needs.
const MOST_MEMBERS: usize = 32;

/// The elementwise nodes that one kernel computes, and the scalars and stored nodes that it reads.
#[derive(Debug, Clone, Default)]
pub(super) struct Chain {
    pub members: BTreeSet<usize>,
    pub leaves: BTreeSet<usize>,
}

/// The storing of one node.
pub(super) struct Task {
    pub node: usize,
    pub chain: Chain,
    /// The nodes that no later task reads.
    pub last_reads: Vec<usize>,
}

struct Planner<'a> {
    nodes: &'a [Node],
    /// The chain of each elementwise node that is not stored.
    pending: Vec<Option<Chain>>,
    tasks: Vec<Task>,
}

/// In the order in which they run.
pub(super) fn tasks(nodes: &[Node]) -> Vec<Task> {
    let mut planner = Planner { nodes, pending: vec![None; nodes.len()], tasks: Vec::new() };
    for (index, node) in nodes.iter().enumerate() {
        match node.op {
            Op::Input | Op::Scalar(_) => {}
            Op::Convert | Op::Pointwise(_) | Op::Select => planner.extend(index),
            // A reduction of floats computes its terms itself.
            Op::Reduce(..) if !node.dtype.is_integer() => {
                planner.add(index, planner.joined(&node.operands));
            }
            Op::Reduce(..) | Op::Reshape | Op::Gather(_) | Op::Scatter { .. } => {
                node.operands.iter().for_each(|&operand| planner.store(operand));
                planner.add(index, planner.joined(&node.operands));
            }
        }
    }
    planner.store(nodes.len() - 1);
    let mut read_later = BTreeSet::from([nodes.len() - 1]);
    for task in planner.tasks.iter_mut().rev() {
        task.last_reads.extend(task.chain.leaves.iter().filter(|&&leaf| read_later.insert(leaf)));
    }
    planner.tasks
}

impl Planner<'_> {
    fn add(&mut self, node: usize, chain: Chain) {
        self.tasks.push(Task { node, chain, last_reads: Vec::new() });
    }

    fn store(&mut self, node: usize) {
        if let Some(chain) = self.pending[node].take() {
            self.add(node, chain);
        } else if matches!(self.nodes[node].op, Op::Scalar(_)) {
            self.add(node, self.joined(&[node]));
        }
    }

    fn joined(&self, operands: &[usize]) -> Chain {
        let mut joined = Chain::default();
        for &operand in operands {
            match &self.pending[operand] {
                Some(Chain { members, leaves }) => {
                    joined.members.extend(members);
                    joined.leaves.extend(leaves);
                }
                None => _ = joined.leaves.insert(operand),
            }
        }
        joined
    }

    /// Adds a node to the chains of its operands. The longest are stored until the rest fit a kernel, as
    /// the operands alone always do.
    fn extend(&mut self, node: usize) {
        let operands = &self.nodes[node].operands;
        let mut chain = self.joined(operands);
        for _ in operands {
            if self.fits(&chain) {
                break;
            }
            let length =
                |&operand: &usize| self.pending[operand].as_ref().map(|it| it.members.len());
            self.store(operands.iter().copied().max_by_key(length).unwrap_or(node));
            chain = self.joined(operands);
        }
        chain.members.insert(node);
        self.pending[node] = Some(chain);
    }

    fn fits(&self, chain: &Chain) -> bool {
        let words = |of_scalars: bool| {
            let leaves = chain.leaves.iter().map(|&leaf| &self.nodes[leaf]);
            let counted = leaves.filter(|leaf| matches!(leaf.op, Op::Scalar(_)) == of_scalars);
            counted.map(|leaf| leaf.dtype.size().div_ceil(4)).sum::<usize>()
        };
        chain.members.len() < MOST_MEMBERS
            && words(false) <= MAX_INPUTS
            && words(true) <= PARAMETERS
    }
}
