//! Several passes over the same rows as one launch, in which a team keeps each row's totals to itself.

use samebits_core::op::{Pass, Passes, Per};
use samebits_core::{DType, Result};
use samebits_shaders::{Kernel, MAX_BINDINGS, Origin, RowPasses};

use super::admission::Variant;
use super::map::args;
use super::recorder::{Launch, Recorder};
use super::view::View;
use crate::lasting::lasting;

/// Mesa 22 ends an invocation after 65,535 loop iterations. A term can take one for each step, and an
/// invocation has a little over 32 terms of each pass.
const MOST_STEPS: usize = 1500;

/// Whether each earlier pass gives one value a row, and all fit one kernel.
fn can_share_a_launch(passes: &[Pass<'_>], whole: [usize; 4]) -> bool {
    let fits = |(index, Pass { terms, .. }): (usize, &Pass<'_>)| {
        let is_wide = terms.formula.combine().is_some() || index + 1 == passes.len();
        let cols = if is_wide { whole[3] } else { 1 };
        terms.shape == [whole[0], whole[1], whole[2], cols] && !terms.formula.is_random()
    };
    let steps = passes.iter().map(|pass| pass.terms.formula.program().instructions().len());
    passes.len() > 1
        && !whole.contains(&0)
        && passes.iter().enumerate().all(fits)
        && steps.sum::<usize>() <= MOST_STEPS
}

impl Recorder<'_> {
    /// Returns whether it has queued them. Otherwise they must run one by one.
    pub fn passes_together(&mut self, Passes(passes): &Passes<'_>) -> Result<bool> {
        let Some((last, earlier)) = passes.split_last() else { return Ok(false) };
        let extent @ [_, planes, rows, cols] = last.terms.shape;
        if !can_share_a_launch(passes, extent) {
            return Ok(false);
        }
        let (mut tensors, mut formulas) = (Vec::<View>::new(), Vec::new());
        for pass in passes {
            let origins = self.inputs(&pass.terms)?.into_iter().zip(pass.earlier);
            let origins = origins.map(|(mut view, earlier)| {
                if let Some(pass) = earlier {
                    return Origin::Pass(pass as u8);
                }
                view.layout.strides[3] *= usize::from(pass.terms.shape[3] > 1);
                let known = tensors.iter().position(|tensor| *tensor == view);
                tensors.extend(known.is_none().then_some(view));
                Origin::Tensor(known.unwrap_or(tensors.len() - 1) as u8)
            });
            formulas.push((lasting(pass.terms.formula), Vec::from_iter(origins)));
        }
        let mut views = vec![View::of_output(&last.out)?.strided(last.out_strides())];
        for Pass { out, .. } in earlier {
            let values = View::new(out.buffer.storage()?, DType::F32, out.offset);
            views.push(values.strided([planes * rows, rows, 1, 0]));
        }
        views.extend(tensors);

        let (kernel, grid) =
            (Kernel::Passes(RowPasses::new(formulas)), self.teams(extent, Per::Row, &views));
        if views.len() > MAX_BINDINGS
            || grid.run[3] < cols
            || !self.gpu.admits(Variant::native(kernel))?
        {
            return Ok(false);
        }
        let each = Vec::from_iter(passes.iter().map(|pass| (&pass.terms, pass.divisor)));
        let launch = Launch { kernel, extent, views: &views, args: &args(&each, grid.team) };
        self.planned(&launch, grid, 0.0).map(|()| true)
    }
}
