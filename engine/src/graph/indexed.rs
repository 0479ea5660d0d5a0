//! Gather and scatter along any axis.

use samebits_core::op::{Gather, Indices, Scatter, product};
use samebits_core::{Error, Result, ensure};

use crate::Tensor;
use crate::device::Internals;
use crate::tensor::ensure_axis;

/// The shape of the elements that indices of this shape name along an axis of `indexed`.
pub(super) fn named_shape(
    op: &str,
    indexed: &[usize],
    axis: usize,
    indices: &[usize],
) -> Result<Vec<usize>> {
    ensure_axis(op, axis, indexed)?;
    let fits = |(other, &len): (usize, &usize)| other == axis || len == 1 || len == indexed[other];
    let mut named = indexed.to_vec();
    named[axis] = match *indices {
        [count] => count,
        _ if indices.len() == indexed.len() && indices.iter().enumerate().all(fits) => {
            indices[axis]
        }
        _ => {
            return Err(Error::Shape(format!(
                "{op}: the indices are {indices:?}; expected a vector, or {indexed:?} with any length on \
                 axis {axis} and perhaps 1 on others"
            )));
        }
    };
    ensure!(
        indexed[axis] > 0 || named.contains(&0),
        Shape,
        "{op}: axis {axis} of {indexed:?} has no places to index"
    );
    Ok(named)
}

/// The indices without their repeats, laid over [outer, count, inner].
struct Laid {
    values: Tensor,
    strides: [usize; 3],
    shape: [usize; 3],
}

impl Laid {
    fn new(indices: &Tensor, axis: usize, named: &[usize]) -> Result<Self> {
        let shape = [product(&named[..axis]), named[axis], product(&named[axis + 1..])];
        let mut values = match indices.shape() {
            &[count] => indices.reshape(&[count, 1])?.broadcast_to(&shape)?,
            _ => indices.broadcast_to(named)?.reshape(&shape)?,
        };
        for side in 0..3 {
            if values.strides()[side] == 0 {
                values = values.narrow(side, 0, 1)?;
            }
        }
        let (lens, mut strides) = (values.shape(), [0; 3]);
        for side in (0..3).filter(|&side| lens[side] > 1) {
            strides[side] = product(&lens[side + 1..]);
        }
        Ok(Self { values, strides, shape })
    }

    fn among(&self, len: usize) -> Result<Indices<'_>> {
        Ok(Indices { values: self.values.input()?, strides: self.strides, shape: self.shape, len })
    }
}

pub(super) fn gather(x: &Tensor, axis: usize, indices: &Tensor, named: &[usize]) -> Result<Tensor> {
    let (device, mut out) = (x.device(), x.device().empty(x.dtype(), named)?);
    if !out.is_empty() {
        let laid = Laid::new(indices, axis, named)?;
        let (indices, source) = (laid.among(x.shape()[axis])?, x.input()?);
        device.backend().gather(device.check(Gather { indices, source, out: out.output()? })?)?;
    }
    Ok(out)
}

pub(super) fn scatter(
    x: &Tensor,
    axis: usize,
    indices: &Tensor,
    source: &Tensor,
    adds: bool,
) -> Result<Tensor> {
    let named = named_shape("scatter", x.shape(), axis, indices.shape())?;
    let (device, source, mut out) = (x.device(), source.broadcast_to(&named)?, x.clone());
    if !source.is_empty() {
        let laid = Laid::new(indices, axis, &named)?;
        let (indices, source) = (laid.among(x.shape()[axis])?, source.input()?);
        let op = Scatter { indices, source, adds, out: out.output()? };
        device.backend().scatter(device.check(op)?)?;
    }
    Ok(out)
}
