//! PyTorch's tensors, in and out. Results lie in memory that PyTorch has allocated, since only that can be
//! resized.

use std::any::Any;
use std::sync::Arc;

use dlpark::ffi::DLDataTypeCode;
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyFloat, PyInt, PyList, PyString};
use samebits_core::host::{self, Granted};
use samebits_core::op::product;
use samebits_core::{Buffer, DeviceId, ensure};
use samebits_engine::device::Allocator;
use samebits_engine::{DType, Device, Error, Result, Tensor, sharing};

use super::call::Argument;
use crate::import;
use crate::run::{exception, run};
use crate::tensor::dtype_named;

/// A smaller result is copied, which is quicker than taking Python's lock in the middle of a kernel.
const GRANTED_FROM_BYTES: usize = 64 << 10;

/// What kernels need of PyTorch. `samebits.torch._exact` fills it in.
#[derive(FromPyObject)]
pub struct Torch {
    tensor: Py<PyAny>,
    /// Our name for each `torch.dtype` that has arithmetic here.
    names: Py<PyDict>,
    /// For each of those names, `empty_strided` of that type on the host.
    empty: Py<PyDict>,
    default_type: Py<PyAny>,
    to_capsule: Py<PyAny>,
    /// Gives this thread's scope, which has an `engine`.
    scope: Py<PyAny>,
}

/// A new tensor, which nothing else has seen.
struct Fresh {
    tensor: Py<PyAny>,
    dtype: DType,
    shape: Vec<usize>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Fresh {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the tensor keeps these bytes alive, and Python gets it only once the kernel is done.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl AsMut<[u8]> for Fresh {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is the only way to them.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}

impl Granted for Fresh {}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().map(|&len| len.max(1)).product()).collect()
}

impl Torch {
    pub fn scope<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.scope.bind(py).call0()
    }

    pub fn default_type(&self, py: Python<'_>) -> PyResult<DType> {
        self.dtype(&self.default_type.bind(py).call0()?)
    }

    fn dtype(&self, value: &Bound<'_, PyAny>) -> PyResult<DType> {
        let name = self.names.bind(value.py()).as_any().get_item(value)?;
        dtype_named(name.extract()?).map_err(|error| exception(value.py(), &error))
    }

    /// It fails for all that is not a number, a list of integers, text, a type, a capsule or a host tensor.
    pub fn argument(&self, value: &Bound<'_, PyAny>, device: &Device) -> PyResult<Argument> {
        let py = value.py();
        let tensor = |capsule: &Bound<'_, PyAny>| {
            let lent = from_dlpack(capsule.as_borrowed(), None, None)?;
            borrowed(lent, device).map(Argument::Tensor).map_err(|error| exception(py, &error))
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

    /// `strides` must leave no gaps.
    fn fresh(
        &self,
        py: Python<'_>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> PyResult<Fresh> {
        let tensor =
            self.empty.bind(py).as_any().get_item(dtype.to_string())?.call1((shape, strides))?;
        let (address, len) = (
            tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            product(shape) * dtype.size(),
        );
        if address == 0 && len > 0 {
            return Err(PyTypeError::new_err("PyTorch has made a tensor without memory"));
        }
        Ok(Fresh { tensor: tensor.unbind(), dtype, shape: shape.into(), address, len })
    }

    /// For the device with this identity.
    pub fn allocator(self: &Arc<Self>, device: DeviceId) -> Arc<Allocator> {
        let torch = Arc::clone(self);
        Arc::new(move |dtype, shape| {
            let len = product(shape) * dtype.size();
            (len >= GRANTED_FROM_BYTES).then(|| {
                host::ensure_available(len)?;
                let fresh = Python::attach(|py| {
                    torch
                        .fresh(py, dtype, shape, &row_major(shape))
                        .map_err(|error| error.to_string())
                });
                Ok(Buffer::new(
                    device,
                    len,
                    Box::new(fresh.map_err(Error::OutOfMemory)?) as Box<dyn Granted>,
                ))
            })
        })
    }

    /// A result on the host, with its order in memory.
    pub fn tensor_of<'py>(&self, py: Python<'py>, result: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let (order, shape) = (sharing::memory_order(result), result.shape());
        let in_order = result.permute(&order).map_err(|error| exception(py, &error))?;
        let steps = row_major(in_order.shape());
        let strides = Vec::from_iter(sharing::inverse(&order).into_iter().map(|axis| steps[axis]));
        let granted =
            sharing::whole_buffer(&in_order).and_then(Buffer::storage_as::<Box<dyn Granted>>);
        let own = granted.and_then(|granted| (&**granted as &dyn Any).downcast_ref::<Fresh>());
        match own.filter(|own| own.dtype == result.dtype()) {
            Some(own) if own.shape == shape && order.is_sorted() => Ok(own.tensor.bind(py).clone()),
            Some(own) => {
                own.tensor.bind(py).call_method1(intern!(py, "as_strided_"), (shape, strides))
            }
            None => {
                let fresh = self.fresh(py, result.dtype(), shape, &strides)?;
                // SAFETY: the tensor is new, and dense in this order.
                let write = || unsafe { overwrite(fresh.address, &in_order) };
                match fresh.len < GRANTED_FROM_BYTES {
                    true => write().map_err(|error| exception(py, &error))?,
                    false => run(py, write)?,
                }
                Ok(fresh.tensor.into_bound(py))
            }
        }
    }
}

/// Copies the elements of a tensor on the host, in row-major order.
///
/// # Safety
/// `address` must have room for them, and nothing else may read or write there meanwhile.
pub unsafe fn overwrite(address: usize, values: &Tensor) -> Result<()> {
    if values.is_empty() {
        return Ok(());
    }
    let bytes: &[u8] = host::slice(sharing::elements(values)?)?;
    // SAFETY: the caller vouches for the memory.
    let target = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes.len()) };
    samebits_backends::cpu::copy_bytes(bytes, target)
}

fn borrowed(lent: ImportedDlpack, device: &Device) -> Result<Tensor> {
    let is_bool = lent.validate().is_ok_and(|array| array.dtype().code == DLDataTypeCode::BOOL);
    let tensor = import::view(lent, is_bool.then_some(DType::Bool), device)?;
    ensure!(
        !matches!(tensor.dtype(), DType::Fp8(_)),
        Type,
        "there is no arithmetic on {}",
        tensor.dtype()
    );
    Ok(tensor)
}
