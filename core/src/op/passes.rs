//! Formulas over the same rows, of which later ones read the totals of earlier ones.

use super::{Checked, Checker, Fold, Laid, Map, Op, Per, Terms};
use crate::{Backend, DType, MAX_INPUTS, Output, Result, ensure};

/// The most passes that give one value a row.
pub const MAX_ROW_VALUES: usize = 3;

/// A fold of each row, or a row-major map.
#[derive(Debug)]
pub struct Pass<'a> {
    /// Without the inputs that are earlier results.
    pub terms: Terms<'a>,
    /// For each input, the pass whose value for the row it is, if any.
    pub earlier: [Option<usize>; MAX_INPUTS],
    /// That of a fold.
    pub divisor: f32,
    /// The results.
    pub out: Output<'a>,
}

/// All but the last give one f32 a row: they are folds, or maps of one column. The last is a map.
#[derive(Debug)]
pub struct Passes<'a>(pub Vec<Pass<'a>>);

fn dense([_, second, third, cols]: [usize; 4]) -> [usize; 4] {
    [second.saturating_mul(third).saturating_mul(cols), third.saturating_mul(cols), cols, 1]
}

impl Pass<'_> {
    /// Those of a map's results.
    pub fn out_strides(&self) -> [usize; 4] {
        dense(self.terms.shape)
    }
}

impl Checked<Passes<'_>> {
    /// Runs each over all rows in turn.
    pub fn one_by_one(self, backend: &(impl Backend + ?Sized)) -> Result<()> {
        let mut passes = self.into_inner().0;
        for index in 0..passes.len() {
            let (done, rest) = passes.split_at_mut(index);
            let (out_strides, Pass { terms, earlier, divisor, out }) =
                (rest[0].out_strides(), &mut rest[0]);
            let (mut terms, [_, second, third, _]) = (*terms, terms.shape);
            for (input, earlier) in terms.inputs.iter_mut().zip(*earlier) {
                let strides = [second.saturating_mul(third), third, 1, 0];
                *input = earlier
                    .map(|pass| Laid { values: done[pass].out.as_input(), strides })
                    .or(*input);
            }
            let (out, id) = (out.reborrow(), backend.id());
            match terms.formula.combine() {
                Some(_) => backend
                    .fold(Fold { terms, per: Per::Row, divisor: *divisor, out }.checked(id)?)?,
                None => backend.map(Map { terms, out, out_strides }.checked(id)?)?,
            }
        }
        Ok(())
    }
}

impl Op for Passes<'_> {
    const NAME: &'static str = "passes";

    fn validate(&self, check: &Checker) -> Result<()> {
        let count = self.0.len();
        ensure!((1..=MAX_ROW_VALUES + 1).contains(&count), Option, "passes: there are {count}");
        let rows = self.0[0].terms.matrix()[0];
        for (index, Pass { terms, earlier, out, .. }) in self.0.iter().enumerate() {
            let ([own_rows, cols], is_fold) = (terms.matrix(), terms.formula.combine().is_some());
            let is_last = index + 1 == count;
            ensure!(
                own_rows == rows
                    && if is_last { !is_fold } else { is_fold || cols == 1 }
                    && !terms.formula.gives_integers()
                    && earlier.iter().flatten().all(|&pass| pass < index),
                Shape,
                "passes: {:?} over {:?} cannot be pass {index}",
                terms.formula,
                terms.shape
            );
            terms.validate(check)?;
            match is_last {
                true => {
                    check.output("the result", out, super::FLOATS, rows.saturating_mul(cols))?
                }
                false => check.output("a row's value", out, &[DType::F32], rows)?,
            }
        }
        Ok(())
    }
}
