//! Formulas over the same rows, of which later ones read the results of earlier ones.

use super::{Checked, Checker, Fold, Laid, Map, Op, Per, Terms};
use crate::{Backend, DType, MAX_INPUTS, Output, Result, ensure};

/// The most passes before the last.
pub const MAX_EARLIER_PASSES: usize = 3;

/// A fold of each row, or a row-major map.
#[derive(Debug)]
pub struct Pass<'a> {
    /// Without the inputs that are earlier results.
    pub terms: Terms<'a>,
    /// For each input, the pass whose result it is, if any.
    pub earlier: [Option<usize>; MAX_INPUTS],
    /// That of a fold.
    pub divisor: f32,
    /// The results.
    pub out: Output<'a>,
}

/// The last is a map. The others give f32: one a row, or as many as the last. Those are only for later
/// passes, and need not reach their `out`.
#[derive(Debug)]
pub struct Passes<'a>(pub Vec<Pass<'a>>);

fn dense([_, second, third, cols]: [usize; 4]) -> [usize; 4] {
    [second.saturating_mul(third).saturating_mul(cols), third.saturating_mul(cols), cols, 1]
}

impl Pass<'_> {
    /// Its results for each row.
    pub fn width(&self) -> usize {
        if self.terms.formula.combine().is_some() { 1 } else { self.terms.shape[3] }
    }

    /// Those of a map's results.
    pub fn out_strides(&self) -> [usize; 4] {
        dense(self.terms.shape)
    }
}

impl<'a> Passes<'a> {
    /// The map at their end.
    pub fn last(&self) -> &Pass<'a> {
        &self.0[self.0.len() - 1]
    }

    /// The same, for an op after which the results are still needed.
    pub fn reborrow(&mut self) -> Passes<'_> {
        let each = self.0.iter_mut().map(|Pass { terms, earlier, divisor, out }| Pass {
            terms: *terms,
            earlier: *earlier,
            divisor: *divisor,
            out: out.reborrow(),
        });
        Passes(each.collect())
    }
}

impl<'a> Pass<'a> {
    /// Its terms, with the results of the passes that are `done` among their inputs.
    pub fn terms_after<'b>(&self, done: &'b [Pass<'_>]) -> Terms<'b>
    where
        'a: 'b,
    {
        let (mut terms, [_, second, third, _]) = (self.terms, self.terms.shape);
        for (input, earlier) in terms.inputs.iter_mut().zip(self.earlier) {
            let Some(pass) = earlier else { continue };
            let (width, values) = (done[pass].width(), done[pass].out.as_input());
            let [first, second, third, _] = dense([1, second, third, width]);
            *input = Some(Laid { values, strides: [first, second, third, usize::from(width > 1)] });
        }
        terms
    }
}

impl Checked<Passes<'_>> {
    /// Runs each over all rows in turn.
    pub fn one_by_one(self, backend: &(impl Backend + ?Sized)) -> Result<()> {
        let mut passes = self.into_inner().0;
        for index in 0..passes.len() {
            let (done, rest) = passes.split_at_mut(index);
            let (pass, id) = (&mut rest[0], backend.id());
            let (terms, out_strides) = (pass.terms_after(done), pass.out_strides());
            let (divisor, out) = (pass.divisor, pass.out.reborrow());
            match terms.formula.combine() {
                Some(_) => {
                    backend.fold(Fold { terms, per: Per::Row, divisor, out }.checked(id)?)?
                }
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
        ensure!((1..=MAX_EARLIER_PASSES + 1).contains(&count), Option, "passes: there are {count}");
        let [rows, whole] = self.0[count - 1].terms.matrix();
        for (index, pass @ Pass { terms, earlier, out, .. }) in self.0.iter().enumerate() {
            let ([own_rows, cols], is_fold) = (terms.matrix(), terms.formula.combine().is_some());
            let can_read =
                |&pass: &usize| pass < index && [1, cols].contains(&self.0[pass].width());
            let is_last = index + 1 == count;
            ensure!(
                own_rows == rows
                    && !(is_last && is_fold)
                    && [1, whole].contains(&cols)
                    && !terms.formula.gives_integers()
                    && earlier.iter().flatten().all(can_read),
                Shape,
                "passes: {:?} over {:?} cannot be pass {index}",
                terms.formula,
                terms.shape
            );
            terms.validate(check)?;
            let types = if is_last { super::FLOATS } else { &[DType::F32] };
            check.output("a pass's result", out, types, rows.saturating_mul(pass.width()))?;
        }
        Ok(())
    }
}
