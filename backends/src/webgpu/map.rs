//! A formula's values, stored or combined, as launches.

use samebits_core::op::{Fold, Map, Per, Terms};
use samebits_core::{Combine, DType, Result};
use samebits_shaders::Kernel;
use samebits_shaders::constants::FOLD_LEVELS;

use super::recorder::{Launch, Recorder};
use super::view::View;
use crate::lasting::lasting;

/// The terms that one invocation combines.
const RUN: usize = 1 << FOLD_LEVELS;

fn args(terms: &Terms<'_>, divisor: f32) -> Vec<u32> {
    let [_, planes, rows, _] = terms.shape;
    [&terms.parameters[..], &[divisor.to_bits(), planes as u32, rows as u32]].concat()
}

impl Recorder<'_> {
    fn inputs(&self, terms: &Terms<'_>) -> Result<Vec<View>> {
        let inputs = terms.inputs[..terms.formula.inputs()].iter();
        let key = terms.key.map(|key| Ok(View::of(key)?.scalar().reaching(1)));
        inputs
            .map(|input| {
                input.map_or(Ok(self.zero()), |input| {
                    Ok(View::of(input.values)?.strided(input.strides))
                })
            })
            .chain(key)
            .collect()
    }

    pub fn store_terms(&mut self, op: Map<'_>) -> Result<()> {
        let views =
            [vec![View::of_output(&op.out)?.strided(op.out_strides)], self.inputs(&op.terms)?]
                .concat();
        self.map(
            Kernel::Layer(lasting(op.terms.formula)),
            op.terms.shape,
            &views,
            &args(&op.terms, 1.0),
        )
    }

    /// Each pass leaves a row of partial totals for each result, until there is only one.
    pub fn fold_terms(&mut self, op: Fold<'_>) -> Result<()> {
        let Fold { mut terms, mut per, divisor, .. } = op;
        let (out, lines) = (View::of_output(&op.out)?, op.out.len);
        let mut inputs = self.inputs(&terms)?;
        if terms.shape.contains(&0) {
            // One term that changes nothing stands in for none.
            let identity = terms.formula.combine().map_or(0.0, Combine::identity);
            (terms.formula, terms.shape) = (terms.formula.of_partial_totals(), [1, 1, lines, 1]);
            (per, inputs) = (Per::Row, vec![self.words(&[identity.to_bits()])?.scalar()]);
        }
        loop {
            let [_, planes, rows, cols] = terms.shape;
            let run = self.terms_in_a_run(&inputs, if per == Per::Row { 3 } else { 2 });
            let partials = if per == Per::Row { cols } else { rows }.div_ceil(run);
            let totals = if partials == 1 {
                out.clone()
            } else {
                self.scratch(DType::F32, lines * partials)?
            };
            let (strides, run) = match per {
                Per::Row => ([planes * rows * partials, rows * partials, partials, 1], [1, run]),
                Per::Column => ([0, 0, 1, partials], [run, 1]),
            };
            let views = [vec![totals.strided(strides).repeating(run)], inputs].concat();
            let args = args(&terms, if partials == 1 { divisor } else { 1.0 });
            self.visit(
                &Launch {
                    kernel: Kernel::Layer(lasting(terms.formula)),
                    extent: terms.shape,
                    views: &views,
                    args: &args,
                },
                run,
            )?;
            if partials == 1 {
                return Ok(());
            }
            (terms.formula, terms.shape) =
                (terms.formula.of_partial_totals(), [1, 1, lines, partials]);
            (per, inputs) = (Per::Row, vec![totals.matrix(partials)]);
        }
    }

    /// A run must not be cut, so one whose terms lie far apart is short enough for a binding.
    fn terms_in_a_run(&self, inputs: &[View], axis: usize) -> usize {
        let steps =
            inputs.iter().map(|input| input.layout.strides[axis] * input.layout.element_bytes);
        let fitting = self.context.binding_bytes / 2 / steps.max().unwrap_or(0).max(1);
        1 << fitting.clamp(1, RUN).ilog2()
    }
}
