//! Work as data. An [`Expr`] is flattened into a [`Graph`], whose chains of elementwise ops are planned
//! into one kernel each, and run.

mod expr;
mod functions;
mod indexed;
mod kernel;
mod operators;
mod plan;
mod pointwise;
mod reduce;
mod rows;
mod value;

use samebits_core::{Combine, DType, Error, Result};

pub use self::expr::Expr;
use self::kernel::Kernel;
pub use self::pointwise::Pointwise;
use crate::Tensor;

/// How the elements along some axes become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reducer {
    /// Their sum.
    Sum,
    /// Their sum, divided by their number.
    Mean,
    /// The largest.
    Max,
}

impl Reducer {
    fn combine(self) -> Combine {
        if self == Self::Max { Combine::Max } else { Combine::Sum }
    }
}

/// What a node does with its operands. It names no kernel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Op {
    /// The next of the graph's inputs.
    Input,
    /// The bits of an f32, or of an i64.
    Scalar(u64),
    /// Its operand, in the node's type.
    Convert,
    /// A function of operands of one type, which are broadcast.
    Pointwise(Pointwise),
    /// The second operand where the first is true, and the third elsewhere.
    Select,
    /// Over these axes, which are in rising order. Floats give f32.
    Reduce(Reducer, Vec<usize>),
    /// Its operand, stored, in the node's shape.
    Reshape,
    /// The elements of the first operand that the second names along this axis.
    Gather(usize),
    /// The first operand, with the third written or added where the second says along this axis.
    Scatter {
        /// The axis.
        axis: usize,
        /// Whether it is added.
        adds: bool,
    },
}

/// An op, and what it gives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    /// The op.
    pub op: Op,
    /// Earlier nodes, by their index.
    pub operands: Vec<usize>,
    /// The type of its result.
    pub dtype: DType,
    /// The shape of its result.
    pub shape: Vec<usize>,
}

/// Checked ops, each after its operands. The last gives the result.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: Vec<Tensor>,
}

/// The result of each node that has been stored and is still needed.
type Stored = [Option<Tensor>];

impl Graph {
    /// Queues its kernels.
    fn run(&self) -> Result<Tensor> {
        let none = || Error::Type("an expression of numbers alone has no device".into());
        let device = self.inputs.first().ok_or_else(none)?.device();
        let mut inputs = self.inputs.iter().cloned();
        let given = |node: &Node| if node.op == Op::Input { inputs.next() } else { None };
        let mut stored = Vec::from_iter(self.nodes.iter().map(given));
        let tasks = plan::tasks(&self.nodes);
        if let Some(result) = rows::together(device, &self.nodes, &tasks, &stored)? {
            return Ok(result);
        }
        for task in tasks {
            let node = &self.nodes[task.node];
            let operand = |which: usize| result_of(&stored, node.operands[which]);
            let kernel = || Kernel::new(device, &self.nodes, &task.chain, &stored);
            let result = match node.op {
                Op::Reshape => operand(0).reshape(&node.shape),
                Op::Gather(axis) => indexed::gather(operand(0), axis, operand(1), &node.shape),
                Op::Scatter { axis, adds } => {
                    indexed::scatter(operand(0), axis, operand(1), operand(2), adds)
                }
                Op::Reduce(reducer, ref axes) if node.dtype.is_integer() => {
                    reduce::integers(operand(0), reducer, axes, &node.shape)
                }
                Op::Reduce(reducer, ref axes) => {
                    reduce::floats(kernel(), node.operands[0], reducer, axes, &node.shape)
                }
                _ => kernel().store(task.node),
            };
            stored[task.node] = Some(result?);
            task.last_reads.iter().for_each(|&index| stored[index] = None);
        }
        Ok(result_of(&stored, self.nodes.len() - 1).clone())
    }
}

fn result_of(stored: &Stored, node: usize) -> &Tensor {
    stored[node]
        .as_ref()
        .expect("the plan stores a result before it is read, and keeps it until then")
}
