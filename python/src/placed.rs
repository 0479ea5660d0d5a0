//! What PyTorch's device `samebits` is made of: memory, and expressions for the ops that round nothing.

use std::sync::Mutex;

use pyo3::prelude::*;
use samebits_core::host::lock;
use samebits_engine::graph::Pointwise;
use samebits_engine::{Error, Result, sharing};

use crate::device::{Device, open};
use crate::run::run;
use crate::tensor::{Tensor, dtype_named};

/// The type's name, the shape, the strides and the offset.
type Window<'a> = (&'a str, Vec<usize>, Vec<usize>, usize);

fn window((dtype, shape, strides, offset): Window<'_>) -> Result<sharing::Window> {
    Ok(sharing::Window { dtype: dtype_named(dtype)?, shape, strides, offset })
}

#[pyclass(frozen)]
pub struct Memory {
    memory: Mutex<sharing::Memory>,
    backend: String,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(device: &Device, bytes: usize) -> Self {
        let memory = Mutex::new(sharing::Memory::new(&device.0, bytes));
        Self { memory, backend: device.0.info().name.clone() }
    }

    // Each opens the device by its name, so that a forked child is refused its parent's GPU.
    fn read(&self, py: Python<'_>, at: Window<'_>) -> PyResult<Tensor> {
        run(py, || {
            open(&self.backend)?;
            lock(&self.memory).read(window(at)?).map(Tensor)
        })
    }

    /// `source` may be on any device.
    fn write(&self, py: Python<'_>, at: Window<'_>, source: Tensor) -> PyResult<()> {
        run(py, || {
            let source = sharing::moved(&source.0, &open(&self.backend)?)?;
            lock(&self.memory).write(window(at)?, &source)
        })
    }
}

#[derive(FromPyObject)]
enum Operand {
    Expr(Expr),
    Tensor(Tensor),
    Bool(bool),
    Integer(i64),
    Float(f64),
}

impl From<Operand> for samebits_engine::Expr {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Expr(expr) => expr.0,
            Operand::Tensor(tensor) => tensor.0.into(),
            Operand::Bool(flag) => flag.into(),
            Operand::Integer(number) => number.into(),
            Operand::Float(number) => number.into(),
        }
    }
}

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Expr(samebits_engine::Expr);

#[pymethods]
impl Expr {
    /// `name` is that of a method of the engine's expressions. With `to`, the operand is converted.
    #[new]
    #[pyo3(signature = (name, *operands, axes = Vec::new(), dtype = ""))]
    fn new(
        py: Python<'_>,
        name: &str,
        operands: Vec<Operand>,
        axes: Vec<usize>,
        dtype: &str,
    ) -> PyResult<Self> {
        let operands = Vec::from_iter(operands.into_iter().map(samebits_engine::Expr::from));
        let built = || {
            Ok::<_, Error>(match (name, &operands[..], &axes[..]) {
                ("to", [x], []) => x.to(dtype_named(dtype)?),
                ("select", [flag, x, otherwise], []) => flag.select(x, otherwise),
                ("sum", [x], axes) => x.sum(axes),
                ("max", [x], axes) => x.max(axes),
                ("min", [x], axes) => x.min(axes),
                ("gather", [x, indices], &[axis]) => x.gather(axis, indices),
                ("scatter", [x, indices, source], &[axis]) => x.scatter(axis, indices, source),
                ("scatter_add", [x, at, source], &[axis]) => x.scatter_add(axis, at, source),
                _ => name.parse::<Pointwise>()?.of(operands),
            })
        };
        built().map(Self).map_err(|error| crate::run::exception(py, &error))
    }

    fn eval(&self, py: Python<'_>) -> PyResult<Tensor> {
        run(py, || self.0.eval().map(Tensor))
    }
}
