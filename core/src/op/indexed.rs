//! Ops that read or write where indices on the device say.

use super::transfer::reach;
use super::{Checker, Op, product};
use crate::{DType, Error, Input, MAX_DIMENSION, Output, Result, ensure};

/// An index into the middle axis of an [outer, `len`, inner] tensor, for each position of a box of
/// [outer, count, inner]. One that is outside that axis moves nothing, and the next read is an error.
#[derive(Debug, Clone, Copy)]
pub struct Indices<'a> {
    /// `I64`. All are checked.
    pub values: Input<'a>,
    /// 0 repeats an index.
    pub strides: [usize; 3],
    /// The size of the box.
    pub shape: [usize; 3],
    /// The length of the axis.
    pub len: usize,
}

impl Indices<'_> {
    /// The place on the axis that an index names, if it names one.
    #[inline]
    pub fn place(&self, index: i64) -> Option<usize> {
        usize::try_from(index).ok().filter(|&place| place < self.len)
    }

    /// The error for the first that names none.
    pub fn first_bad(&self, values: &[i64]) -> Option<Error> {
        let index = *values.iter().find(|&&index| self.place(index).is_none())?;
        Some(Error::IndexOutOfRange { index, len: self.len })
    }

    /// Checks them, with the dense tensors that have the box's shape and the indexed one.
    fn validate(&self, check: &Checker, boxed: Input<'_>, indexed: Input<'_>) -> Result<()> {
        let (Self { values, strides, shape, len }, op) = (*self, check.op);
        check.input("the indices", values, &[DType::I64], values.len)?;
        ensure!(
            values.len.max(len) <= MAX_DIMENSION,
            TooLarge,
            "{op}: {} indices into {len}; the limit of both is {MAX_DIMENSION}",
            values.len
        );
        ensure!(
            len > 0 && !shape.contains(&0) && reach(&shape, &strides) <= values.len,
            Shape,
            "{op}: {} indices into {len}, with the strides {strides:?}, do not fill {shape:?}",
            values.len
        );
        check.view("the moved elements", boxed, product(&shape))?;
        check.input(
            "the indexed tensor",
            indexed,
            &[boxed.dtype],
            product(&[shape[0], len, shape[2]]),
        )
    }
}

/// out[o, j, i] = source[o, index[o, j, i], i], or zero bits for a bad index.
#[derive(Debug)]
pub struct Gather<'a> {
    /// Where each element comes from.
    pub indices: Indices<'a>,
    /// Of any type.
    pub source: Input<'a>,
    /// Of the same type.
    pub out: Output<'a>,
}

impl Op for Gather<'_> {
    const NAME: &'static str = "gather";

    fn validate(&self, check: &Checker) -> Result<()> {
        self.indices.validate(check, self.out.as_input(), self.source)
    }
}

/// For each j in rising order, source[o, j, i] replaces out[o, index[o, j, i], i], or is added to it.
#[derive(Debug)]
pub struct Scatter<'a> {
    /// Where each element goes.
    pub indices: Indices<'a>,
    /// `F32`, `I32` or `I64`.
    pub source: Input<'a>,
    /// Whether it is added. Integers wrap.
    pub adds: bool,
    /// Of the same type. Elements that no index names keep their bits.
    pub out: Output<'a>,
}

impl Scatter<'_> {
    /// How many GPU threads share a column, each taking the rows with its own remainder. Every one reads all
    /// indices of the column, so there are several only while columns are few. It is a power of two.
    pub fn buckets(&self) -> usize {
        let [outer, count, inner] = self.indices.shape;
        1 << ((1 << 14) / (outer * inner)).min(self.indices.len).min(count / 8).clamp(1, 32).ilog2()
    }
}

impl Op for Scatter<'_> {
    const NAME: &'static str = "scatter";

    fn validate(&self, check: &Checker) -> Result<()> {
        check.input(
            "source",
            self.source,
            &[DType::F32, DType::I32, DType::I64],
            self.source.len,
        )?;
        self.indices.validate(check, self.source, self.out.as_input())
    }
}
