//! What is decided above autograd for frequent ops, and so is kept out of Python.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyTuple, PyType};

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

/// Tells when a kernel may take tensors past the dispatcher, and nothing misses the ops that it leaves out.
#[pyclass(frozen)]
pub struct Inference {
    plain_types: Vec<Py<PyType>>,
    strided: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    forward_ad: Py<PyAny>,
    /// Each gives a true value while a tracer, a mode or a transform is at work.
    observers: Vec<Py<PyAny>>,
}

#[pymethods]
impl Inference {
    #[new]
    fn new(
        plain_types: Vec<Py<PyType>>,
        strided: Py<PyAny>,
        is_grad_enabled: Py<PyAny>,
        forward_ad: Py<PyAny>,
        observers: Vec<Py<PyAny>>,
    ) -> Self {
        Self { plain_types, strided, is_grad_enabled, forward_ad, observers }
    }

    /// Whether anything but autograd follows the ops that run.
    fn is_observed(&self, py: Python<'_>) -> PyResult<bool> {
        for observer in &self.observers {
            if observer.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.ge(0)
    }

    /// Whether these are ordinary host tensors, numbers or `None`, whose ops nothing follows.
    #[pyo3(signature = (*tensors))]
    fn is_plain(&self, tensors: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let py = tensors.py();
        let has_gradients = self.is_grad_enabled.bind(py).call0()?.is_truthy()?;
        let is_number =
            |it: &Bound<'_, PyAny>| it.is_instance_of::<PyInt>() || it.is_instance_of::<PyFloat>();
        for tensor in tensors.iter().filter(|each| !(each.is_none() || is_number(each))) {
            let has = |name| tensor.getattr(name)?.is_truthy();
            let says = |name| tensor.call_method0(name)?.is_truthy();
            if !self.plain_types.iter().any(|plain| tensor.get_type().is(plain))
                || (has_gradients && has(intern!(py, "requires_grad"))?)
                || !has(intern!(py, "is_cpu"))?
                || !tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
                || has(intern!(py, "is_nested"))?
                || says(intern!(py, "is_neg"))?
                || says(intern!(py, "_is_zerotensor"))?
            {
                return Ok(false);
            }
        }
        Ok(!self.is_observed(py)?)
    }
}

/// The kernel of an op that is made of several. Where nothing follows those, it is one native kernel.
#[pyclass(frozen)]
pub struct Shortcut {
    inference: Py<Inference>,
    is_autocasting: Py<PyAny>,
    whole: Py<PyAny>,
    in_steps: Py<PyAny>,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(
        inference: Py<Inference>,
        is_autocasting: Py<PyAny>,
        whole: Py<PyAny>,
        in_steps: Py<PyAny>,
    ) -> Self {
        Self { inference, is_autocasting, whole, in_steps }
    }

    #[pyo3(signature = (*given, **keywords))]
    fn __call__<'py>(
        &self,
        given: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        // Autocast may cast for a step inside.
        let is_autocasting = self.is_autocasting.bind(py).call0()?.is_truthy()?;
        let is_short = !is_autocasting && self.inference.get().is_plain(given)?;
        if is_short { &self.whole } else { &self.in_steps }.bind(py).call(given, keywords)
    }
}

/// One product of all rows, with the bias added before it is rounded. PyTorch does that for some strides only.
/// `reshaped` is `_unsafe_view`, whose result autograd does not take for a view.
#[pyfunction]
#[pyo3(signature = (reshaped, x, weight, bias=None))]
pub fn linear_in_steps<'py>(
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
