//! Bytes on a device that another library views and overwrites, as PyTorch does with a storage.

use samebits_core::{DType, Result, ensure};

use super::{Layout, Tensor, byte_size};
use crate::Device;
use crate::sharing::{memory_order, span};

/// Some of a [`Memory`]'s bytes as an array. `strides` and `offset` count elements.
pub struct Window {
    /// The type of the elements.
    pub dtype: DType,
    /// The dimensions.
    pub shape: Vec<usize>,
    /// One for each dimension.
    pub strides: Vec<usize>,
    /// Where the first element is.
    pub offset: usize,
}

/// It takes no room until it is used, and a write to all of it shares the source's buffer.
pub struct Memory {
    device: Device,
    bytes: usize,
    /// Row-major, in all of its buffer.
    contents: Option<Tensor>,
}

impl Memory {
    /// So many zero bytes.
    pub fn new(device: &Device, bytes: usize) -> Self {
        Self { device: device.clone(), bytes, contents: None }
    }

    /// The elements as they are now. Later writes do not change the result.
    pub fn read(&mut self, window: Window) -> Result<Tensor> {
        let (dtype, layout) = self.checked(window)?;
        if layout.shape.contains(&0) {
            return self.device.empty(dtype, &layout.shape);
        }
        Ok(Tensor { dtype, ..self.contents()?.clone() }.viewed(layout))
    }

    /// Copies the bits of `source`, which is broadcast. An error changes nothing.
    pub fn write(&mut self, window: Window, source: &Tensor) -> Result<()> {
        let (dtype, mut layout) = self.checked(window)?;
        ensure!(source.is_on(&self.device), WrongDevice, "the source is on another device");
        let mut source = source.reinterpret(dtype)?.broadcast_to(&layout.shape)?;
        if source.is_empty() {
            return Ok(());
        }
        for axis in 0..layout.shape.len() {
            if layout.strides[axis] == 0 && source.strides()[axis] == 0 {
                (layout, source) = (layout.narrowed(axis, 0, 1), source.narrow(axis, 0, 1)?);
            }
        }
        let order = memory_order(&source.viewed(layout.clone()));
        let (layout, source) = (layout.permuted(&order), source.permute(&order)?);
        let apart = |axis: usize| {
            let inner = span(&layout.shape[axis + 1..], &layout.strides[axis + 1..]);
            layout.shape[axis] == 1 || layout.strides[axis] >= inner
        };
        ensure!(
            (0..order.len()).all(apart),
            Shape,
            "several elements of the tensor to be written may share memory; clone it first"
        );
        if source.len() * dtype.size() == self.bytes {
            let fills_buffer = source.layout.is_dense() && source.buffer.bytes() == self.bytes;
            self.contents = Some(if fills_buffer { source } else { source.copied()? });
            return Ok(());
        }
        let flat = Layout::dense(&[self.bytes / dtype.size()]);
        let contents = self.contents()?;
        // In its own type, of which it holds a whole number.
        contents.output()?;
        let own = (contents.dtype, std::mem::replace(&mut contents.layout, flat));
        contents.dtype = dtype;
        let copied = contents.copy_from(layout, &source);
        (contents.dtype, contents.layout) = own;
        copied
    }

    fn contents(&mut self) -> Result<&mut Tensor> {
        let dtype = if self.bytes.is_multiple_of(4) { DType::I32 } else { DType::U8 };
        let zeros = || self.device.zeros(dtype, &[self.bytes / dtype.size()]);
        let contents = self.contents.take().map_or_else(zeros, Ok)?;
        Ok(self.contents.insert(contents))
    }

    fn checked(&self, window: Window) -> Result<(DType, Layout)> {
        let Window { dtype, shape, strides, offset } = window;
        byte_size(dtype, &shape)?;
        let end = span(&shape, &strides).saturating_add(offset).saturating_mul(dtype.size());
        ensure!(
            shape.len() == strides.len() && (end <= self.bytes || shape.contains(&0)),
            Shape,
            "strides {strides:?} over {shape:?} reach past the tensor's memory"
        );
        Ok((dtype, Layout { shape, strides, offset }))
    }
}
