//! Gather and scatter, as launches. The indexed tensor may be larger than a binding, so it goes by in
//! windows of rows.

use std::ops::Range;

use samebits_core::op::{Gather, Indices, Scatter};
use samebits_core::{DType, Input, Result};
use samebits_shaders::Kernel;
use samebits_shaders::constants::FAULT_INDEX;

use super::recorder::{Launch, Recorder};
use super::view::View;

/// The indices that an invocation of the scatter goes through in one launch.
pub(super) const SCATTER_ENTRIES: usize = 1 << 12;

/// 64-bit elements are read as their words.
fn in_words(view: View) -> View {
    if view.dtype.size() == 8 { view.as_words() } else { view }
}

impl Recorder<'_> {
    fn check_indices(&mut self, Indices { values, len, .. }: Indices<'_>) -> Result<()> {
        let indices = View::of(values)?.strided([0, 0, 1, 0]).as_words();
        // The check of targets, with 0 as the ignored one.
        self.check_labels(&indices, values.len, [len as u32, 0, 0, 0, 0, 0, 0, 0], FAULT_INDEX)
    }

    /// Cuts `rows` of `row_bytes` each into windows that leave a binding room for other axes.
    fn windows(&self, rows: usize, row_bytes: usize, most: usize) -> Vec<Range<usize>> {
        let height = (self.context.binding_bytes / 2 / row_bytes).clamp(1, most);
        (0..rows).step_by(height).map(|first| first..rows.min(first + height)).collect()
    }

    pub fn gather(&mut self, op: &Gather<'_>) -> Result<()> {
        let Indices { values, strides, shape: shape @ [_, count, inner], len } = op.indices;
        self.check_indices(op.indices)?;
        // Invocations run along the last axis, which should be a long one. A 64-bit element adds an axis
        // for its two words.
        let words = op.source.dtype.size().div_ceil(4);
        let arranged = |[outer, middle, last]: [usize; 3], unused, word| match (inner, words) {
            (1, 1) => [unused, unused, outer, middle],
            (_, 1) => [unused, outer, middle, last],
            (1, _) => [unused, outer, middle, word],
            _ => [outer, middle, last, word],
        };
        let elements = |input: Input<'_>, strides: [usize; 3]| -> Result<View> {
            let dtype = if words == 2 { DType::I32 } else { input.dtype };
            let view = View::new(input.buffer.storage()?, dtype, input.offset * words);
            Ok(view.strided(arranged(strides.map(|stride| stride * words), 0, 1)))
        };
        let out = elements(op.out.as_input(), [count * inner, inner, 1])?;
        let (source, pitch) = (elements(op.source, [len * inner, 0, 1])?, inner * words);
        let indices = View::of(values)?.strided(arranged(strides, 0, 0)).as_words();
        for rows in self.windows(len, inner * op.source.dtype.size(), usize::MAX) {
            let source = source.skip(rows.start * pitch).reaching((rows.len() - 1) * pitch);
            let args = [rows.start, rows.len(), pitch].map(|arg| arg as u32);
            let views = [out.clone(), source, indices.clone()];
            self.map(Kernel::Gather, arranged(shape, 1, 2), &views, &args)?;
        }
        Ok(())
    }

    pub fn scatter(&mut self, op: &Scatter<'_>) -> Result<()> {
        let Indices { values, strides, shape: [outer, count, inner], len } = op.indices;
        self.check_indices(op.indices)?;
        let (size, buckets) = (op.source.dtype.size(), op.buckets());
        let of_rows = |view: View, rows: &Range<usize>, [plane, pitch, step]: [usize; 3]| {
            let view = view.strided([0, plane, 0, step]).skip(rows.start * pitch);
            in_words(view.reaching((rows.len() - 1) * pitch))
        };
        for entries in self.windows(count, (inner * size).max(strides[1] * 8), SCATTER_ENTRIES) {
            for rows in self.windows(len, inner * size, usize::MAX) {
                let views = &[
                    of_rows(View::of_output(&op.out)?, &rows, [len * inner, inner, 1]),
                    of_rows(View::of(op.source)?, &entries, [count * inner, inner, 1]),
                    of_rows(View::of(values)?, &entries, strides),
                ];
                let (words, adds) = (size / 4, usize::from(op.adds));
                let sizes = [rows.start, rows.len(), inner * words, entries.len(), strides[1] * 2];
                let kind = [buckets, words, adds, (op.source.dtype == DType::F32).into()];
                let args = &Vec::from_iter(sizes.into_iter().chain(kind).map(|arg| arg as u32));
                let extent = [1, outer, buckets, inner];
                self.visit(&Launch { kernel: Kernel::Scatter, extent, views, args }, [1, 1])?;
            }
        }
        Ok(())
    }
}
