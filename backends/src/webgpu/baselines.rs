//! Runs the shaders that `samebits bench` times ours against. No op calls them.

use samebits_core::{DType, Input, Output, Result, ensure};
use samebits_shaders::{CopyShape, Kernel, PlainTiling};

use super::WebGpu;
use super::dispatch::Groups;
use super::elementwise::flat;
use super::plan::{Grid, MAX_GROUPS, Region};
use super::recorder::{Launch, Recorder};
use super::view::View;

const VECTOR_BYTES: usize = 16;
/// The longest side, and the most rows or k in a dispatch. Their product fits a binding.
const LONGEST_SIDE: usize = 8192;
const BAND: usize = 2048;

impl WebGpu {
    /// Copies the whole 16-byte vectors of `source`.
    pub fn plain_copy(&self, shape: CopyShape, source: Input<'_>, out: Output<'_>) -> Result<()> {
        let bytes = source.byte_range();
        ensure!(
            bytes.start == 0 && bytes == out.as_input().byte_range(),
            Shape,
            "the copy shader takes two buffers of one size"
        );
        let (per_group, len) = (shape.invocations * shape.vectors, bytes.len() / VECTOR_BYTES);
        let longest = (self.context.binding_bytes / VECTOR_BYTES).min(MAX_GROUPS * per_group);
        let views = [View::of_output(&out)?, View::of(source)?];
        self.record(|recorder| {
            for start in (0..len).step_by(longest) {
                let vectors = longest.min(len - start);
                let views = views.each_ref().map(|view| window(view, 4 * start, 4 * vectors));
                let groups = [vectors.div_ceil(per_group), 1, 1];
                recorder.plain(Kernel::PlainCopy(shape), &views, &[vectors as u32], groups)?;
            }
            Ok(())
        })
    }

    /// Aᵀ · B for square f32 matrices, summed as the driver likes unless `shielded`.
    pub fn plain_gemm(
        &self,
        tiling: PlainTiling,
        shielded: bool,
        [a, b]: [Input<'_>; 2],
        out: Output<'_>,
    ) -> Result<()> {
        let side = out.len.isqrt();
        let is_square =
            |it: &Input<'_>| (it.dtype, it.offset, it.len) == (DType::F32, 0, side * side);
        ensure!(
            side.is_multiple_of(4)
                && side <= LONGEST_SIDE
                && [a, b, out.as_input()].iter().all(is_square),
            Shape,
            "the plain GEMM takes f32 squares whose side is a multiple of 4, up to {LONGEST_SIDE}"
        );
        let (a, b, out) = (View::of(a)?, View::of(b)?, View::of_output(&out)?);
        let bands = || (0..side).step_by(BAND).map(|start| (start, BAND.min(side - start)));
        self.record(|recorder| {
            for ((top, rows), (k, depth)) in
                bands().flat_map(|rows| bands().map(move |k| (rows, k)))
            {
                let views = [
                    window(&out, top * side, rows * side),
                    window(&a, k * side + top, (depth - 1) * side + rows),
                    window(&b, k * side, depth * side),
                ];
                let args = [side / 4, rows / 4, depth, (k > 0).into()].map(|arg| arg as u32);
                let groups = [side.div_ceil(tiling.side), rows.div_ceil(tiling.side), 1];
                recorder.stream.reserve(rows as f64 * side as f64 * depth as f64)?;
                recorder.plain(Kernel::PlainGemm { tiling, shielded }, &views, &args, groups)?;
            }
            Ok(())
        })
    }
}

/// Some words of a buffer. The first must be one at which a binding can start.
fn window(view: &View, start: usize, len: usize) -> View {
    View::new(&view.buffer, DType::F32, start).scalar().reaching(len - 1)
}

impl Recorder<'_> {
    fn plain(
        &mut self,
        kernel: Kernel,
        views: &[View],
        args: &[u32],
        groups: [usize; 3],
    ) -> Result<()> {
        let (extent, grid) = (flat(1), Grid::of([1; 4]));
        let (launch, region) =
            (Launch { kernel, extent, views, args }, Region { origin: [0; 4], extent });
        self.dispatch(&launch, &region, grid, Groups::Known(groups), 0.0)
    }
}
