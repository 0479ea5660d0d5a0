//! PyTorch's tensors, in and out. Results lie in memory that PyTorch has allocated, since only that can be
//! resized.

use dlpark::ffi::{DLDataTypeCode, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::tensor::TensorRef;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use samebits_core::host::{self, Granted, LentBytes};
use samebits_core::{Buffer, DeviceId};
use samebits_engine::{DType, Device, Result, Tensor, sharing};

use super::call::Argument;
use super::recorder::Number;
use crate::import::{self, Array};
use crate::run::{exception, run_for};
use crate::tensor::dtype_named;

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
    has_exchange_api: bool,
    /// Gives this thread's scope, which has an `engine`.
    scope: Py<PyAny>,
}

/// A tensor among the arguments, or a capsule of one.
pub struct Lent {
    object: Py<PyAny>,
    pub address: usize,
}

/// The host's memory, which something else keeps alive.
struct Bytes {
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: whoever made it has vouched for these bytes.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl AsMut<[u8]> for Bytes {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Only a granted one is written, and nothing else reaches its bytes meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}

impl Granted for Bytes {}

impl Bytes {
    fn into_buffer(self, device: DeviceId, is_written: bool) -> Buffer {
        // No bytes need no memory, only an address that is aligned.
        let this = if self.len == 0 { Self { address: align_of::<u64>(), len: 0 } } else { self };
        match is_written {
            true => Buffer::new(device, this.len, Box::new(this) as Box<dyn Granted>),
            false => Buffer::lent(device, this.len, Box::new(this) as LentBytes),
        }
    }
}

impl Lent {
    /// Also adds all but its address and its values to `key`.
    fn new(object: &Bound<'_, PyAny>, array: TensorRef<'_>, key: &mut Vec<u64>) -> Option<Self> {
        let (address, dtype) =
            (array.data_ptr() as usize + array.byte_offset() as usize, array.dtype());
        let kind = [
            dtype.code.0,
            dtype.bits,
            dtype.lanes as u8,
            u8::from(address == 0),
            address as u8 % 8,
        ];
        let kind = kind.into_iter().fold(0, |word, byte| word << 8 | u64::from(byte));
        key.extend([0, kind, array.shape().len() as u64]);
        key.extend(
            array.shape().iter().chain(array.strides().unwrap_or_default()).map(|&it| it as u64),
        );
        (array.device().device_type == DLDeviceType::CPU)
            .then(|| Self { object: object.clone().unbind(), address })
    }

    fn array(&self, py: Python<'_>, torch: &Torch) -> PyResult<(Array, ImportedDlpack)> {
        let lender = torch.lender(self.object.bind(py))?;
        let is_bool =
            lender.validate().is_ok_and(|array| array.dtype().code == DLDataTypeCode::BOOL);
        match Array::of(&lender, is_bool.then_some(DType::Bool))
            .map_err(|error| exception(py, &error))?
        {
            Array { dtype: dtype @ DType::Fp8(_), .. } => {
                Err(PyTypeError::new_err(format!("there is no arithmetic on {dtype}")))
            }
            array => Ok((array, lender)),
        }
    }

    /// With its own strides, on the device that has its memory.
    pub fn view(&self, py: Python<'_>, torch: &Torch, target: &Device) -> PyResult<Tensor> {
        let (array, lender) = self.array(py, torch)?;
        import::view(array, lender, target).map_err(|error| exception(py, &error))
    }

    /// A tensor of its type and layout that has no memory, and its size.
    pub fn standing_in(
        &self,
        py: Python<'_>,
        torch: &Torch,
        device: &Device,
        number: Number,
    ) -> Option<(Tensor, usize)> {
        let (Array { dtype, shape, strides, bytes, .. }, _) = self.array(py, torch).ok()?;
        let buffer = Buffer::lent(sharing::id_of(device), bytes, number);
        Some((sharing::view(device, buffer, dtype, &shape, &strides).ok()?, bytes))
    }

    /// # Safety
    /// It must have so many bytes on the host, and outlive the buffer. If that `is_written`, nothing else may
    /// use them meanwhile.
    pub unsafe fn buffer(&self, device: DeviceId, len: usize, is_written: bool) -> Buffer {
        Bytes { address: self.address, len }.into_buffer(device, is_written)
    }
}

/// How to make a new tensor that has no gaps.
pub struct Blueprint {
    empty: Py<PyAny>,
    shape_and_strides: Py<PyTuple>,
    pub bytes: usize,
}

impl Blueprint {
    fn allocate<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, Bytes)> {
        host::ensure_available(self.bytes).map_err(|error| exception(py, &error))?;
        let tensor = self.empty.bind(py).call1(self.shape_and_strides.bind(py))?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        if address == 0 && self.bytes > 0 {
            return Err(PyTypeError::new_err("PyTorch has made a tensor without memory"));
        }
        super::pages::prefer_huge(address, self.bytes);
        Ok((tensor, Bytes { address, len: self.bytes }))
    }

    /// # Safety
    /// Nothing may use the tensor, or drop it, while the buffer lives.
    pub unsafe fn build<'py>(
        &self,
        py: Python<'py>,
        device: DeviceId,
    ) -> PyResult<(Bound<'py, PyAny>, Buffer)> {
        self.allocate(py).map(|(tensor, bytes)| (tensor, bytes.into_buffer(device, true)))
    }
}

/// The arguments of one call.
#[derive(Default)]
pub struct Given {
    /// `None` stands for the next tensor.
    values: Vec<Option<Argument>>,
    pub tensors: Vec<Lent>,
    /// Equal for two calls only if they differ in nothing but the memory of their tensors.
    pub key: Vec<u64>,
}

