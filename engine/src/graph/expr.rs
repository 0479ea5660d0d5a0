//! Expressions: ops whose types and shapes have been checked, and that have not run yet.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use samebits_core::op::{FLOATS, ensure_dtype, product};
use samebits_core::{DType, Error, Result, ensure};

use super::indexed::named_shape;
use super::value::limits;
use super::{Graph, Node, Op, Pointwise, Reducer};
use crate::Tensor;
use crate::tensor::{Layout, byte_size, ensure_axis};

/// Arithmetic on tensors that has not run yet. [`Expr::eval`] runs it, with each chain of elementwise
/// ops as one kernel. The bits are those that the ops would give one by one.
///
/// Operands are broadcast as in PyTorch. Their types must agree, and a number takes the type of the
/// tensors beside it. A mistake is kept in the expression, and is the error of `eval`.
#[derive(Clone)]
#[must_use = "an expression does nothing until `eval`"]
pub struct Expr(Result<Built>);

#[derive(Clone)]
enum Built {
    Float(f64),
    Integer(i64),
    Bool(bool),
    Term(Arc<Term>),
}

struct Term {
    op: Op,
    operands: Vec<Arc<Term>>,
    dtype: DType,
    shape: Vec<usize>,
    input: Option<Tensor>,
}

/// A loop can build a chain that is too deep to drop by recursion.
impl Drop for Term {
    fn drop(&mut self) {
        let mut orphans = std::mem::take(&mut self.operands);
        while let Some(operand) = orphans.pop() {
            orphans.extend(
                Arc::into_inner(operand)
                    .into_iter()
                    .flat_map(|mut term| std::mem::take(&mut term.operands)),
            );
        }
    }
}

fn term(op: Op, operands: Vec<Arc<Term>>, dtype: DType, shape: Vec<usize>) -> Result<Arc<Term>> {
    byte_size(dtype, &shape)?;
    Ok(Arc::new(Term { op, operands, dtype, shape, input: None }))
}

macro_rules! conversions {
    ($($type:ty => |$value:ident| $built:expr,)+) => {$(
        impl From<$type> for Expr {
            fn from($value: $type) -> Self {
                Self($built)
            }
        }
    )+};
}

conversions! {
    f32 => |number| Ok(Built::Float(number.into())),
    f64 => |number| Ok(Built::Float(number)),
    i32 => |number| Ok(Built::Integer(number.into())),
    i64 => |number| Ok(Built::Integer(number)),
    bool => |flag| Ok(Built::Bool(flag)),
    &Expr => |expr| expr.0.clone(),
    &Tensor => |tensor| Expr::from(tensor.clone()).0,
    Tensor => |tensor| Ok(Built::Term(Arc::new(Term {
        op: Op::Input,
        operands: Vec::new(),
        dtype: tensor.dtype(),
        shape: tensor.shape().into(),
        input: Some(tensor),
    }))),
}

impl Built {
    /// A number has the type `beside`, or else the usual one of its kind.
    fn typed(self, op: &str, beside: Option<DType>) -> Result<Arc<Term>> {
        let (usual, float, integer) = match self {
            Self::Term(term) => return Ok(term),
            Self::Float(number) => (DType::F32, number as f32, None),
            Self::Integer(number) => (DType::I64, number as f32, Some(number)),
            Self::Bool(flag) => (DType::Bool, flag.into(), Some(flag.into())),
        };
        let dtype = beside.unwrap_or(usual);
        if !dtype.is_integer() {
            return term(Op::Scalar(float.to_bits().into()), Vec::new(), dtype, Vec::new());
        }
        let ([least, greatest], shown) =
            (limits(dtype), integer.map_or(format!("{float:?}"), |it| it.to_string()));
        let unfit = || {
            Error::Type(format!(
                "{op}: the number {shown} is no {dtype}; convert the tensor with `to`"
            ))
        };
        let integer = integer.filter(|it| (least..=greatest).contains(it)).ok_or_else(unfit)?;
        term(Op::Scalar(integer as u64), Vec::new(), dtype, Vec::new())
    }
}

/// Operands that have one type, on which there is arithmetic.
fn alike(op: &str, operands: Vec<Expr>) -> Result<Vec<Arc<Term>>> {
    let operands = operands.into_iter().map(|operand| operand.0).collect::<Result<Vec<_>>>()?;
    let of_tensor = operands
        .iter()
        .find_map(|it| if let Built::Term(term) = it { Some(term.dtype) } else { None });
    let of_numbers = operands.iter().any(|it| matches!(it, Built::Float(_))).then_some(DType::F32);
    let typed = operands.into_iter().map(|operand| operand.typed(op, of_tensor.or(of_numbers)));
    let terms = typed.collect::<Result<Vec<_>>>()?;
    let dtype = terms[0].dtype;
    ensure_arithmetic(op, dtype)?;
    for other in terms.iter().map(|term| term.dtype) {
        ensure!(
            other == dtype,
            Type,
            "{op}: the operands are {dtype} and {other}; convert one with `to`"
        );
    }
    Ok(terms)
}

