//! Tensors in memory that another library owns, or is to get.

use samebits_core::op::product;
use samebits_core::{Backend, Buffer, DType, DeviceId, Input, Output, Result, ensure};

use crate::device::Internals;
use crate::ops::copy::Strided;
use crate::tensor::byte_size;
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
    strided(&device.wrap(buffer, 0, dtype, &[len]), shape, strides)
}

/// The array that these strides lay out in the elements of `source`.
pub fn strided(source: &Tensor, shape: &[usize], strides: &[usize]) -> Result<Tensor> {
    byte_size(source.dtype(), shape)?;
    ensure!(
        span(shape, strides) <= source.len(),
        Shape,
        "strides {strides:?} over {shape:?} reach past the array"
    );
    let mut axes: Vec<_> =
        shape.iter().copied().zip(strides.iter().copied()).filter(|&(len, _)| len != 1).collect();
    let dense = |axes: &[(usize, usize)], axis: usize| {
        axes[axis + 1..].iter().map(|(len, _)| len).product::<usize>()
    };
    if product(shape) == 0 {
        return source.device().empty(source.dtype(), shape);
    }
    if product(shape) == source.len()
        && (0..axes.len()).all(|axis| axes[axis].1 == dense(&axes, axis))
    {
        return source.reshape(shape);
    }
    let (mut out, mut source, dtype) =
        (source.device().empty(source.dtype(), shape)?, source.clone(), source.dtype());
    if dtype.size() == 8 {
        axes.iter_mut().for_each(|(_, stride)| *stride *= 2);
        axes.push((2, 1));
        [&mut out, &mut source].into_iter().for_each(Tensor::split_into_words);
    }
    axes.splice(..0, vec![(1, 0); 4usize.saturating_sub(axes.len())]);
    let (outer, inner) = axes.split_at(axes.len() - 4);
    let (lens, to) =
        (std::array::from_fn(|axis| inner[axis].0), std::array::from_fn(|axis| dense(inner, axis)));
    for item in 0..outer.iter().map(|(len, _)| len).product() {
        let offset = outer
            .iter()
            .enumerate()
            .map(|(axis, (len, stride))| item / dense(outer, axis) % len * stride)
            .sum();
        let from = Strided { offset, strides: std::array::from_fn(|axis| inner[axis].1) };
        out.copy_box(lens, Strided { offset: item * product(&lens), strides: to }, &source, from)?;
    }
    out.relabel(dtype, shape);
    Ok(out)
}

/// A tensor for a backend's own routine to fill.
pub fn unwritten(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    device.empty(dtype, shape)
}

/// Copies a tensor over another of its type and shape.
pub fn overwrite(out: &mut Tensor, source: &Tensor) -> Result<()> {
    out.copy_box([1, 1, 1, source.len()], Strided::rows(0, 0), source, Strided::rows(0, 0))
}

/// Its elements, in row-major order.
pub fn elements(tensor: &Tensor) -> Result<Input<'_>> {
    Ok(tensor.input())
}

/// Its elements, after they have been copied if anything else could see a write to them.
pub fn unshared(tensor: &mut Tensor) -> Result<Output<'_>> {
    tensor.output()
}
