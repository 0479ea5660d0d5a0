//! The elementwise skeleton, and sums of chosen rows.

use super::transfer::{ensure_row_major, reach};
use super::{Checker, FLOATS, Op, product};
use crate::layer_math::Constants;
use crate::{DType, Function, Input, MAX_DIMENSION, MAX_INPUTS, Output, Result, ensure};

/// An input laid over a box of positions.
#[derive(Debug, Clone, Copy)]
pub struct Laid<'a> {
    /// f32, bf16 or f16.
    pub values: Input<'a>,
    /// 0 repeats an element. The last is 0 or 1.
    pub strides: [usize; 4],
}

/// A function's value at each position of a box. The last axis is the columns, and the others flatten
/// into rows.
#[derive(Debug, Clone, Copy)]
pub struct Terms<'a> {
    /// The function.
    pub function: Function,
    /// The size of the box.
    pub shape: [usize; 4],
    /// Its inputs. A missing one is +0 everywhere.
    pub inputs: [Option<Laid<'a>>; MAX_INPUTS],
    /// Its constants.
    pub constants: Constants,
}

impl Terms<'_> {
    /// The rows and the columns.
    pub fn matrix(&self) -> [usize; 2] {
        [product(&self.shape[..3]), self.shape[3]]
    }

    fn validate(&self, check: &Checker) -> Result<()> {
        let (Self { function, shape, .. }, [rows, cols]) = (self, self.matrix());
        ensure!(
            rows.max(cols) <= MAX_DIMENSION,
            TooLarge,
            "a matrix of {rows} x {cols}; the limit is {MAX_DIMENSION} rows and as many columns"
        );
        for (index, input) in self.inputs.iter().enumerate() {
            let Some(Laid { values, strides }) = input else { continue };
            check.input("an input", *values, FLOATS, values.len)?;
            let fits = shape.contains(&0) || reach(shape, strides) <= values.len;
            ensure!(
                index < function.inputs() && strides[3] <= 1 && fits,
                Shape,
                "{function} cannot take {} elements, with the strides {strides:?} over {shape:?}, as input {index}",
                values.len
            );
        }
        Ok(())
    }
}

/// Stores each term.
#[derive(Debug)]
pub struct Map<'a> {
    /// Of a function that does not combine them.
    pub terms: Terms<'a>,
    /// f32, bf16 or f16. Elements between the rows of the box keep their bits.
    pub out: Output<'a>,
    /// Row-major strides, perhaps with gaps.
    pub out_strides: [usize; 4],
}

impl Op for Map<'_> {
    const NAME: &'static str = "map";

    fn validate(&self, check: &Checker) -> Result<()> {
        let Terms { function, shape, .. } = &self.terms;
        ensure!(function.combine().is_none(), Option, "map: {function} is a fold");
        self.terms.validate(check)?;
        check.output("the result", &self.out, FLOATS, self.out.len)?;
        if shape.contains(&0) {
            return Ok(());
        }
        ensure_row_major(Self::NAME, shape, &self.out_strides)?;
        let len = self.out.len;
        ensure!(
            reach(shape, &self.out_strides) <= len,
            Shape,
            "map: a box of {shape:?} runs past its {len} elements"
        );
        Ok(())
    }
}

/// What has one total.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Per {
    /// Each row.
    Row,
    /// Each column, of a box whose first two axes are 1.
    Column,
}

/// Combines terms: (+0 + total) / `divisor`. Neighbours are combined in pairs, level by level, and
/// one that is left over goes up as it is. So every aligned run of 2^n terms can be combined apart.
#[derive(Debug)]
pub struct Fold<'a> {
    /// Of a function that combines them.
    pub terms: Terms<'a>,
    /// What has one total.
    pub per: Per,
    /// The number of terms for a mean, or 1.
    pub divisor: f32,
    /// The f32 results.
    pub out: Output<'a>,
}

impl Op for Fold<'_> {
    const NAME: &'static str = "fold";

    fn validate(&self, check: &Checker) -> Result<()> {
        let (Terms { function, shape, .. }, [rows, cols]) = (&self.terms, self.terms.matrix());
        ensure!(function.combine().is_some(), Option, "fold: {function} is a map");
        ensure!(
            self.per == Per::Row || shape[..2] == [1; 2],
            Shape,
            "fold: {shape:?} is no matrix"
        );
        self.terms.validate(check)?;
        check.output(
            "the result",
            &self.out,
            &[DType::F32],
            if self.per == Per::Row { rows } else { cols },
        )
    }
}

/// Each row of the result is the sum, from zero and in order, of some rows of `x`. That is an
/// embedding's lookup, and its gradient too. The lists are on the host, where they can be checked.
#[derive(Debug)]
pub struct SumRows<'a> {
    /// A matrix of f32, bf16 or f16.
    pub x: Input<'a>,
    /// The columns of both matrices.
    pub cols: usize,
    /// Where each row of the result has its part of `sources`, and then where the last part ends.
    pub starts: &'a [u32],
    /// Rows of `x`, rising within each part.
    pub sources: &'a [u32],
    /// Whether sums start from -0, so that the sum of one row is that row, or else from +0.
    pub from_negative_zero: bool,
    /// f32, bf16 or f16.
    pub out: Output<'a>,
}

impl SumRows<'_> {
    /// What each sum starts from.
    pub fn zero(&self) -> f32 {
        if self.from_negative_zero { -0.0 } else { 0.0 }
    }

    /// The rows of `x` that a row of the result sums.
    pub fn sources_of(&self, row: usize) -> &[u32] {
        &self.sources[self.starts[row] as usize..self.starts[row + 1] as usize]
    }

    /// The rows of the result.
    pub fn rows(&self) -> usize {
        self.starts.len().saturating_sub(1)
    }
}

impl Op for SumRows<'_> {
    const NAME: &'static str = "sum_rows";

    fn validate(&self, check: &Checker) -> Result<()> {
        let Self { x, cols, starts, sources, .. } = *self;
        check.input("x", x, FLOATS, x.len)?;
        check.output("the result", &self.out, FLOATS, product(&[self.rows(), cols]))?;
        let covers =
            starts.is_sorted() && starts.last().is_some_and(|&end| end as usize == sources.len());
        ensure!(
            covers && self.rows().max(cols) <= MAX_DIMENSION,
            Shape,
            "sum_rows: the starts do not cut up the list"
        );
        let is_inside = |&row: &u32| product(&[row as usize + 1, cols]) <= x.len;
        let rises = |row| self.sources_of(row).is_sorted_by(|a, b| a < b);
        ensure!(
            sources.iter().all(is_inside) && (0..self.rows()).all(rises),
            Shape,
            "sum_rows: a list is out of order, or names a row that x lacks"
        );
        Ok(())
    }
}
