//! Several formulas over the same rows, in one launch.

use samebits_core::op::{self, Passes, product};
use samebits_core::{Formula, Function, Result};
use samebits_cuda::args::{Pass, PassesArgs, RowPasses};
use samebits_cuda::constants::FOLD_COLUMNS;
use samebits_cuda::kernels::{self, THREADS};

use crate::cuda::context::Memory;
use crate::cuda::map::{WARP, laid, terms};
use crate::cuda::{Cuda, out_address};

/// A warp finishes a row from the totals of its runs, one in each lane.
pub(super) const MAX_COLUMNS: usize = WARP * FOLD_COLUMNS;
/// A shorter run is not worth another warp.
const LEAST_RUN: usize = 512;

/// The list that has the formulas of these passes, if their rows are not too long.
pub(super) fn listed(
    passes: &Passes<'_>,
    lists: &[&'static [Function]],
) -> Option<&'static [Function]> {
    let formulas = || passes.0.iter().map(|pass| pass.terms.formula);
    let is_it = |list: &&[Function]| formulas().eq(list.iter().copied().map(Formula::Named));
    let [rows, cols] = passes.last().terms.matrix();
    lists
        .iter()
        .copied()
        .find(is_it)
        .filter(|_| rows > 0 && cols > 0 && (passes.0.len() == 1 || cols <= MAX_COLUMNS))
}

fn is_same(a: &op::Laid<'_>, b: &op::Laid<'_>) -> bool {
    let place = |it: &op::Laid<'_>| {
        (std::ptr::from_ref(it.values.buffer), it.values.offset, it.values.dtype, it.strides)
    };
    place(a) == place(b)
}

impl Cuda {
    /// With `run` columns for a warp at a time.
    pub(super) fn row_passes(
        &self,
        passes: &Passes<'_>,
        run: usize,
        scratch: &mut Vec<Memory>,
    ) -> Result<RowPasses> {
        let (last, earlier) = (passes.last().terms, passes.0.len() - 1);
        let [rows, cols] = last.matrix();
        let bytes = product(&[earlier, rows, cols.div_ceil(run), size_of::<f32>()]);
        let mut all = RowPasses {
            partials: self.scratch(bytes, scratch)?,
            run: run as u32,
            ..RowPasses::default()
        };
        for (index, (slot, pass)) in all.passes.iter_mut().zip(&passes.0).enumerate() {
            let own = pass.terms_after(&passes.0[..index]);
            *slot = Pass {
                terms: terms(&own)?,
                out: laid(out_address(&pass.out)?, pass.out.dtype, pass.out_strides()),
                divisor: pass.divisor,
                reads_held: own.shape == last.shape
                    && own.inputs[0].zip(last.inputs[0]).is_some_and(|(a, b)| is_same(&a, &b)),
            };
        }
        Ok(all)
    }

    /// Gives whether a kernel has taken them.
    pub(in crate::cuda) fn launch_passes(&self, passes: &Passes<'_>) -> Result<bool> {
        let Some(kernel) = listed(passes, &kernels::PASSES).map(kernels::passes) else {
            return Ok(false);
        };
        if !self.may_use(kernel.variant())? {
            return Ok(false);
        }
        let ([rows, cols], warps) = (passes.last().terms.matrix(), THREADS / WARP);
        let run = cols.div_ceil(warps).next_power_of_two().clamp(LEAST_RUN, FOLD_COLUMNS);
        let (slab_rows, mut scratch) = ((warps / cols.div_ceil(run)).max(1), Vec::new());
        let all = self.row_passes(passes, run, &mut scratch)?;
        let args = PassesArgs { all, slab_rows: slab_rows as u32 };
        self.launch(&kernel, rows.div_ceil(slab_rows), args).map(|()| true)
    }
}
