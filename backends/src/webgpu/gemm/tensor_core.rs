//! The tensor-core profiles.

use std::ops::Range;

use samebits_core::op::Gemm;
use samebits_core::{DType, Result, TensorCore};
use samebits_shaders::Kernel;

use super::{Cuts, SHORT_SPAN, Slice, is_paired, ranges};
use crate::webgpu::dispatch::Groups;
use crate::webgpu::plan::{Grid, Region};
use crate::webgpu::recorder::{Launch, Recorder};
use crate::webgpu::view::View;

impl Recorder<'_> {
    /// Leaves the total of one part of K in `totals`.
    pub(super) fn sum_on_tensor_core(
        &mut self,
        op: &Gemm<'_>,
        rule: TensorCore,
        cuts: Cuts,
        tile: &[Slice<'_>; 2],
        part: Range<usize>,
        totals: &View,
    ) -> Result<()> {
        let [Slice { side: a, items, rows }, Slice { side: b, rows: cols, .. }] = tile;
        let extent = [1, items.len(), rows.len(), cols.len()];
        if let Some(c) = op.c {
            let c = View::of(c)?.strided([0, op.c_stride(), op.n, 1]).from([
                0,
                items.start,
                rows.start,
                cols.start,
            ]);
            let views = [totals.strided([0, rows.len() * b.pitch, b.pitch, 1]), c, self.zero()];
            self.map(Kernel::Cast, extent, &views, &[])?;
        }
        let kernel = Kernel::GemmTensorCore { paired: is_paired(op) };
        let views =
            &[&a.packed, &b.packed, &a.spread_scale, &b.spread_scale, totals].map(View::whole);
        let (region, grid) =
            (Region { origin: [0; 4], extent }, Grid { run: [1, 1, 4, 4], slack: 0 });

        for k in ranges(part.clone(), cuts.depth) {
            tile.iter()
                .try_for_each(|slice| self.pack_for_tensor_core(op, cuts, slice, k.clone()))?;
            // A span that outlasts a step waits in the totals, as c does.
            let is_first = k.start == part.start;
            let continues = if is_first { op.c.is_some() } else { op.is_one_span() };
            let span = if op.is_one_span() { k.len() } else { op.span() };
            let folds_scales = op.folds_scales();
            let chip =
                [rule.block as u32, rule.aligned_bits, rule.result_bits, rule.min_exponent as u32];
            let sizes = [a.pitch, b.pitch, k.len(), cuts.depth, span, cuts.depth / SHORT_SPAN]
                .map(|size| size as u32);
            let flags = [is_first || continues, continues, folds_scales].map(u32::from);
            let launch =
                Launch { kernel, extent, views, args: &[&chip[..], &sizes, &flags].concat() };
            let work = cuts.summing.work(region.positions() * k.len() as u64);
            self.dispatch(&launch, &region, grid, Groups::Known(grid.groups(extent).1), work)?;
        }
        Ok(())
    }

    fn pack_for_tensor_core(
        &mut self,
        op: &Gemm<'_>,
        cuts: Cuts,
        slice: &Slice<'_>,
        k: Range<usize>,
    ) -> Result<()> {
        let (Slice { side, items, rows }, span) = (slice, op.span());
        self.spread_scales(slice, k.start / span..k.end.div_ceil(span), op.has_blocks())?;
        let word = if is_paired(op) { DType::F16 } else { DType::F32 };
        let views = [
            View::new(&side.packed.buffer, word, 0).strided([
                0,
                cuts.depth * side.pitch,
                side.pitch,
                1,
            ]),
            side.values.from([0, items.start, k.start, rows.start]),
            if op.scales_in_products() {
                side.spread_scale.repeating([span, 1])
            } else {
                self.one()
            },
        ];
        self.map(Kernel::GemmTensorPack, [1, items.len(), k.len(), rows.len()], &views, &[])
    }
}
