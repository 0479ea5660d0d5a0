//! Launches the elementwise skeleton, and sums of chosen rows.

use samebits_core::op::{self, Fold, Map, Per, SumRows};
use samebits_core::{DType, Result};
use samebits_cuda::Address;
use samebits_cuda::args::{
    Constants, Divisor, Encoding, FoldTermsArgs, Laid, MapArgs, Quads, SumRowsArgs, Terms,
};
use samebits_cuda::constants::{FOLD_COLUMNS, FOLD_ROWS};
use samebits_cuda::kernels::{self, THREADS};

use super::{Cuda, address, out_address};

const WARP: usize = 32;

/// How threads cover a matrix, and the thread blocks that it takes.
fn quads(rows: usize, cols: usize) -> (Quads, usize) {
    let across = cols.div_ceil(4);
    let lanes = across.next_power_of_two().min(WARP);
    let tiles_across = across.div_ceil(lanes);
    let quads =
        Quads { tiles_across: Divisor::new(tiles_across.max(1)), log2_lanes: lanes.ilog2() };
    (quads, rows.div_ceil(THREADS / lanes) * tiles_across)
}

fn laid(values: Address, dtype: DType, [first, second, third, last]: [usize; 4]) -> Laid {
    let strides = [first, second, third].map(|stride| stride as u64);
    Laid { values, strides, kind: Encoding::from(dtype).kind, runs_along_rows: last == 1 }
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

fn terms(op: &op::Terms<'_>) -> Result<Terms> {
    let samebits_core::layer_math::Constants { k, key, threshold } = op.constants;
    // The sides of a box without rows may be too long to divide by.
    let shape = if op.matrix()[0] == 0 { [0, 1, 1, op.shape[3]] } else { op.shape };
    let mut terms = Terms { constants: Constants { k, key, threshold }, ..bare(shape) };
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
            &kernels::map(op.terms.function),
            blocks,
            MapArgs { terms: terms(&op.terms)?, out, quads },
        )
    }

    /// Each pass leaves partial totals in the layout of its terms, until each result has only one.
    pub(super) fn launch_fold(&self, op: &Fold<'_>) -> Result<()> {
        let (mut function, mut terms, mut scratch) =
            (op.terms.function, terms(&op.terms)?, Vec::new());
        loop {
            let [rows, cols] = [terms.rows, terms.cols].map(|len| len as usize);
            let partials = if op.per == Per::Row {
                cols.div_ceil(FOLD_COLUMNS)
            } else {
                rows.div_ceil(FOLD_ROWS)
            }
            .max(1);
            let (out, divisor) = match partials {
                1 => (out_address(&op.out)?, op.divisor),
                _ => (self.scratch(op.out.len * partials * size_of::<f32>(), &mut scratch)?, 1.0),
            };
            let (quads, blocks) = quads(partials, cols);
            let args = FoldTermsArgs { terms, out, quads, partials: partials as u32, divisor };
            let [rows, cols] = match op.per {
                Per::Row => {
                    self.launch_threads(
                        &kernels::fold(function, op.per),
                        rows * partials * WARP,
                        args,
                    )?;
                    [rows, partials]
                }
                Per::Column => {
                    self.launch(&kernels::fold(function, op.per), blocks, args)?;
                    [partials, cols]
                }
            };
            if partials == 1 {
                return Ok(());
            }
            (function, terms) = (function.of_partial_totals(), bare([1, 1, rows, cols]));
            terms.inputs[0] = laid(out, DType::F32, [0, 0, cols, 1]);
        }
    }

    pub(super) fn launch_sum_rows(&self, op: &SumRows<'_>) -> Result<()> {
        let lists = [op.starts, op.sources].concat();
        let memory = self.context.allocate(size_of_val(&lists[..]))?;
        self.context.upload(memory.address, bytemuck::cast_slice(&lists))?;
        let (quads, blocks) = quads(op.rows(), op.cols);
        let args = SumRowsArgs {
            x: address(op.x)?,
            out: out_address(&op.out)?,
            starts: memory.address,
            sources: memory.address + size_of_val(op.starts),
            quads,
            rows: op.rows() as u32,
            cols: op.cols as u32,
            x_kind: Encoding::from(op.x.dtype).kind,
            out_kind: Encoding::from(op.out.dtype).kind,
            zero: op.zero(),
        };
        self.launch(&kernels::sum_rows(), blocks, args)
    }
}
