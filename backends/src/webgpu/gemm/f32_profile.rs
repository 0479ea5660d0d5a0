//! The `f32` profile: the native kernel where it is safe, and the integer kernel for the rest.

use std::ops::Range;

use samebits_core::op::{Gemm, GemmOperand};
use samebits_core::{DType, Result};
use samebits_shaders::{GemmVariant, Kernel, Products, TileShape};
use wgpu::BufferUsages;

use super::{Cuts, GROUP_SIDE, SHORT_SPAN, Slice, is_paired, ranges};
use crate::webgpu::admission::Variant;
use crate::webgpu::budget::Summing;
use crate::webgpu::context::STORAGE;
use crate::webgpu::dispatch::Groups;
use crate::webgpu::plan::{Grid, Region};
use crate::webgpu::recorder::{Launch, Recorder};
use crate::webgpu::view::View;

/// The values of k that the staged kernel takes at once.
const STAGED_DEPTH: usize = 16;

/// Whether scaling a span needs no rounding.
fn has_power_of_two_scales(op: &Gemm<'_>) -> bool {
    let is_power_of_two =
        |side: &GemmOperand<'_>| side.scale.is_none_or(|scale| scale.dtype == DType::U8);
    !op.has_blocks() || [op.a, op.b].iter().all(is_power_of_two)
}

/// Values of k in a packed line.
fn per_line(op: &Gemm<'_>) -> usize {
    1 + usize::from(is_paired(op, Summing::Integer))
}

impl Recorder<'_> {
    fn native_kernel(&self, op: &Gemm<'_>, products: Products) -> Kernel {
        let variant = GemmVariant { products, power_of_two_scales: has_power_of_two_scales(op) };
        Kernel::GemmNative(variant, self.gpu.tiles)
    }

    /// The fastest kernel that is right for these types and has passed its trial.
    pub(super) fn summing_in_f32(&self, op: &Gemm<'_>) -> Result<Summing> {
        let modest = match op.types().contains(&DType::F32) {
            true => Products::BuiltFma,
            false if per_line(op) == 2 => Products::Paired,
            false => Products::Exact,
        };
        for products in modest.quicker().into_iter().chain([modest]) {
            if self.gpu.admits(Variant::native(self.native_kernel(op, products)))? {
                return Ok(Summing::Native(products));
            }
        }
        Ok(Summing::Integer)
    }

    fn pack(
        &mut self,
        op: &Gemm<'_>,
        slice: &Slice<'_>,
        k: Range<usize>,
        repair: &View,
    ) -> Result<()> {
        let (Slice { side, items, rows }, span) = (slice, op.span());
        let (corner, [_, _, spans, block_rows]) =
            ([0, items.start, k.start, rows.start], side.scale.layout.repeats);
        let scale = side.scale.repeating([spans * span, block_rows]).from(corner);
        let views = &[
            side.packed.repeating([per_line(op), 1]),
            side.bounds.clone(),
            side.spread_scale.repeating([span, 1]),
            repair.whole(),
            side.values.from(corner),
            if op.has_blocks() { scale } else { self.one() },
        ];
        let (extent, args) = ([1, items.len(), k.len(), rows.len()], &[side.pitch as u32]);
        self.visit(&Launch { kernel: Kernel::GemmPack, extent, views, args }, [SHORT_SPAN, 1])?;
        let stage =
            if self.gpu.tiles == TileShape::Direct { 1 } else { STAGED_DEPTH / per_line(op) };
        self.pad_lines(slice, k.len().div_ceil(per_line(op)), stage)
    }

    /// Leaves the total of one part of K in `totals`.
    pub(super) fn sum_in_f32(
        &mut self,
        op: &Gemm<'_>,
        cuts: Cuts,
        tile: &[Slice<'_>; 2],
        part: Range<usize>,
        totals: &View,
    ) -> Result<()> {
        let [Slice { side: a, items, rows }, Slice { side: b, rows: cols, .. }] = tile;
        // Bounds only grow within a part, so a total that has left the native range stays out of it.
        self.fill(&a.bounds, &self.zero())?;
        let repair =
            &View::new(&self.stream.lease(12, STORAGE | BufferUsages::INDIRECT)?, DType::I32, 0);
        let integer_only = cuts.summing == Summing::Integer;
        let views =
            [&a.packed, &b.packed, &a.spread_scale, &b.spread_scale, &a.bounds, totals, repair]
                .map(View::whole);
        let extent = [1, items.len(), rows.len(), cols.len()];
        let (region, grid) = (Region { origin: [0; 4], extent }, Grid { run: [1; 4], slack: 0 });
        let integer_groups = grid.groups(extent).1;
        let native_groups =
            [cols.len().div_ceil(GROUP_SIDE), rows.len().div_ceil(GROUP_SIDE), items.len()];
        let per_line = per_line(op);
        // The product of two f32 scales has 23 more bits below its leading one.
        let depth_limit = if has_power_of_two_scales(op) { 126 } else { 126 - 23 };

        for k in ranges(part.clone(), cuts.depth) {
            tile.iter().try_for_each(|slice| self.pack(op, slice, k.clone(), repair))?;
            let [x, y, z] = integer_groups;
            let fresh = k.start == part.start;
            let args = &[
                x,
                y,
                z,
                integer_only.into(),
                rows.len(),
                a.pitch,
                b.pitch,
                k.len().div_ceil(per_line),
                cuts.depth / per_line,
                op.span() / per_line,
                cuts.depth / SHORT_SPAN,
                per_line - 1,
                fresh.into(),
                depth_limit,
                b.bounds.layout.offset,
            ]
            .map(|arg| arg as u32);
            let integer = Launch { kernel: Kernel::GemmInteger, extent, views: &views[..6], args };
            let work = cuts.summing.work(region.positions() * k.len() as u64);
            if let Summing::Native(products) = cuts.summing {
                let native = Launch {
                    kernel: self.native_kernel(op, products),
                    extent,
                    views: &views,
                    args,
                };
                self.dispatch(&native, &region, grid, Groups::Known(native_groups), work)?;
                self.dispatch(
                    &integer,
                    &region,
                    grid,
                    Groups::Indirect(repair.buffer.first().clone()),
                    0,
                )?;
            } else {
                self.dispatch(&integer, &region, grid, Groups::Known(integer_groups), work)?;
            }
        }
        Ok(())
    }
}
