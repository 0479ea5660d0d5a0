//! Tensors: a type, a shape and row-major elements on a device.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use samebits_core::op::{Read, Upload, product};
use samebits_core::{Buffer, DType, Error, Input, MAX_DIMENSION, Output, Result, ensure, host};

use crate::Device;
use crate::device::Internals;
use crate::digest::Digest;
use crate::ops::copy::Strided;

/// Fills the guards, and whatever a kernel forgets to write.
const POISON: u8 = 0xA5;

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that tensors can be made from and read into. `u8` also reads FP8 codes.
pub trait Element: sealed::Sealed {
    /// The type of a tensor of these.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}
elements!(f64 => F64, f32 => F32, half::bf16 => Bf16, half::f16 => F16, u8 => U8, i32 => I32, i64 => I64);

pub(crate) fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.iter().all(|&dimension| dimension <= MAX_DIMENSION),
        TooLarge,
        "the shape {shape:?}; the limit of a dimension is {MAX_DIMENSION}"
    );
    let bytes = product(shape).saturating_mul(dtype.size());
    ensure!(bytes < isize::MAX as usize, TooLarge, "no memory holds {dtype} of shape {shape:?}");
    Ok(bytes)
}

impl Device {
    /// Copies row-major `values` to this device.
    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        self.tensor_from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// Copies little-endian elements of any type, such as FP8 codes, to this device.
    pub fn tensor_from_bytes(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let size = byte_size(dtype, shape)?;
        ensure!(
            bytes.len() == size,
            Shape,
            "{dtype} of shape {shape:?} takes {size} bytes ({} elements), but {} were given",
            product(shape),
            bytes.len()
        );
        let guard = vec![POISON; self.guard_bytes];
        let with_guards = (self.guard_bytes > 0).then(|| [&guard, bytes, &guard].concat());
        let bytes = with_guards.as_deref().unwrap_or(bytes);
        let mut buffer = self.backend().allocate(bytes.len())?;
        self.backend().upload(self.check(Upload { bytes, out: buffer.output(DType::U8) })?)?;
        Ok(self.wrap(buffer, guard.len(), dtype, shape))
    }

    /// A tensor of zero bits.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut zeros = self.empty(dtype, shape)?;
        let zero = self.tensor_from_bytes(&[0; 8][..dtype.size()], dtype, &[])?;
        zeros.fill_words_from(&zero, 0)?;
        Ok(zeros)
    }

    /// A tensor for an op to fill.
    pub(crate) fn empty(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let size = byte_size(dtype, shape)?;
        if self.guard_bytes > 0 {
            let mut poison = host::zeroed(size)?;
            poison.fill(POISON);
            return self.tensor_from_bytes(&poison, dtype, shape);
        }
        let described = |cause| format!("{dtype} of shape {shape:?}: {cause}");
        let buffer = self.backend().allocate(size).map_err(|error| match error {
            Error::OutOfMemory(cause) => Error::OutOfMemory(described(cause)),
            Error::TooLarge(cause) => Error::TooLarge(described(cause)),
            other => other,
        })?;
        Ok(self.wrap(buffer, 0, dtype, shape))
    }

    pub(crate) fn wrap(
        &self,
        buffer: Buffer,
        guard: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Tensor {
        Tensor { device: self.clone(), buffer: Arc::new(buffer), guard, dtype, shape: shape.into() }
    }
}

/// A row-major array on a device. Clones share their memory until one of them is written to.
#[derive(Clone)]
pub struct Tensor {
    device: Device,
    buffer: Arc<Buffer>,
    guard: usize,
    dtype: DType,
    shape: Vec<usize>,
}

impl Tensor {
    /// Where it lives.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The same elements in another shape, without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let fits = byte_size(self.dtype, shape)? == self.len() * self.dtype.size();
        ensure!(fits, Shape, "{:?} cannot be reshaped to {shape:?}", self.shape);
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// The same bits as another type of the same size, such as `U8` as FP8 codes, without a copy.
    pub fn reinterpret(&self, dtype: impl Into<DType>) -> Result<Self> {
        let (from, dtype) = (self.dtype, dtype.into());
        ensure!(from.size() == dtype.size(), Type, "{from} and {dtype} differ in size");
        Ok(Self { dtype, ..self.clone() })
    }

