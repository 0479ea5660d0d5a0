//! GEMM. Each task owns a tile of D and walks all of K, so threads never wait for each other.

mod kernel;
mod normalize;
mod pack;
mod quads;
mod tensor_core;
mod tensor_sums;
mod tile;

use fearless_simd::Level;
use rayon::prelude::*;
use samebits_core::op::Gemm;
use samebits_core::{DType, Result, host};

use self::kernel::{Kernel, PANEL_ROWS};
pub(super) use self::kernel::{has_fma, is_wide};
use self::pack::Operand;
use self::tensor_core::TensorKernel;
use super::convert::Values;

/// The longest side of a tile. Operands are decoded once a tile, so larger is cheaper.
const TILE_SIDE: usize = 1056;
/// Multiply-adds that repay another task.
const TASK_WORK: usize = 1 << 19;

/// Everything that the tasks of one call share.
struct Problem<'a> {
    level: Level,
    kernel: Kernel,
    /// Takes the place of `kernel` under a tensor-core profile, on the same packed operands.
    tensor_kernel: Option<TensorKernel>,
    a: Operand<'a>,
    b: Operand<'a>,
    bias: Option<Values<'a>>,
    /// With its strides over items and rows.
    c: Option<(Values<'a>, [usize; 2])>,
    k: usize,
    part: usize,
    out: DType,
}

pub(super) fn gemm(level: Level, op: Gemm<'_>) -> Result<()> {
    let Gemm { batch, m, n, k, .. } = op;
    if op.out.len == 0 {
        return Ok(());
    }
    let problem = Problem {
        level,
        kernel: Kernel::new(level, &op)?,
        tensor_kernel: TensorKernel::new(level, &op),
        c: op.c.map(|c| Values::new(level, c)).transpose()?.map(|c| (c, [op.c_stride(), n])),
        a: Operand::new(level, &op.a, m, k)?,
        b: Operand::new(level, &op.b, n, k)?,
        bias: op.bias.map(|bias| Values::new(level, bias)).transpose()?,
        k,
        part: op.part(),
        out: op.out.dtype,
    };
    let [tile_rows, tile_cols] = tile_shape([batch, m, n, k], problem.kernel.panel_cols);
    let size = problem.out.size();
    let items = host::slice_mut::<u8>(op.out)?.par_chunks_mut(m * n * size);
    let items_per_task = TASK_WORK.div_ceil((m * n).saturating_mul(k.max(1)));
    items.enumerate().with_min_len(items_per_task).try_for_each(|(item, out)| {
        out.par_chunks_mut(tile_rows * n * size).enumerate().try_for_each(|(band, out)| {
            let mut tiles: Vec<Vec<&mut [u8]>> = Vec::new();
            tiles.resize_with(n.div_ceil(tile_cols), Vec::new);
            for row in out.chunks_mut(n * size) {
                let parts = row.chunks_mut(tile_cols * size);
                tiles.iter_mut().zip(parts).for_each(|(tile, part)| tile.push(part));
            }
            tiles.into_par_iter().enumerate().try_for_each(|(tile, mut rows)| {
                problem.compute_tile(item, [band * tile_rows, tile * tile_cols], &mut rows)
            })
        })
    })
}

/// The largest near-square tiles that give every thread an equal share.
fn tile_shape([batch, m, n, k]: [usize; 4], panel_cols: usize) -> [usize; 2] {
    let threads = rayon::current_num_threads();
    let worthwhile_tasks = (batch * m * n).saturating_mul(k.max(1)) / TASK_WORK;
    let (mut bands, mut columns) = (m.div_ceil(TILE_SIDE), n.div_ceil(TILE_SIDE));
    loop {
        let rows = m.div_ceil(bands).next_multiple_of(PANEL_ROWS);
        let cols = n.div_ceil(columns).next_multiple_of(panel_cols);
        let tasks = batch * m.div_ceil(rows) * n.div_ceil(cols);
        let is_balanced = 8 * tasks >= 7 * tasks.next_multiple_of(threads);
        let is_smallest = rows == PANEL_ROWS && cols == panel_cols;
        if is_balanced || is_smallest || tasks >= worthwhile_tasks {
            return [rows, cols];
        }
        if cols > panel_cols && cols >= rows || rows == PANEL_ROWS {
            columns += 1;
        } else {
            bands += 1;
        }
    }
}