fn ensure_arithmetic(op: &str, dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_integer() || FLOATS.contains(&dtype),
        Type,
        "{op}: there is no arithmetic on {dtype}; `cast`, `decode` and `convert` change such types"
    );
    Ok(())
}

/// The shape that they are all broadcast to.
fn common_shape(op: &str, terms: &[Arc<Term>]) -> Result<Vec<usize>> {
    let shapes = Vec::from_iter(terms.iter().map(|term| &term.shape));
    let mut common = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in &shapes {
        for (side, &len) in
            common.iter_mut().rev().zip(shape.iter().rev()).filter(|(_, len)| **len != 1)
        {
            ensure!(
                *side == 1 || *side == len,
                Shape,
                "{op}: {shapes:?} cannot be broadcast together"
            );
            *side = len;
        }
    }
    Ok(common)
}

fn converted(x: Arc<Term>, dtype: DType) -> Result<Arc<Term>> {
    let shape = x.shape.clone();
    if x.dtype == dtype { Ok(x) } else { term(Op::Convert, vec![x], dtype, shape) }
}

fn as_indices(op: &str, indices: Expr) -> Result<Arc<Term>> {
    use DType::{I8, I16, I32, I64, U8};
    let indices = indices.0?.typed(op, None)?;
    ensure_dtype(op, "the index tensor", indices.dtype, &[I64, I32, I16, I8, U8])?;
    converted(indices, I64)
}

impl Expr {
    /// Queues the work on the device of its tensors, and gives the result.
    pub fn eval(&self) -> Result<Tensor> {
        self.graph()?.run()
    }

    /// Each term once, after its operands. Equal views of one buffer are one input.
    fn graph(&self) -> Result<Graph> {
        let root = self.0.clone()?.typed("eval", None)?;
        let (mut graph, mut waiting) = (Graph::default(), vec![&root]);
        let (mut placed, mut inputs) = (FxHashMap::default(), FxHashMap::default());
        while let Some(&next) = waiting.last() {
            let place = |term: &Arc<Term>| placed.get(&Arc::as_ptr(term)).copied();
            if let Some(operand) = next.operands.iter().find(|operand| place(operand).is_none()) {
                waiting.push(operand);
                continue;
            }
            let (operands, new) =
                (next.operands.iter().filter_map(place).collect(), graph.nodes.len());
            let index = next
                .input
                .as_ref()
                .map_or(new, |input| *inputs.entry(input.identity()).or_insert(new));
            if index == new {
                let (op, shape) = (next.op.clone(), next.shape.clone());
                graph.nodes.push(Node { op, operands, dtype: next.dtype, shape });
                graph.inputs.extend(next.input.clone());
            }
            placed.insert(Arc::as_ptr(next), index);
            waiting.pop();
        }
        if let Some((first, others)) = graph.inputs.split_first() {
            ensure!(
                others.iter().all(|other| other.is_on(first.device())),
                WrongDevice,
                "the tensors of an expression belong to different devices; copy them with Tensor::to_device"
            );
        }
        Ok(graph)
    }

