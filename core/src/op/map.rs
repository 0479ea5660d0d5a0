//! A formula's values over a box of positions, stored or combined.

use super::transfer::{ensure_row_major, reach};
use super::{Checker, FLOATS, Op, product};
use crate::formula::PARAMETERS;
use crate::{DType, Formula, Input, MAX_DIMENSION, MAX_INPUTS, Output, Result, ensure};

/// An input laid over a box of positions.
#[derive(Debug, Clone, Copy)]
pub struct Laid<'a> {
    /// Of a type that the formula takes.
    pub values: Input<'a>,
    /// 0 repeats an element. For a named formula, the last is 0 or 1.
    pub strides: [usize; 4],
}

/// A formula's value at each position of a box. The last axis is the columns, and the others flatten
/// into rows.
#[derive(Debug, Clone, Copy)]
pub struct Terms<'a> {
    /// The formula.
    pub formula: Formula<'a>,
    /// The size of the box.
    pub shape: [usize; 4],
    /// Its inputs. A missing one is +0 everywhere.
    pub inputs: [Option<Laid<'a>>; MAX_INPUTS],
    /// Its parameters.
    pub parameters: [u32; PARAMETERS],
    /// Two `I32`, if it is random.
    pub key: Option<Input<'a>>,
}

fn dtypes(are_integers: bool) -> &'static [DType] {
    if are_integers { &[DType::Bool, DType::U8, DType::I8, DType::I16, DType::I32] } else { FLOATS }
}

impl Terms<'_> {
    /// The rows and the columns.
    pub fn matrix(&self) -> [usize; 2] {
        [product(&self.shape[..3]), self.shape[3]]
    }

    pub(super) fn validate(&self, check: &Checker) -> Result<()> {
        let (Self { formula, shape, .. }, [rows, cols]) = (self, self.matrix());
        ensure!(
            rows.max(cols) <= MAX_DIMENSION,
            TooLarge,
            "a matrix of {rows} x {cols}; the limit is {MAX_DIMENSION} rows and as many columns"
        );
        ensure!(
            formula.is_random() == self.key.is_some(),
            Option,
            "only random formulas take a key, and they need one"
        );
        self.key.iter().try_for_each(|&key| check.input("the key", key, &[DType::I32], 2))?;
        let is_fused = matches!(formula, Formula::Fused(_));
        for (index, input) in self.inputs.iter().enumerate() {
            let Some(Laid { values, strides }) = input else { continue };
            check.input("an input", *values, dtypes(formula.takes_integers(index)), values.len)?;
            let fits = shape.contains(&0) || reach(shape, strides) <= values.len;
            ensure!(
                index < formula.inputs() && (is_fused || strides[3] <= 1) && fits,
                Shape,
                "{formula:?} cannot take {} elements, with the strides {strides:?} over {shape:?}, as input {index}",
                values.len
            );
        }
        Ok(())
    }
}

/// Stores each term.
#[derive(Debug)]
pub struct Map<'a> {
    /// Of a formula that does not combine them.
    pub terms: Terms<'a>,
    /// Of a type that it gives. Elements between the rows of the box keep their bits.
    pub out: Output<'a>,
    /// Row-major strides, perhaps with gaps.
    pub out_strides: [usize; 4],
}

impl Op for Map<'_> {
    const NAME: &'static str = "map";

    fn validate(&self, check: &Checker) -> Result<()> {
        let Terms { formula, shape, .. } = &self.terms;
        ensure!(formula.combine().is_none(), Option, "map: {formula:?} is a fold");
        self.terms.validate(check)?;
        check.output("the result", &self.out, dtypes(formula.gives_integers()), self.out.len)?;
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
    /// Of a formula that combines them.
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
        let (Terms { formula, shape, .. }, [rows, cols]) = (&self.terms, self.terms.matrix());
        ensure!(formula.combine().is_some(), Option, "fold: {formula:?} is a map");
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
