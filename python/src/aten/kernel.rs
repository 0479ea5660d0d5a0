//! A kernel as a callable that PyTorch's dispatcher can hold, with no Python frame between the two.

use std::sync::Arc;

use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use samebits_core::ensure;
use samebits_engine::device::Internals;
use samebits_engine::{Accumulate, Error, Result, Tensor, sharing};

use super::call::Call;
use super::torch::{Torch, overwrite};
use super::{OPS, Op};
use crate::device::{Device, is_host, open};
use crate::run::run;

/// Where a scope computes, and how it adds products.
#[pyclass(frozen)]
pub struct Engine {
    device: samebits_engine::Device,
    accumulate: Accumulate,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, device: &Device, accumulate: &str) -> PyResult<Self> {
        run(py, || Ok(Self { device: device.0.clone(), accumulate: accumulate.parse()? }))
    }
}

/// One overload of an op.
#[pyclass(frozen)]
pub struct Kernel {
    op: &'static Op,
    names: Vec<String>,
    defaults: Vec<Py<PyAny>>,
    in_place: bool,
    torch: Arc<Torch>,
    /// Takes the calls that are not for this kernel.
    otherwise: Py<PyAny>,
}

impl Kernel {
    fn call(
        &self,
        device: samebits_engine::Device,
        accumulate: Accumulate,
        given: &Bound<'_, PyTuple>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Call<'_>> {
        let (py, mut values) = (given.py(), Vec::with_capacity(self.names.len()));
        for (index, (name, default)) in self.names.iter().zip(&self.defaults).enumerate() {
            let value = match keywords {
                _ if index < given.len() => Some(given.get_item(index)?),
                Some(keywords) => keywords.get_item(name)?,
                None => None,
            };
            values.push(self.torch.argument(value.as_ref().unwrap_or(default.bind(py)), &device)?);
        }
        let default_type = self.torch.default_type(py)?;
        Ok(Call { op: self.op.name, names: &self.names, values, device, accumulate, default_type })
    }

    fn outcome(&self, call: &Call<'_>) -> Result<Option<Vec<Tensor>>> {
        // Python's operators would take a TypeError for "not implemented", and hide its message.
        (self.op.run)(call).map_err(|error| match error {
            Error::Type(message) => Error::Option(message),
            other => other,
        })
    }

    /// The results in the host's memory. In place there are none, if the one could be copied over `self`.
    fn results(&self, call: &Call<'_>) -> Result<Option<Vec<Tensor>>> {
        let Some(mut results) = self.outcome(call)? else { return Ok(None) };
        if !is_host(&call.device) {
            let host = open("cpu")?;
            results = results
                .iter()
                .map(|result| sharing::moved(result, &host))
                .collect::<Result<_>>()?;
        }
        if !self.in_place {
            return Ok(Some(results));
        }
        let (op, target, result) = (call.op, call.lent("self")?, &results[0]);
        let (own, dtype) = (target.shape(), target.dtype());
        ensure!(
            own == result.shape(),
            Shape,
            "{op}_: the result is {:?}, and the tensor is {own:?}",
            result.shape()
        );
        ensure!(
            !dtype.is_integer(),
            Option,
            "{op}_: a result of {} cannot be written to {dtype}",
            result.dtype()
        );
        let order = sharing::memory_order(target);
        if dtype == result.dtype()
            && let Some(address) = sharing::host_address(&target.permute(&order)?)?
        {
            // SAFETY: PyTorch has given its tensor to be overwritten, and `call` keeps it alive. It is dense
            // in this order, and no slice of it is live.
            unsafe { overwrite(address, &result.permute(&order)?) }?;
            results.clear();
        }
        Ok(Some(results))
    }
}

#[pymethods]
impl Kernel {
    /// `index` is into `kernel_signatures()`, and `arguments` are the overload's names and defaults.
    #[new]
    fn new(
        index: usize,
        arguments: Vec<(String, Py<PyAny>)>,
        in_place: bool,
        torch: Torch,
        otherwise: Py<PyAny>,
    ) -> PyResult<Self> {
        let op = OPS.get(index).ok_or_else(|| PyIndexError::new_err("there is no such kernel"))?;
        let (names, defaults) = arguments.into_iter().unzip();
        let torch = Arc::new(torch);
        Ok(Self { op, names, defaults, in_place, torch, otherwise })
    }

    #[pyo3(signature = (*given, **keywords))]
    fn __call__<'py>(
        &self,
        given: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        let engine = self.torch.scope(py)?.getattr(intern!(py, "engine"))?.cast_into::<Engine>()?;
        let Engine { device, accumulate } = engine.get();
        let device = match is_host(device) && !self.in_place {
            true => device.allocating(self.torch.allocator(sharing::id_of(device))),
            false => device.clone(),
        };
        let results = match self.call(device, *accumulate, given, keywords) {
            Ok(call) => run(py, || self.results(&call))?,
            Err(_) => None,
        };
        let Some(results) = results else { return self.otherwise.bind(py).call(given, keywords) };
        let results = results.iter().map(|result| self.torch.tensor_of(py, result));
        let mut results = results.collect::<PyResult<Vec<_>>>()?;
        match results.len() {
            0 => given.get_item(0),
            1 if self.in_place => {
                given.get_item(0)?.call_method1(intern!(py, "copy_"), (results.remove(0),))
            }
            1 => Ok(results.remove(0)),
            _ => PyTuple::new(py, results).map(Bound::into_any),
        }
    }

    /// For tensors that come as capsules, and results that the caller hands over itself.
    fn compute(
        &self,
        engine: &Engine,
        given: &Bound<'_, PyTuple>,
    ) -> PyResult<Option<Vec<crate::tensor::Tensor>>> {
        let call = self.call(engine.device.clone(), engine.accumulate, given, None)?;
        let results = run(given.py(), || self.outcome(&call))?;
        Ok(results.map(|results| results.into_iter().map(crate::tensor::Tensor).collect()))
    }
}