    /// A copy on another device, by way of the host.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        device.tensor_from_bytes(&self.to_bytes()?, self.dtype, &self.shape)
    }

    /// Waits for the elements, and copies them to the host. `T` must be their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let reads_codes = T::DTYPE == DType::U8 && matches!(self.dtype, DType::Fp8(_));
        ensure!(
            T::DTYPE == self.dtype || reads_codes,
            Type,
            "a tensor of {} cannot be read as {}; convert it first",
            self.dtype,
            T::DTYPE
        );
        pollster::block_on(self.read_as())
    }

    /// Waits for the elements, and copies them to the host as little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        pollster::block_on(self.read_as())
    }

    /// The SHA-256 of its type, shape and bytes, in hexadecimal.
    pub fn digest(&self) -> Result<String> {
        let mut digest = Digest::default();
        digest.add(self.dtype, &self.shape, &self.to_bytes()?);
        Ok(digest.hex())
    }

    pub(crate) async fn read_as<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = host::zeroed(self.len() * self.dtype.size() / size_of::<T>())?;
        let bytes = bytemuck::cast_slice_mut(&mut values);
        if self.guard == 0 {
            self.read_into(self.input(), bytes).await?;
            return Ok(values);
        }
        // One read for all three parts, since each is a round trip to a GPU.
        let mut whole = host::zeroed(self.buffer.bytes())?;
        self.read_into(self.buffer.input(DType::U8), &mut whole).await?;
        let (before, rest) = whole.split_at(self.guard);
        let (own, after) = rest.split_at(bytes.len());
        for (side, guard) in [("before", before), ("after", after)] {
            ensure!(
                guard.iter().all(|&byte| byte == POISON),
                Device,
                "a kernel wrote {side} its output: the guard bytes are {guard:02X?}"
            );
        }
        bytes.copy_from_slice(own);
        Ok(values)
    }

    async fn read_into(&self, source: Input<'_>, bytes: &mut [u8]) -> Result<()> {
        self.device.backend().read(self.device.check(Read { source, bytes })?).await
    }

    pub(crate) fn is_on(&self, device: &Device) -> bool {
        self.device.backend().id() == device.backend().id()
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        product(&self.shape)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Rows and columns: leading dimensions flatten into rows, and a vector is one row.
    pub fn as_matrix(&self) -> [usize; 2] {
        self.shape.split_last().map_or([1, 1], |(&cols, leading)| [product(leading), cols])
    }

    pub(crate) fn input(&self) -> Input<'_> {
        Input {
            offset: self.guard / self.dtype.size(),
            len: self.len(),
            ..self.buffer.input(self.dtype)
        }
    }

    /// Its elements, to write. If a clone or a lender shares them, this tensor first gets a copy of its own.
    pub(crate) fn output(&mut self) -> Result<Output<'_>> {
        if Arc::strong_count(&self.buffer) > 1 || self.buffer.is_lent() {
            let mut own = self.device.empty(self.dtype, &self.shape)?;
            own.fill_words_from(self, 1)?;
            *self = own;
        }
        let (offset, len) = (self.guard / self.dtype.size(), self.len());
        let buffer = Arc::get_mut(&mut self.buffer).expect("nothing else can reach this buffer");
        Ok(Output { offset, len, buffer, dtype: self.dtype })
    }

    /// Overwrites all of this tensor, taking `step` elements of `source` for each.
    fn fill_words_from(&mut self, source: &Self, step: usize) -> Result<()> {
        let (dtype, shape, mut source) = (self.dtype, self.shape.clone(), source.clone());
        self.split_into_words();
        source.split_into_words();
        let from = Strided { offset: 0, strides: [0, 0, 0, step] };
        self.copy_box([1, 1, 1, self.len()], Strided::rows(0, 0), &source, from)?;
        self.relabel(dtype, &shape);
        Ok(())
    }

    /// Copies move at most 4 bytes at a time.
    pub(crate) fn split_into_words(&mut self) {
        if self.dtype.size() == 8 {
            self.relabel(DType::I32, &[2 * self.len()]);
        }
    }

    /// The caller keeps the number of bytes.
    pub(crate) fn relabel(&mut self, dtype: DType, shape: &[usize]) {
        (self.dtype, self.shape) = (dtype, shape.into());
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape, self.device.info().name)
    }
}
