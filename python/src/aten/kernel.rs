//! A kernel as a callable that PyTorch's dispatcher can hold, with no Python frame between the two.

use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use rustc_hash::FxHashMap;
use samebits_backends::cpu::Cpu;
use samebits_backends::float_mode;
use samebits_core::ensure;
use samebits_core::host::lock;
use samebits_engine::device::Internals;
use samebits_engine::{Accumulate, Error, Result, Tensor, sharing};

use super::call::{Argument, Call};
use super::replay::Recording;
use super::torch::{Given, Torch, overwrite};
use super::{OPS, Op};
use crate::device::{Device, is_host, open};
use crate::run::run;

/// A kernel forgets its recordings when it has so many.
const MOST_RECORDINGS: usize = 512;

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
    /// The name and the default of each argument.
    defaults: Vec<(Py<PyString>, Py<PyAny>)>,
    in_place: bool,
    torch: Torch,
    /// By [`Given::key`], with `None` for calls that have none. It is locked only under Python's lock.
    recordings: Mutex<FxHashMap<Vec<u64>, Option<Arc<Recording>>>>,
    /// Takes the calls that are not for this kernel.
    otherwise: Py<PyAny>,
}

impl Kernel {
    fn given(
        &self,
        arguments: &Bound<'_, PyTuple>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Given> {
        let (py, mut given) = (arguments.py(), Given::with_room(self.names.len()));
        for (index, (name, default)) in self.defaults.iter().enumerate() {
            let value = match keywords {
                _ if index < arguments.len() => Some(arguments.get_item(index)?),
                Some(keywords) => keywords.get_item(name)?,
                None => None,
            };
            self.torch.add_argument(value.as_ref().unwrap_or(default.bind(py)), &mut given)?;
        }
        Ok(given)
    }

    fn call(&self, py: Python<'_>, engine: Engine, values: Vec<Argument>) -> PyResult<Call<'_>> {
        let (Engine { device, accumulate }, default_type) =
            (engine, self.torch.dtype(&self.torch.default_type(py)?)?);
        Ok(Call { op: self.op.name, names: &self.names, values, device, accumulate, default_type })
    }

    /// On the tensors themselves.
    fn real_call(&self, py: Python<'_>, engine: &Engine, given: Given) -> PyResult<Call<'_>> {
        let views = given.tensors.iter().map(|tensor| tensor.view(py, &self.torch, &engine.device));
        let views = views.collect::<PyResult<_>>()?;
        let engine = Engine { device: engine.device.clone(), ..*engine };
        self.call(py, engine, given.with_tensors(views))
    }

    fn recording(
        &self,
        py: Python<'_>,
        accumulate: Accumulate,
        given: &mut Given,
    ) -> PyResult<Option<Arc<Recording>>> {
        given.key.extend([key_of(accumulate), self.torch.default_type(py)?.as_ptr() as u64]);
        if let Some(known) = lock(&self.recordings).get(&given.key) {
            return Ok(known.clone());
        }
        let recording =
            Recording::of(py, &self.torch, &given.tensors, self.in_place, |device, tensors| {
                let call = self
                    .call(py, Engine { device, accumulate }, given.with_tensors(tensors))
                    .ok()?;
                float_mode::with_default(|| (self.op.run)(&call)).ok()?
            });
        let recording = recording.map(Arc::new);
        if recording.as_deref().is_none_or(Recording::is_worth_keeping) {
            let mut recordings = lock(&self.recordings);
            let forgotten =
                (recordings.len() >= MOST_RECORDINGS).then(|| std::mem::take(&mut *recordings));
            recordings.insert(given.key.clone(), recording.clone());
            drop((recordings, forgotten));
        }
        Ok(recording)
    }

    /// `None` for a call that is not for this kernel.
    fn tensors<'py>(
        &self,
        py: Python<'py>,
        mut given: Given,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let engine = self.torch.scope(py)?.getattr(intern!(py, "engine"))?.cast_into::<Engine>()?;
        let engine @ Engine { device, accumulate } = engine.get();
        if let Some(cpu) = device.backend_as::<Cpu>()
            && let Some(recording) = self.recording(py, *accumulate, &mut given)?
            && recording.suits(&given.tensors)
        {
            return recording.run(py, (device, cpu), &given.tensors).map(Some);
        }
        let Ok(call) = self.real_call(py, engine, given) else { return Ok(None) };
        let Some(results) = run(py, || self.results(&call))? else { return Ok(None) };
        results
            .iter()
            .map(|result| self.torch.tensor_of(py, result))
            .collect::<PyResult<_>>()
            .map(Some)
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
        py: Python<'_>,
        index: usize,
        arguments: Vec<(Py<PyString>, Py<PyAny>)>,
        in_place: bool,
        torch: Torch,
        otherwise: Py<PyAny>,
    ) -> PyResult<Self> {
        let op = OPS.get(index).ok_or_else(|| PyIndexError::new_err("there is no such kernel"))?;
        let names = arguments.iter().map(|(name, _)| name.extract(py)).collect::<PyResult<_>>()?;
        Ok(Self {
            op,
            names,
            defaults: arguments,
            in_place,
            torch,
            recordings: Mutex::default(),
            otherwise,
        })
    }

    #[pyo3(signature = (*given, **keywords))]
    fn __call__<'py>(
        &self,
        given: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        let results =
            self.given(given, keywords).map_or(Ok(None), |given| self.tensors(py, given))?;
        let Some(mut results) = results else {
            return self.otherwise.bind(py).call(given, keywords);
        };
        match results.len() {
            0 => given.get_item(0),
            1 if self.in_place => {
                given.get_item(0)?.call_method1(intern!(py, "copy_"), (results.remove(0),))
            }
            1 => Ok(results.remove(0)),
            _ => PyTuple::new(py, results).map(Bound::into_any),
        }
    }

    /// For tensors that come as capsules or as the engine's, and results that the caller hands over itself.
    fn compute(
        &self,
        engine: &Engine,
        given: &Bound<'_, PyTuple>,
    ) -> PyResult<Option<Vec<crate::tensor::Tensor>>> {
        let call = self.real_call(given.py(), engine, self.given(given, None)?)?;
        let results = run(given.py(), || self.outcome(&call))?;
        Ok(results.map(|results| results.into_iter().map(crate::tensor::Tensor).collect()))
    }
}

/// A word that differs between any two profiles.
fn key_of(accumulate: Accumulate) -> u64 {
    let Accumulate::Rule(rule) = accumulate else {
        return Accumulate::ALL.iter().take_while(|&&named| named != accumulate).count() as u64;
    };
    let fields = [rule.block as u32, rule.aligned_bits, rule.result_bits, rule.rounding as u32];
    fields.into_iter().fold(0, |key, field| key << 16 | u64::from(field))
}
