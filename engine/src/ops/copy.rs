//! Copies that rearrange elements.

use samebits_core::op::StridedCopy;
use samebits_core::op::product;
use samebits_core::{Error, Result};

use crate::Tensor;
use crate::device::Internals;

/// Where the elements of a box lie in a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    pub offset: usize,
    pub strides: [usize; 4],
}

impl Strided {
    /// The rows of a matrix that are `stride` apart.
    pub fn rows(offset: usize, stride: usize) -> Self {
        Self { offset, strides: [0, 0, stride, 1] }
    }
}

impl Tensor {
    /// A copy with the last two dimensions exchanged.
    pub fn transpose(&self) -> Result<Self> {
        let [leading @ .., rows, cols] = self.shape() else {
            return Err(Error::Shape(format!(
                "{:?} has no two dimensions to transpose",
                self.shape()
            )));
        };
        let mut out = self.device().empty(self.dtype(), &[leading, &[*cols, *rows]].concat())?;
        let from = Strided { offset: 0, strides: [0, rows * cols, 1, *cols] };
        let to = Strided { offset: 0, strides: [0, rows * cols, *rows, 1] };
        out.copy_box([1, product(leading), *cols, *rows], to, self, from)?;
        Ok(out)
    }

    /// Cuts the last dimension into `count` pieces, as evenly as it can.
    pub fn split_columns(&self, count: usize) -> Result<Vec<Self>> {
        let ([rows, cols], mut first) = (self.as_matrix(), 0);
        if count == 1 || self.shape().is_empty() {
            return Ok(vec![self.clone()]);
        }
        let cut = |index| {
            let width = cols / count + usize::from(index < cols % count);
            let mut piece = self.with_columns(width)?;
            piece.copy_box(
                [1, 1, rows, width],
                Strided::rows(0, width),
                self,
                Strided::rows(first, cols),
            )?;
            first += width;
            Ok(piece)
        };
        (0..count).map(cut).collect()
    }

    /// The inverse of [`Tensor::split_columns`], for at least one piece.
    pub(crate) fn join_columns(pieces: &[Self]) -> Result<Self> {
        if let [only] = pieces {
            return Ok(only.clone());
        }
        let cols = pieces.iter().map(|piece| piece.as_matrix()[1]).sum();
        let (mut joined, mut first) = (pieces[0].with_columns(cols)?, 0);
        for piece in pieces {
            let [rows, width] = piece.as_matrix();
            joined.copy_box(
                [1, 1, rows, width],
                Strided::rows(first, cols),
                piece,
                Strided::rows(0, width),
            )?;
            first += width;
        }
        Ok(joined)
    }

    /// The consecutive elements from flat position `first` that fill `shape`.
    pub(crate) fn slice(&self, first: usize, shape: &[usize]) -> Result<Self> {
        if product(shape) == self.len() {
            return self.reshape(shape);
        }
        let mut out = self.device().empty(self.dtype(), shape)?;
        out.copy_box(
            [1, 1, 1, product(shape)],
            Strided::rows(0, 0),
            self,
            Strided::rows(first, 0),
        )?;
        Ok(out)
    }

    /// The elements of at least one piece, one piece after another, in `shape`.
    pub fn join_flat<'a>(
        pieces: impl IntoIterator<Item = &'a Self>,
        shape: &[usize],
    ) -> Result<Self> {
        let pieces: Vec<_> = pieces.into_iter().collect();
        if let [only] = pieces[..] {
            return only.reshape(shape);
        }
        let (mut joined, mut first) = (pieces[0].device().empty(pieces[0].dtype(), shape)?, 0);
        for piece in pieces {
            joined.copy_box(
                [1, 1, 1, piece.len()],
                Strided::rows(first, 0),
                piece,
                Strided::rows(0, 0),
            )?;
            first += piece.len();
        }
        Ok(joined)
    }

    /// An unwritten tensor that differs from this one in its last dimension.
    fn with_columns(&self, cols: usize) -> Result<Self> {
        let leading = &self.shape()[..self.shape().len() - 1];
        self.device().empty(self.dtype(), &[leading, &[cols]].concat())
    }

    /// Copies a box of `shape` from `source` into this tensor.
    pub(crate) fn copy_box(
        &mut self,
        shape: [usize; 4],
        to: Strided,
        source: &Self,
        from: Strided,
    ) -> Result<()> {
        let device = self.device().clone();
        let (source, out) = (source.input().skip(from.offset), self.output()?.skip(to.offset));
        // An empty box may have dimensions whose product overflows.
        let shape = if shape.contains(&0) { [0; 4] } else { shape };
        let op = StridedCopy {
            shape,
            source,
            source_strides: from.strides,
            out,
            out_strides: to.strides,
        };
        device.backend().copy(device.check(op)?)
    }
}
