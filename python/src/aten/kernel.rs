//! A kernel as a callable that PyTorch's dispatcher can hold, with no Python frame between the two.

use dlpark::ffi::DLDataTypeCode;
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use samebits_core::{ensure, host};
use samebits_engine::{Accumulate, DType, Result, Tensor, sharing};

use super::call::{Argument, Call};
use super::{OPS, Op};
use crate::device::{Device, is_host, open};
use crate::export::Exported;
use crate::import;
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

/// What kernels need of PyTorch. `samebits.torch._exact` fills it in.
#[derive(FromPyObject)]
pub struct Host {
    tensor: Py<PyAny>,
    /// Our name for each `torch.dtype` that has arithmetic here.
    types: Py<PyDict>,
    default_type: Py<PyAny>,
    to_capsule: Py<PyAny>,
    from_capsule: Py<PyAny>,
    /// Gives this thread's scope, which has an `engine`.
    scope: Py<PyAny>,
}

impl Host {
    fn dtype(&self, value: &Bound<'_, PyAny>) -> PyResult<DType> {
        let name = self.types.bind(value.py()).as_any().get_item(value)?;
        crate::tensor::dtype_named(&name.extract::<String>()?)
            .map_err(|error| PyTypeError::new_err(error.to_string()))
    }

    /// It fails for all that is not a number, a list of integers, text, a type, a capsule or a host tensor.
    fn argument(&self, value: &Bound<'_, PyAny>, engine: &Engine) -> PyResult<Argument> {
        let py = value.py();
        let tensor = |capsule: &Bound<'_, PyAny>| {
            let lent = from_dlpack(capsule.as_borrowed(), None, None)?;
            borrowed(lent, engine)
                .map(Argument::Tensor)
                .map_err(|error| crate::run::exception(py, &error))
        };
        match value {
            _ if value.is_none() => Ok(Argument::None),
            _ if value.is_instance_of::<PyFloat>() => value.extract().map(Argument::Float),
            _ if value.is_instance_of::<PyInt>() => value.extract().map(Argument::Integer),
            _ if value.is_instance_of::<PyString>() => value.extract().map(Argument::Text),
            _ if value.is_instance_of::<PyList>() => value.extract().map(Argument::Integers),
            _ if value.is_instance_of::<PyCapsule>() => tensor(value),
            _ if !value.is_instance(self.tensor.bind(py))? => self.dtype(value).map(Argument::Type),
            _ if value.getattr(intern!(py, "is_cpu"))?.is_truthy()?
                && !value.call_method0(intern!(py, "is_neg"))?.is_truthy()? =>
            {
                tensor(&self.to_capsule.bind(py).call1((value,))?)
            }
            _ => Err(PyTypeError::new_err("the tensor is not plain memory of the host")),
        }
    }
}

fn borrowed(lent: ImportedDlpack, engine: &Engine) -> Result<Tensor> {
    let is_bool = lent.validate().is_ok_and(|array| array.dtype().code == DLDataTypeCode::BOOL);
    let tensor = import::view(lent, is_bool.then_some(DType::Bool), &engine.device)?;
    ensure!(
        !matches!(tensor.dtype(), DType::Fp8(_)),
        Type,
        "there is no arithmetic on {}",
        tensor.dtype()
    );
    Ok(tensor)
}

/// One overload of an op.
#[pyclass(frozen)]
pub struct Kernel {
    op: &'static Op,
    names: Vec<String>,
    defaults: Vec<Py<PyAny>>,
    in_place: bool,
    host: Host,
    /// Takes the calls that are not for this kernel.
    otherwise: Py<PyAny>,
}

impl Kernel {
    fn call<'a>(
        &'a self,
        engine: &'a Engine,
        given: &Bound<'_, PyTuple>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Call<'a>> {
        let (py, mut values) = (given.py(), Vec::with_capacity(self.names.len()));
        for (index, (name, default)) in self.names.iter().zip(&self.defaults).enumerate() {
            let value = match keywords {
                _ if index < given.len() => Some(given.get_item(index)?),
                Some(keywords) => keywords.get_item(name)?,
                None => None,
            };
            values.push(self.host.argument(value.as_ref().unwrap_or(default.bind(py)), engine)?);
        }
        let default_type = self.host.dtype(&self.host.default_type.bind(py).call0()?)?;
        let Engine { device, accumulate } = engine;
        Ok(Call {
            op: self.op.name,
            names: &self.names,
            values,
            device,
            accumulate: *accumulate,
            default_type,
        })
    }

    /// The results in the host's memory. In place there are none, if the one could be copied over `self`.
    fn results(&self, call: Call<'_>) -> Result<Option<Vec<Exported>>> {
        let Some(results) = (self.op.run)(&call)? else { return Ok(None) };
        let host = if is_host(call.device) { call.device.clone() } else { open("cpu")? };
        let results = results.into_iter().map(|result| sharing::moved(&result, &host));
        let results = results.collect::<Result<Vec<_>>>()?;
        if self.in_place {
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
                Type,
                "{op}_: a result of {} cannot be written to {dtype}",
                result.dtype()
            );
            if let Some(address) = self.address_for(target, result)? {
                let in_order = result.permute(&sharing::memory_order(result))?;
                let bytes: &[u8] = host::slice(sharing::elements(&in_order)?)?;
                // SAFETY: PyTorch has given its tensor to be overwritten, and `call` keeps it alive. It is
                // dense, and as long as `bytes`, which are a kernel's own. No slice of it is live.
                let target =
                    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes.len()) };
                samebits_backends::cpu::copy_bytes(bytes, target)?;
                return Ok(Some(Vec::new()));
            }
        }
        results.into_iter().map(Exported::permuted).collect::<Result<_>>().map(Some)
    }

    /// Where `target` starts, if `result` is its very bytes.
    fn address_for(&self, target: &Tensor, result: &Tensor) -> Result<Option<usize>> {
        let order = sharing::memory_order(target);
        let is_alike = target.dtype() == result.dtype() && order == sharing::memory_order(result);
        if !is_alike || target.is_empty() {
            return Ok(None);
        }
        sharing::host_address(&target.permute(&order)?)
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
        host: Host,
        otherwise: Py<PyAny>,
    ) -> PyResult<Self> {
        let op = OPS.get(index).ok_or_else(|| PyIndexError::new_err("there is no such kernel"))?;
        let (names, defaults) = arguments.into_iter().unzip();
        Ok(Self { op, names, defaults, in_place, host, otherwise })
    }

    #[pyo3(signature = (*given, **keywords))]
    fn __call__<'py>(
        &self,
        given: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        let engine = self
            .host
            .scope
            .bind(py)
            .call0()?
            .getattr(intern!(py, "engine"))?
            .cast_into::<Engine>()?;
        let results = match self.call(engine.get(), given, keywords) {
            Ok(call) => run(py, || self.results(call))?,
            Err(_) => None,
        };
        let Some(results) = results else { return self.otherwise.bind(py).call(given, keywords) };
        let tensor =
            |result: Exported| self.host.from_capsule.bind(py).call1((result.capsule(py)?,));
        let mut results = results.into_iter().map(tensor).collect::<PyResult<Vec<_>>>()?;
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
        let call = self.call(engine, given, None)?;
        let results = run(given.py(), || (self.op.run)(&call))?;
        Ok(results.map(|results| results.into_iter().map(crate::tensor::Tensor).collect()))
    }
}