impl Given {
    pub fn with_room(arguments: usize) -> Self {
        Self {
            values: Vec::with_capacity(arguments),
            tensors: Vec::new(),
            key: Vec::with_capacity(48),
        }
    }

    pub fn with_tensors(&self, tensors: Vec<Tensor>) -> Vec<Argument> {
        let mut tensors = tensors.into_iter().map(Argument::Tensor);
        self.values.iter().filter_map(|value| value.clone().or_else(|| tensors.next())).collect()
    }
}

impl Torch {
    pub fn scope<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.scope.bind(py).call0()
    }

    /// PyTorch has one object for each type.
    pub fn default_type<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.default_type.bind(py).call0()
    }

    pub fn dtype(&self, value: &Bound<'_, PyAny>) -> PyResult<DType> {
        let name = self.names.bind(value.py()).as_any().get_item(value)?;
        dtype_named(name.extract()?).map_err(|error| exception(value.py(), &error))
    }

    fn lender(&self, value: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
        match value.is_instance_of::<PyCapsule>() {
            true => from_dlpack(value.as_borrowed(), None, None),
            false => from_dlpack(
                self.to_capsule.bind(value.py()).call1((value,))?.as_borrowed(),
                None,
                None,
            ),
        }
    }

    fn lend(&self, tensor: &Bound<'_, PyAny>, key: &mut Vec<u64>) -> PyResult<Lent> {
        let py = tensor.py();
        let is_plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        // Since PyTorch 2.10, a look at a tensor needs no capsule.
        let lent = match self
            .has_exchange_api
            .then(|| ExchangeApi::from_object(tensor.as_borrowed()))
            .transpose()?
            .flatten()
        {
            _ if !is_plain => None,
            Some(api) => api.with_tensor_view_no_sync(tensor.as_borrowed(), |view, _| {
                // SAFETY: PyTorch has filled it in for a live tensor.
                Lent::new(tensor, unsafe { TensorRef::from_raw(view) }.ok()?, key)
            })?,
            None => {
                self.lender(tensor)?.validate().ok().and_then(|array| Lent::new(tensor, array, key))
            }
        };
        lent.ok_or_else(|| PyTypeError::new_err("the tensor is not plain memory of the host"))
    }

    /// It fails for all that is not a number, a list of integers, text, a type, a host tensor, a capsule or
    /// a tensor of the engine. A call with one of the last two has no use for its key.
    pub fn add_argument(&self, value: &Bound<'_, PyAny>, given: &mut Given) -> PyResult<()> {
        let (py, key) = (value.py(), &mut given.key);
        let argument = match value {
            _ if value.is_none() => Some(Argument::None),
            _ if value.is_instance_of::<PyFloat>() => Some(Argument::Float(value.extract()?)),
            _ if value.is_instance_of::<PyInt>() => Some(Argument::Integer(value.extract()?)),
            _ if value.is_instance_of::<PyString>() => Some(Argument::Text(value.extract()?)),
            _ if value.is_instance_of::<PyList>() => Some(Argument::Integers(value.extract()?)),
            _ if value.is_instance_of::<PyCapsule>() => {
                given.tensors.push(Lent { object: value.clone().unbind(), address: 0 });
                None
            }
            _ if value.is_instance(self.tensor.bind(py))? => {
                given.tensors.push(self.lend(value, key)?);
                None
            }
            _ => Some(match value.cast::<crate::tensor::Tensor>() {
                Ok(placed) => Argument::Tensor(placed.borrow().0.clone()),
                Err(_) => Argument::Type(self.dtype(value)?),
            }),
        };
        match &argument {
            Some(Argument::None) => key.push(1),
            Some(Argument::Float(number)) => key.extend([2, number.to_bits()]),
            Some(Argument::Integer(number)) => key.extend([3, *number as u64]),
            Some(Argument::Text(text)) => {
                key.extend([4, text.len() as u64].into_iter().chain(text.bytes().map(u64::from)))
            }
            Some(Argument::Integers(all)) => {
                key.extend([5, all.len() as u64].into_iter().chain(all.iter().map(|&it| it as u64)))
            }
            Some(Argument::Type(_)) => key.extend([6, value.as_ptr() as u64]),
            Some(Argument::Tensor(_)) | None => {}
        }
        given.values.push(argument);
        Ok(())
    }

    /// For a tensor like this one, with its order in memory.
    pub fn blueprint(&self, py: Python<'_>, like: &Tensor) -> PyResult<Blueprint> {
        let (shape, strides) = (like.shape(), sharing::dense_strides(like));
        Ok(Blueprint {
            empty: self.empty.bind(py).as_any().get_item(like.dtype().to_string())?.unbind(),
            shape_and_strides: PyTuple::new(
                py,
                [PyTuple::new(py, shape)?, PyTuple::new(py, strides)?],
            )?
            .unbind(),
            bytes: like.len() * like.dtype().size(),
        })
    }

    /// A copy of a result that is on the host.
    pub fn tensor_of<'py>(&self, py: Python<'py>, result: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let (tensor, Bytes { address, len }) = self.blueprint(py, result)?.allocate(py)?;
        // SAFETY: the tensor is new, and dense in this order.
        let write =
            || unsafe { overwrite(address, &result.permute(&sharing::memory_order(result))?) };
        run_for(py, len, write)?;
        Ok(tensor)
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
    samebits_backends::cpu::copy_bytes(bytes, Bytes { address, len: bytes.len() }.as_mut());
    Ok(())
}
