//! A layer's FP8 copies of a matrix, from one reading of it.

use samebits_core::op::{Passes, QuantizeCopies, ScaledBy, Source, product};
use samebits_core::{Block, DType, Format, Result};
use samebits_cuda::args::{Coded, Divisor, Encoding, QuantizeCopiesArgs, Rule};
use samebits_cuda::constants::{CODES, COUNTER_OF_STRIPS, FOLD_COLUMNS, TILE_ELEMENTS};
use samebits_cuda::{Address, kernels};

use super::passes::listed;
use crate::cuda::launch::Blocks;
use crate::cuda::{Cuda, address, out_address};

/// The rows of the two shapes of tile.
const SQUARE: usize = 128;
const FLAT: usize = 32;
/// The most thread blocks that every card with clusters puts in one.
const MAX_CLUSTER: usize = 8;
/// Each thread block of a cluster reads all the others' totals, so few are better. Two of this size
/// still share a multiprocessor.
const AMPLE_SLAB_BYTES: usize = 64 << 10;

/// How thread blocks share the matrix.
struct Slabs {
    rows: usize,
    cols: usize,
    /// Those that wait for each other.
    cluster: usize,
    /// What each holds in shared memory.
    bytes: usize,
}

fn sides(block: Block) -> [usize; 2] {
    if let Block::Tile(rows, cols) = block { [rows, cols] } else { [1; 2] }
}

impl Cuda {
    /// For a source that is computed. A norm needs whole rows in a cluster, so it takes flat tiles if it can.
    fn slabs_for(&self, op: &QuantizeCopies<'_>, passes: &Passes<'_>) -> Option<Slabs> {
        let (last, [_, cols]) = (passes.last(), op.shape);
        let x = last.terms.inputs[0].filter(|_| last.earlier[0].is_none())?;
        if x.values.dtype != last.out.dtype || x.strides[3] != 1 || last.terms.shape[..2] != [1; 2]
        {
            return None;
        }
        let is_norm = passes.0.len() > 1;
        let is_tall = op.copies.iter().any(|copy| sides(copy.block)[0] > FLAT);
        let rows = if is_norm && !is_tall && cols > SQUARE { FLAT } else { SQUARE };
        let (tile_cols, size) = (TILE_ELEMENTS / rows, x.values.dtype.size());
        let (own_cols, cluster) = match is_norm {
            false => (tile_cols, 1),
            true if self.card.target.has_clusters() => {
                let least = (AMPLE_SLAB_BYTES / (rows * size)).min(cols);
                let share =
                    cols.div_ceil(MAX_CLUSTER).max(least).next_power_of_two().max(tile_cols);
                (share, cols.div_ceil(share))
            }
            true => (cols.next_multiple_of(tile_cols), 1),
        };
        Some(Slabs { rows, cols: own_cols, cluster, bytes: rows * own_cols * size })
    }

    pub(super) fn launch_quantize_copies(&self, op: &QuantizeCopies<'_>) -> Result<bool> {
        let ([rows, cols], mut scratch) = (op.shape, Vec::new());
        let (before, dtype, slabs) = match &op.source {
            Source::Stored(x) => (
                Some(&[][..]),
                x.dtype,
                Some(Slabs { rows: SQUARE, cols: SQUARE, cluster: 1, bytes: 0 }),
            ),
            Source::Computed(passes) => {
                let before = listed(passes, &kernels::BEFORE_QUANTIZING)
                    .filter(|_| op.column_sums.is_none());
                (before, passes.last().out.dtype, self.slabs_for(op, passes))
            }
        };
        let Some((before, slabs)) = before.zip(slabs) else { return Ok(false) };
        let kernel = kernels::quantize_copies(before, self.card.target);
        if slabs.bytes > kernel.variant().shared_bytes
            || !matches!(op.format, Format::E4m3 | Format::E5m2)
            || !self.may_use(kernel.variant())?
        {
            return Ok(false);
        }

        let (bands, across, (rule, epsilon)) =
            (rows.div_ceil(slabs.rows), cols.div_ceil(slabs.cols), op.rule());
        let mut args = QuantizeCopiesArgs {
            counters: self.counters(COUNTER_OF_STRIPS + across, &mut scratch)?,
            rows: rows as u32,
            cols: cols as u32,
            kind: Encoding::from(dtype).kind,
            log2_across: (TILE_ELEMENTS / slabs.rows / CODES).ilog2(),
            slab_cols: slabs.cols as u32,
            slabs_across: Divisor::new(across),
            format: DType::from(op.format).into(),
            rule: Rule { max: op.target(), ..Rule::new(rule, op.format) },
            epsilon,
            has_one_scale: op.has_tensor_scales(),
            has_history: matches!(op.scaled_by, ScaledBy::History { .. }),
            marks_infinities: op.marks_infinities,
            ..QuantizeCopiesArgs::default()
        };
        match &op.source {
            Source::Stored(x) => args.x = address(*x)?,
            Source::Computed(passes) => {
                let run = slabs.cols.next_power_of_two().min(FOLD_COLUMNS);
                args.all = self.row_passes(passes, run, &mut scratch)?;
            }
        }
        if let ScaledBy::History { given, amax, .. } = &op.scaled_by {
            (args.given, args.amax) =
                (given.map_or(Ok(Address::NONE), address)?, out_address(amax)?);
        }
        let blocks =
            Blocks { count: bands * across, cluster: slabs.cluster, shared_bytes: slabs.bytes };
        if args.has_one_scale && args.given == Address::NONE {
            let amax = self.scratch(size_of::<f32>(), &mut scratch)?;
            self.launch_blocks(&kernel, blocks, QuantizeCopiesArgs { amax, ..args })?;
            args.measured = amax;
        }

        args.copies_wanted = op.copies.len() as u32;
        for (slot, copy) in args.copies.iter_mut().zip(&op.copies) {
            let [log2_rows, log2_cols] = sides(copy.block).map(usize::ilog2);
            let (codes, scale) = (out_address(&copy.codes)?, out_address(&copy.scale)?);
            *slot = Coded { codes, scale, log2_rows, log2_cols, is_turned: copy.is_turned };
        }
        if let Some(sums) = &op.column_sums {
            (args.sums, args.sums_kind) = (out_address(sums)?, Encoding::from(sums.dtype).kind);
            args.partial_sums =
                self.scratch(product(&[bands, cols, size_of::<f32>()]), &mut scratch)?;
        }
        self.launch_blocks(&kernel, blocks, args).map(|()| true)
    }
}
