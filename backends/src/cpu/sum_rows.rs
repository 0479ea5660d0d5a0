//! Sums of chosen rows.

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;
use samebits_core::op::SumRows;
use samebits_core::{Result, host};

use super::convert::{Values, store};
use super::{RUN, TASK};

pub(super) fn sum_rows(level: Level, op: SumRows<'_>) -> Result<()> {
    let SumRows { cols, starts, sources, .. } = op;
    let (x, dtype, zero) = (Values::new(level, op.x)?, op.out.dtype, op.zero());
    if cols == 0 {
        return Ok(());
    }
    let rows = host::slice_mut::<u8>(op.out)?
        .par_chunks_mut(cols * dtype.size())
        .zip(starts.par_windows(2));
    let buffers = || ([0.0; RUN], [0.0; RUN]);
    rows.with_min_len(TASK.div_ceil(cols)).for_each_init(buffers, |(sums, scratch), (out, part)| {
        for (strip, out) in out.chunks_mut(RUN * dtype.size()).enumerate() {
            let sums = &mut sums[..out.len() / dtype.size()];
            sums.fill(zero);
            for &source in &sources[part[0] as usize..part[1] as usize] {
                let start = source as usize * cols + strip * RUN;
                let terms = x.run(start..start + sums.len(), scratch);
                dispatch!(level, _simd => sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
            }
            store(level, sums, dtype, out);
        }
    });
    Ok(())
}
