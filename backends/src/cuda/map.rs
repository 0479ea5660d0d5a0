//! Launches the kernels that store or combine a formula's values.

use samebits_core::op::{self, Fold, Map, Per};
use samebits_core::{DType, Result};
use samebits_cuda::Address;
use samebits_cuda::args::{Divisor, Encoding, FoldTermsArgs, Laid, MapArgs, Quads, Terms};
use samebits_cuda::constants::{FOLD_COLUMNS, FOLD_ROWS};
use samebits_cuda::kernels::{self, THREADS};

use super::{Cuda, address, out_address};
use crate::lasting::lasting;

pub(super) const WARP: usize = 32;
/// The most partial totals of a column that one thread block finishes.
const FINISHED_PARTIALS: usize = 256;

/// How threads cover a matrix, and the thread blocks that it takes.
fn quads(rows: usize, cols: usize) -> (Quads, usize) {
    let across = cols.div_ceil(4);
    let lanes = across.next_power_of_two().min(WARP);
    let tiles_across = across.div_ceil(lanes);
    let quads =
        Quads { tiles_across: Divisor::new(tiles_across.max(1)), log2_lanes: lanes.ilog2() };
    (quads, rows.div_ceil(THREADS / lanes) * tiles_across)
}

pub(super) fn laid(values: Address, dtype: DType, strides: [usize; 4]) -> Laid {
    Laid {
        values,
        strides: strides.map(|stride| stride as u64),
        kind: Encoding::from(dtype).kind,
        element_bytes: dtype.size() as u32,
        is_integer: dtype.is_integer(),
    }
}

/// A box without inputs.
fn bare([first, second, third, cols]: [usize; 4]) -> Terms {
    let [second_side, third_side] = [second, third].map(|side| Divisor::new(side.max(1)));
    Terms {
        rows: (first * second * third) as u32,
        cols: cols as u32,
        second: second_side,
        third: third_side,
        ..Terms::default()
    }
}

pub(super) fn terms(op: &op::Terms<'_>) -> Result<Terms> {
    let key = op.key.map_or(Ok(Address::NONE), address)?;
    // The sides of a box without rows may be too long to divide by.
    let shape = if op.matrix()[0] == 0 { [0, 1, 1, op.shape[3]] } else { op.shape };
    let mut terms = Terms { parameters: op.parameters, key, ..bare(shape) };
    for (slot, input) in terms.inputs.iter_mut().zip(op.inputs) {
        if let Some(op::Laid { values, strides }) = input {
            *slot = laid(address(values)?, values.dtype, strides);
        }
    }
    Ok(terms)
}

impl Cuda {
    pub(super) fn launch_map(&self, op: &Map<'_>) -> Result<()> {
        let [rows, cols] = op.terms.matrix();
        let ((quads, blocks), out) =
            (quads(rows, cols), laid(out_address(&op.out)?, op.out.dtype, op.out_strides));
        self.launch(
            &kernels::map(lasting(op.terms.formula)),
            blocks,
            MapArgs { terms: terms(&op.terms)?, out, quads },
        )
    }

    /// Each pass leaves partial totals in the layout of its terms, until each result has only one.
    pub(super) fn launch_fold(&self, op: &Fold<'_>) -> Result<()> {
        let (mut formula, mut terms, mut scratch) =
            (lasting(op.terms.formula), terms(&op.terms)?, Vec::new());
        loop {
            let [rows, cols] = [terms.rows, terms.cols].map(|len| len as usize);
            let partials = if op.per == Per::Row {
                cols.div_ceil(FOLD_COLUMNS)
            } else {
                rows.div_ceil(FOLD_ROWS)
            }
            .max(1);
            let is_last = partials == 1 || op.per == Per::Column && partials <= FINISHED_PARTIALS;
            let (quads, blocks) = quads(partials, cols);
            let mut args = FoldTermsArgs {
                terms,
                out: out_address(&op.out)?,
                quads,
                partials: partials as u32,
                divisor: if is_last { op.divisor } else { 1.0 },
                ..FoldTermsArgs::default()
            };
            if is_last && partials > 1 {
                let strips = quads.tiles_across.value as usize;
                (args.totals, args.counters) = (args.out, self.counters(strips, &mut scratch)?);
            }
            if partials > 1 {
                args.out = self.scratch(op.out.len * partials * size_of::<f32>(), &mut scratch)?;
            }
            let [rows, cols] = match op.per {
                Per::Row => {
                    self.launch_threads(
                        &kernels::fold(formula, op.per),
                        rows * partials * WARP,
                        args,
                    )?;
                    [rows, partials]
                }
                Per::Column => {
                    self.launch(&kernels::fold(formula, op.per), blocks, args)?;
                    [partials, cols]
                }
            };
            if is_last {
                return Ok(());
            }
            (formula, terms) = (formula.of_partial_totals(), bare([1, 1, rows, cols]));
            terms.inputs[0] = laid(args.out, DType::F32, [0, 0, cols, 1]);
        }
    }
}
