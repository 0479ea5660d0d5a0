//! Small matrices, laid side by side in few launches.

use samebits_core::op::{Join, Piece};
use samebits_core::{MAX_INPUTS, Result};
use samebits_shaders::Kernel;

use super::recorder::Recorder;
use super::view::View;

/// The most elements of a piece that shares a launch. For a larger one, the plain copy is worth its own.
const LARGEST_SHARING: usize = 1 << 18;

impl Recorder<'_> {
    pub fn join(&mut self, Join { rows, pieces, out }: &Join<'_>) -> Result<()> {
        let mut rest = View::of_output(out)?.matrix(out.len / rows);
        let most_bytes = self.context.binding_bytes / 2;
        // The planner cannot cut a piece's columns, since it takes them for one position.
        let shares = |it: &Piece<'_>| {
            rows * it.cols <= LARGEST_SHARING && reach(it) * out.dtype.size() <= most_bytes
        };
        let runs = pieces.chunk_by(|left, right| shares(left) && shares(right));
        for group in runs.flat_map(|run| run.chunks(MAX_INPUTS)) {
            let extent = [1, 1, *rows, group.iter().map(|piece| piece.cols).sum()];
            if let &[Piece { values, strides: [down, across], .. }] = group {
                let views = [rest.clone(), View::of(values)?.strided([0, 0, down, across])];
                self.map(Kernel::Copy, extent, &views, &[])?;
            } else {
                let (mut views, mut args, mut left) = (vec![rest.clone()], Vec::new(), 0);
                for piece @ &Piece { values, cols, strides: [down, across] } in group {
                    views.push(View::of(values)?.strided([0, 0, down, 0]).reaching(reach(piece)));
                    args.extend([left as u32, across as u32, 0, 0]);
                    left += cols;
                }
                // The others start past every column.
                views.resize(1 + MAX_INPUTS, self.zero());
                args.resize(4 * MAX_INPUTS, u32::MAX);
                self.map(Kernel::Join, extent, &views, &args)?;
            }
            rest = rest.skip(extent[3]);
        }
        Ok(())
    }
}

/// The elements from the first of a row to its last.
fn reach(piece: &Piece<'_>) -> usize {
    (piece.cols - 1) * piece.strides[1]
}
