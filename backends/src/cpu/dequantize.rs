//! Codes times scales.

use fearless_simd::{Level, dispatch};
use samebits_core::op::Dequantize;
use samebits_core::{Result, host};

use super::convert::{Values, store};
use super::pieces::{flattened, pieces};
use super::prefetch::Lookahead;
use super::{RUN, TASK};
use crate::threads;

pub(super) fn dequantize(level: Level, op: Dequantize<'_>) -> Result<()> {
    let (codes, scales) = (Values::new(level, op.codes)?, Values::new(level, op.scale)?);
    let (tiling, dtype) = (flattened(op.tiling), op.out.dtype);
    let size = dtype.size();
    threads::each_chunk(host::slice_mut::<u8>(op.out)?, [TASK * size, 1], |task, out| {
        let (mut values, mut scratch) = ([0.0; RUN], [0.0; RUN]);
        let first = task * TASK;
        for piece in pieces(tiling, first..first + out.len() / size) {
            let values = &mut values[..piece.positions.len()];
            let out = &mut out[(piece.positions.start - first) * size..][..values.len() * size];
            // The result's lines arrive while the codes are widened.
            Lookahead(out.as_ptr()).fetch_bytes(out.len());
            codes.widen(piece.positions.start, values);
            let blocks = piece.block..piece.block + piece.blocks(tiling.block_cols);
            let scales = scales.run(blocks, &mut scratch);
            dispatch!(level, _simd => if tiling.block_cols == 1 {
                values.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
            } else {
                for (scale, block) in scales.iter().zip(piece.by_block(tiling.block_cols)) {
                    values[block].iter_mut().for_each(|value| *value *= scale);
                }
            });
            store(level, values, dtype, out);
        }
    });
    Ok(())
}
