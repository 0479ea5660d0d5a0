//! Two things that a scope needs, and that Python code cannot do.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use samebits_core::host::lock;

/// A context manager that sets the context variable `_variable` to what `_entering()` gives, and calls
/// `_left(that, error)` once it has been reset. Ctrl-C strikes only in Python code, so it cannot come
/// between `with` and either change.
#[pyclass(frozen, subclass)]
pub struct Setting(Mutex<Vec<[Py<PyAny>; 2]>>);

#[pymethods]
impl Setting {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self(Mutex::default())
    }

    fn __enter__(this: &Bound<'_, Self>) -> PyResult<()> {
        let value = this.call_method0("_entering")?;
        let token = this.getattr("_variable")?.call_method1("set", (&value,))?;
        lock(&this.get().0).push([value.unbind(), token.unbind()]);
        Ok(())
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, entries, variable) = (this.py(), &this.get().0, this.getattr("_variable")?);
        // Several threads or tasks may be inside at once, and a token resets only in its own context.
        let tokens = Vec::from_iter(lock(entries).iter().map(|[_, token]| token.clone_ref(py)));
        let mut refusal = None;
        let own = tokens.iter().rfind(|token| {
            variable.call_method1("reset", (token,)).map_err(|error| refusal = Some(error)).is_ok()
        });
        let Some(own) = own else { return refusal.map_or(Ok(()), Err) };
        let mut entries = lock(entries);
        let index = entries.iter().rposition(|[_, token]| token.is(own));
        let Some([value, _]) = index.map(|index| entries.remove(index)) else { return Ok(()) };
        drop(entries);
        this.call_method1("_left", (value, error)).map(drop)
    }
}

/// Its `value` is what a function gives. `torch.compile` cannot look inside, so it reads the value as a
/// constant, and checks before each call that it still holds.
#[pyclass(frozen)]
pub struct Live(Py<PyAny>);

#[pymethods]
impl Live {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self(function)
    }

    #[getter]
    fn value(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.0.call0(py)
    }
}
