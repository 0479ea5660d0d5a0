//! Tensor statistics, as launches.

use samebits_core::op::{Measure, Statistics};
use samebits_core::statistics_math::{EMPTY_EXTENT, LANES, RUN};
use samebits_core::{DType, Result};
use samebits_shaders::Kernel;

use super::elementwise::flat;
use super::recorder::{Launch, Recorder};
use super::view::View;

impl Recorder<'_> {
    pub fn statistics(&mut self, op: &Statistics<'_>) -> Result<()> {
        let (x, len, out) = (View::of(op.x)?, op.x.len, View::of_output(&op.out)?);
        let (extent, y, limit) = match op.measure {
            Measure::Extent => (self.zeros(DType::F32, EMPTY_EXTENT.len())?, x.clone(), None),
            Measure::Spread(extent) => (View::of(extent)?, x.clone(), None),
            Measure::Error { extent, y, limit } => (View::of(extent)?, View::of(y)?, limit),
            Measure::BlockRange(tiling) => {
                let [largest, inverted] = [(); 2].map(|()| self.zeros(DType::F32, op.out.len));
                let views = [out, largest?, inverted?];
                self.fold_magnitudes(op.x, 0, tiling, &views[1], false)?;
                self.fold_magnitudes(op.x, 0, tiling, &views[2], true)?;
                return self.map(Kernel::BlockRange, flat(op.out.len), &views, &[]);
            }
        };
        let (scale, max) = limit.map_or(Ok((self.one(), f32::INFINITY)), |(scale, max)| {
            View::of(scale).map(|scale| (scale.scalar(), max))
        })?;
        let width = op.measure.fields() * LANES;
        // The whole runs, and then the ragged one.
        for (first, runs, run) in [(0, len / RUN, RUN), (len / RUN, 1, len % RUN)]
            .into_iter()
            .filter(|&(.., run)| run > 0)
        {
            let in_runs =
                |view: &View| view.skip(first * RUN).strided([0, 0, RUN, 0]).reaching(run - 1);
            let views = [
                out.skip(first * width).matrix(width).reaching(width - LANES),
                in_runs(&x),
                in_runs(&y),
                extent.scalar().reaching(EMPTY_EXTENT.len() - 1),
                scale.clone(),
            ];
            let args =
                [op.measure.fields() as u32, run as u32, (len as f32).to_bits(), max.to_bits()];
            self.visit(
                &Launch {
                    kernel: Kernel::Statistics,
                    extent: [1, 1, runs, LANES],
                    views: &views,
                    args: &args,
                },
                [1, 1],
            )?;
        }
        Ok(())
    }
}
