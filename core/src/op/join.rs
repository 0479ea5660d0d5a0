//! Several copies that together fill a tensor.

use super::transfer::reach;
use super::{Checked, Checker, Op, StridedCopy};
use crate::{Backend, Input, MAX_DIMENSION, Output, Result, ensure};

/// One of the matrices of a [`Join`].
#[derive(Debug, Clone, Copy)]
pub struct Piece<'a> {
    /// Of the result's type.
    pub values: Input<'a>,
    /// At least one.
    pub cols: usize,
    /// Those of its rows and of its columns.
    pub strides: [usize; 2],
}

/// Lays matrices side by side. Their elements have up to 4 bytes.
#[derive(Debug)]
pub struct Join<'a> {
    /// Those of each matrix. At least one.
    pub rows: usize,
    /// From left to right.
    pub pieces: Vec<Piece<'a>>,
    /// The row-major result, of at most [`MAX_DIMENSION`] elements.
    pub out: Output<'a>,
}

impl Op for Join<'_> {
    const NAME: &'static str = "concatenate";

    fn validate(&self, check: &Checker) -> Result<()> {
        let (Self { rows, pieces, out }, mut width) = (self, 0usize);
        for &Piece { values, cols, strides } in pieces {
            check.input("a piece", values, &[out.dtype], values.len)?;
            ensure!(
                cols.min(*rows) > 0 && reach(&[*rows, cols], &strides) <= values.len,
                Shape,
                "concatenate: {} elements hold no {rows} x {cols} with the strides {strides:?}",
                values.len
            );
            width = width.saturating_add(cols);
        }
        ensure!(
            out.dtype.size() <= 4 && (1..=MAX_DIMENSION).contains(&out.len),
            Shape,
            "concatenate: one join cannot give {} elements of {}",
            out.len,
            out.dtype
        );
        check.output("the result", out, &[out.dtype], rows.saturating_mul(width))
    }
}

impl Checked<Join<'_>> {
    /// Copies each piece in turn.
    pub fn one_by_one(self, backend: &(impl Backend + ?Sized)) -> Result<()> {
        let (Join { rows, pieces, mut out }, mut left) = (self.into_inner(), 0);
        let width = out.len / rows;
        for Piece { values, cols, strides: [down, across] } in pieces {
            let copy = StridedCopy {
                shape: [1, 1, rows, cols],
                source: values,
                source_strides: [0, 0, down, across],
                out: out.reborrow().skip(left),
                out_strides: [0, 0, width, 1],
            };
            backend.copy(copy.checked(backend.id())?)?;
            left += cols;
        }
        Ok(())
    }
}
