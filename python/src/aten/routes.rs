//! What is decided above autograd for frequent ops, and so is kept out of Python.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// A kernel that takes the dispatcher's keys first. While `condition()` holds it calls `then` without
/// them. Otherwise it calls `onward`: with all but its own `key`, or without them if it is given none.
#[pyclass(frozen)]
pub struct Switch {
    condition: Py<PyAny>,
    then: Py<PyAny>,
    onward: Py<PyAny>,
    key: Option<Py<PyAny>>,
}

#[pymethods]
impl Switch {
    #[new]
    fn new(
        condition: Py<PyAny>,
        then: Py<PyAny>,
        onward: Py<PyAny>,
        key: Option<Py<PyAny>>,
    ) -> Self {
        Self { condition, then, onward, key }
    }

    #[pyo3(signature = (keys, *given, **keywords))]
    fn __call__<'py>(
        &self,
        keys: &Bound<'py, PyAny>,
        given: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        if self.condition.bind(py).call0()?.is_truthy()? {
            return self.then.bind(py).call(given, keywords);
        }
        let Some(key) = &self.key else { return self.onward.bind(py).call(given, keywords) };
        let rest = keys.call_method1(intern!(py, "remove"), (key,))?;
        let arguments = Vec::from_iter([rest].into_iter().chain(given));
        self.onward.bind(py).call(PyTuple::new(py, arguments)?, keywords)
    }
}

/// One product of all rows, with the bias added before it is rounded. PyTorch does that for some strides only.
/// `reshaped` is `_unsafe_view`, whose result autograd does not take for a view.
#[pyfunction]
#[pyo3(signature = (reshaped, x, weight, bias=None))]
pub fn linear<'py>(
    reshaped: &Bound<'py, PyAny>,
    x: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    bias: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = x.py();
    let rank = |tensor: &Bound<'py, PyAny>| tensor.getattr(intern!(py, "ndim"))?.extract::<usize>();
    let (turned, mut shape) = (
        weight.call_method0(intern!(py, "t"))?,
        x.getattr(intern!(py, "shape"))?.extract::<Vec<usize>>()?,
    );
    let (Some(width), 2, 0 | 1) = (shape.pop(), rank(weight)?, bias.map_or(Ok(0), rank)?) else {
        let product = x.call_method1(intern!(py, "matmul"), (turned,))?;
        return bias.map_or(Ok(product.clone()), |bias| product.add(bias));
    };
    let rows = x.call_method1(intern!(py, "reshape"), (shape.iter().product::<usize>(), width))?;
    shape.push(weight.call_method1(intern!(py, "size"), (0,))?.extract()?);
    let y = match bias {
        Some(bias) => bias.call_method1(intern!(py, "addmm"), (rows, turned))?,
        None => rows.call_method1(intern!(py, "mm"), (turned,))?,
    };
    reshaped.call1((y, shape))
}
