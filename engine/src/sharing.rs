//! Tensors in memory that another library owns, or is to get.

use samebits_core::{Backend, Buffer, DType, DeviceId, Input, Output, Result, ensure};

use crate::device::Internals;
use crate::tensor::{Layout, byte_size};
use crate::{Device, Tensor};

/// The identity that a lent buffer must carry.
pub fn id_of(device: &Device) -> DeviceId {
    Backend::id(device.backend())
}

/// Whether two handles are to one device.
pub fn is_on(tensor: &Tensor, device: &Device) -> bool {
    tensor.is_on(device)
}

/// The elements from the first to the last of an array with these strides, which count elements.
pub fn span(shape: &[usize], strides: &[usize]) -> usize {
    let reach = |(len, stride): (&usize, &usize)| len.saturating_sub(1).saturating_mul(*stride);
    if shape.contains(&0) {
        0
    } else {
        shape.iter().zip(strides).map(reach).fold(1, usize::saturating_add)
    }
}

/// The array that these strides lay out in `buffer`. It is copied only if it is not row-major.
pub fn view(
    device: &Device,
    buffer: Buffer,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<Tensor> {
    let len = buffer.bytes() / dtype.size();
    byte_size(dtype, shape)?;
    ensure!(
        span(shape, strides) <= len,
        Shape,
        "strides {strides:?} over {shape:?} reach past the array"
    );
    if shape.contains(&0) {
        return device.empty(dtype, shape);
    }
    let layout = Layout { shape: shape.into(), strides: strides.into(), offset: 0 };
    device.wrap(buffer, 0, dtype, &[len]).viewed(layout).contiguous()
}

/// A tensor for a backend's own routine to fill.
pub fn unwritten(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    device.empty(dtype, shape)
}

/// Copies a tensor over another of its type and shape.
pub fn overwrite(out: &mut Tensor, source: &Tensor) -> Result<()> {
    out.copy_from(Layout::dense(source.shape()), source)
}

/// Its elements, in row-major order.
pub fn elements(tensor: &Tensor) -> Result<Input<'_>> {
    tensor.input()
}

/// Its elements, after they have been copied if anything else could see a write to them.
pub fn unshared(tensor: &mut Tensor) -> Result<Output<'_>> {
    tensor.output()
}
