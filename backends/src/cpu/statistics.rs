//! Tensor statistics. The lanes of the definition are the lanes of the vectors.

use fearless_simd::{Level, dispatch};
use samebits_core::op::{Measure, Statistics};
use samebits_core::statistics_math::{self as math, EMPTY_EXTENT, Frame, LANES};
use samebits_core::{DType, Input, Result, host};

use super::block_range::block_ranges;
use super::convert::{Values, store};
use super::prefetch::Lookahead;
use super::{RUN, TASK};
use crate::threads;

const _: () = assert!(math::RUN.is_multiple_of(RUN));

struct Lanes<'a> {
    level: Level,
    x: Values<'a>,
    /// `x`, if it is integers.
    bytes: Option<&'a [u8]>,
    len: usize,
}

pub(super) fn statistics(level: Level, op: Statistics<'_>) -> Result<()> {
    let (x, len, out) = (Values::new(level, op.x)?, op.x.len, host::slice_mut::<u8>(op.out)?);
    let lanes = Lanes {
        level,
        x,
        bytes: (op.x.dtype == DType::U8).then(|| host::slice(op.x)).transpose()?,
        len,
    };
    let frame = |extent: Input<'_>| {
        host::slice::<f32>(extent)
            .map(|extent| Frame::new(std::array::from_fn(|field| extent[field]), len))
    };
    match op.measure {
        Measure::Extent => lanes.run(
            None,
            out,
            EMPTY_EXTENT,
            #[inline(always)]
            |totals, [x, _]| math::extend(totals, x),
        ),
        Measure::Spread(extent) => {
            let frame = frame(extent)?;
            lanes.run(
                None,
                out,
                [0.0; 2],
                #[inline(always)]
                move |totals, [x, _]| frame.spread(totals, x),
            );
        }
        Measure::Error { extent, y, limit } => {
            let (frame, y) = (frame(extent)?, Some(host::slice(y)?));
            let limit = limit.map_or(Ok(f32::INFINITY), |(scale, max)| {
                host::slice::<f32>(scale).map(|scale| scale[0] * max)
            })?;
            lanes.run(
                y,
                out,
                [0.0; 3],
                #[inline(always)]
                move |totals, pair| frame.error(totals, pair, limit),
            );
        }
        Measure::BlockRange(tiling) if !out.is_empty() => block_ranges(level, x, tiling, out),
        Measure::BlockRange(_) => {}
    }
    Ok(())
}

impl Lanes<'_> {
    fn run<const N: usize>(
        &self,
        y: Option<&[f32]>,
        out: &mut [u8],
        empty: [f32; N],
        add: impl Fn([f32; N], [f32; 2]) -> [f32; N] + Copy + Sync,
    ) {
        let chunks = [N * LANES * size_of::<f32>(), TASK.div_ceil(math::RUN)];
        threads::each_chunk(out, chunks, |run, out| {
            let scratch = &mut [0.0; RUN];
            let (mut totals, end) =
                (empty.map(|total| [total; LANES]), self.len.min((run + 1) * math::RUN));
            for piece in
                (run * math::RUN..end).step_by(RUN).map(|start| start..end.min(start + RUN))
            {
                let x = match self.bytes {
                    Some(bytes) => {
                        scratch
                            .iter_mut()
                            .zip(&bytes[piece.clone()])
                            .for_each(|(x, &byte)| *x = byte.into());
                        &scratch[..piece.len()]
                    }
                    None => self.x.run(piece.clone(), scratch),
                };
                let next = self.x.lookahead(piece.start + 2 * RUN);
                let y = y.map_or(x, |y| &y[piece]);
                totals = dispatch!(self.level, _simd => add_piece(totals, x, y, next, add));
            }
            store(self.level, totals.as_flattened(), DType::F32, out);
        });
    }
}

#[inline(always)]
fn add_piece<const N: usize>(
    mut totals: [[f32; LANES]; N],
    x: &[f32],
    y: &[f32],
    mut next: Lookahead,
    add: impl Fn([f32; N], [f32; 2]) -> [f32; N],
) -> [[f32; LANES]; N] {
    #[inline(always)]
    fn add_row<const N: usize>(
        totals: &mut [[f32; LANES]; N],
        x: &[f32],
        y: &[f32],
        add: &impl Fn([f32; N], [f32; 2]) -> [f32; N],
    ) {
        for (lane, (&x, &y)) in (0..LANES).zip(x.iter().zip(y)) {
            let mut own = [0.0; N];
            own.iter_mut().zip(&*totals).for_each(|(own, field)| *own = field[lane]);
            totals.iter_mut().zip(add(own, [x, y])).for_each(|(field, total)| field[lane] = total);
        }
    }
    let ((x_rows, x_rest), (y_rows, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
    for (x, y) in x_rows.iter().zip(y_rows) {
        next.fetch::<[f32; LANES]>();
        add_row(&mut totals, x, y, &add);
    }
    let mut ragged = totals;
    add_row(&mut ragged, x_rest, y_rest, &add);
    ragged
}