    /// The same elements in another shape, as when a reduced axis is to be broadcast again. They are
    /// computed once, however many ops read them.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self::build(|| {
            let x = self.0.clone()?.typed("reshape", None)?;
            let (own, dtype) = (&x.shape, x.dtype);
            ensure!(
                product(own) == product(shape),
                Shape,
                "reshape: {own:?} cannot become {shape:?}"
            );
            term(Op::Reshape, vec![x], dtype, shape.into())
        })
    }

    fn build(term: impl FnOnce() -> Result<Arc<Term>>) -> Self {
        Self(term().map(Built::Term))
    }

    pub(super) fn converted(self, dtype: DType) -> Self {
        Self::build(|| {
            ensure_arithmetic("to", dtype)?;
            converted(alike("to", vec![self])?.remove(0), dtype)
        })
    }

    pub(super) fn selected(self, choices: Vec<Self>) -> Self {
        Self::build(|| {
            let operands =
                [vec![self.0?.typed("select", None)?], alike("select", choices)?].concat();
            ensure_dtype("select", "the condition", operands[0].dtype, &[DType::Bool])?;
            let (dtype, shape) = (operands[1].dtype, common_shape("select", &operands)?);
            term(Op::Select, operands, dtype, shape)
        })
    }

    /// The values under a map that reverses their order and is its own inverse, but for giving +0.
    pub(super) fn reversed(self) -> Self {
        match alike("min", vec![self.clone()]) {
            Ok(terms) if terms[0].dtype.is_integer() => !self,
            Ok(_) => 0.0 - self,
            Err(error) => Self(Err(error)),
        }
    }

    pub(super) fn reduced(self, op: &str, reducer: Reducer, axes: &[usize]) -> Self {
        Self::build(|| {
            let (x, mut sorted) = (alike(op, vec![self])?.remove(0), axes.to_vec());
            sorted.sort_unstable();
            ensure!(sorted.is_sorted_by(|a, b| a < b), Shape, "{op}: {axes:?} names an axis twice");
            for &axis in axes {
                ensure_axis(op, axis, &x.shape)?;
                let has_result = reducer != Reducer::Max || x.shape[axis] > 0;
                ensure!(has_result, Shape, "{op}: axis {axis} of {:?} is empty", x.shape);
            }
            let kept = x.shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
            let (shape, dtype) = (kept.map(|(_, &len)| len).collect(), x.dtype);
            let reduce = Op::Reduce(reducer, sorted);
            match reducer {
                Reducer::Sum if dtype.is_integer() => {
                    term(reduce, vec![converted(x, DType::I64)?], DType::I64, shape)
                }
                Reducer::Max if dtype.is_integer() => term(reduce, vec![x], dtype, shape),
                _ => {
                    ensure_dtype(op, "the input", dtype, FLOATS)?;
                    converted(term(reduce, vec![x], DType::F32, shape)?, dtype)
                }
            }
        })
    }

    pub(super) fn gathered(self, axis: usize, indices: Self) -> Self {
        Self::build(|| {
            let (x, indices) = (self.0?.typed("gather", None)?, as_indices("gather", indices)?);
            let (dtype, shape) = (x.dtype, named_shape("gather", &x.shape, axis, &indices.shape)?);
            term(Op::Gather(axis), vec![x, indices], dtype, shape)
        })
    }

    pub(super) fn scattered(self, axis: usize, [indices, source]: [Self; 2], adds: bool) -> Self {
        Self::build(|| {
            let op = if adds { "scatter_add" } else { "scatter" };
            let (mut both, indices) = (alike(op, vec![self, source])?, as_indices(op, indices)?);
            let (source, x) = (both.remove(1), both.remove(0));
            let named = named_shape(op, &x.shape, axis, &indices.shape)?;
            ensure!(
                Layout::dense(&source.shape).broadcast(&named).is_some(),
                Shape,
                "{op}: the source is {:?}, but the indices name {named:?}",
                source.shape
            );
            let (dtype, shape) = (x.dtype, x.shape.clone());
            let wide = match dtype {
                DType::I64 => DType::I64,
                _ if dtype.is_integer() => DType::I32,
                _ => DType::F32,
            };
            let operands = vec![converted(x, wide)?, indices, converted(source, wide)?];
            converted(term(Op::Scatter { axis, adds }, operands, wide, shape)?, dtype)
        })
    }
}

impl Pointwise {
    /// The function of these operands.
    pub fn of(self, operands: Vec<Expr>) -> Expr {
        Expr::build(|| {
            let (op, arity, given) = (self.name(), self.arity(), operands.len());
            ensure!(given == arity, Option, "{op} takes {arity} operands, not {given}");
            let operands = alike(op, operands)?;
            let (dtype, shape) = (operands[0].dtype, common_shape(op, &operands)?);
            let unfit =
                || Error::Type(format!("there is no {op} of {dtype}; convert it with `to`"));
            let gives = self.gives(dtype).ok_or_else(unfit)?;
            // A comparison rounds a number as the tensor would hold it, so that what was stored is found.
            let as_held = |operand: Arc<Term>| match operand.op {
                Op::Scalar(_) if gives != dtype && dtype.size() == 2 => {
                    term(Op::Convert, vec![operand], dtype, Vec::new())
                }
                _ => Ok(operand),
            };
            term(
                Op::Pointwise(self),
                operands.into_iter().map(as_held).collect::<Result<_>>()?,
                gives,
                shape,
            )
        })
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.clone().and_then(|built| built.typed("", None)) {
            Ok(term) => write!(f, "Expr({} {:?})", term.dtype, term.shape),
            Err(error) => write!(f, "Expr({error})"),
        }
    }
}
