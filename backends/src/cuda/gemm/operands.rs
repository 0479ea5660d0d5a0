//! Describes the operands of a GEMM to the kernels, and copies those that they cannot read in place.

use samebits_core::op::{Gemm, GemmOperand, product};
use samebits_core::{Input, Result, Tiling};
use samebits_cuda::args::{Condition, Divisor, Encoding, PackArgs, Packing, Panel, Rows, Strided};
use samebits_cuda::constants::{PACK_FLOATS, PACK_TILE};
use samebits_cuda::{Address, gemm as kernels};

use crate::cuda::context::Memory;
use crate::cuda::copy::Place;
use crate::cuda::{Cuda, address};

/// What vector loads and the copy engine need of a row's address.
const ROW_ALIGNMENT: usize = 16;

/// Whether they can take every row.
pub(super) fn is_aligned(first: Address, row_bytes: usize) -> bool {
    first.0.is_multiple_of(ROW_ALIGNMENT as u64) && row_bytes.is_multiple_of(ROW_ALIGNMENT)
}

/// Whether the tensor cores could read it as it is stored. They take no transposed FP8.
pub(super) fn is_transposed_half(side: &GemmOperand<'_>) -> bool {
    side.transposed && side.values.dtype.size() == 2
}

fn strided(x: Input<'_>, strides: [usize; 3], [rows, lines]: [usize; 2]) -> Result<Strided> {
    Ok(Strided {
        values: address(x)?,
        strides: strides.map(|stride| stride as u64),
        rows_per_element: Divisor::new(rows),
        lines_per_element: Divisor::new(lines),
        kind: Encoding::from(x.dtype).kind,
    })
}

#[derive(Clone, Copy)]
struct Side<'a> {
    operand: GemmOperand<'a>,
    tiling: Tiling,
}

impl Side<'_> {
    /// Its scales, as seen in lines of `line_len` elements of K.
    fn scales(&self, line_len: usize) -> Result<Strided> {
        let Self { operand, tiling } = self;
        let Some(scale) = operand.scale else { return Ok(Strided::default()) };
        let [item, row, line] = operand.scale_strides(tiling);
        // A stride of 0 tells a kernel that all rows have one scale.
        let strides = [item, if tiling.grid_rows > 1 { row } else { 0 }, line];
        strided(scale, strides, [tiling.block_rows, tiling.block_cols.div_ceil(line_len)])
    }
}

/// It owns the copies that it makes, so it must outlive the launches that read them.
pub(super) struct Operands<'a> {
    cuda: &'a Cuda,
    op: &'a Gemm<'a>,
    sides: [Side<'a>; 2],
    scratch: Vec<Memory>,
}

impl<'a> Operands<'a> {
    pub fn new(cuda: &'a Cuda, op: &'a Gemm<'a>) -> Result<Self> {
        let side = |operand: GemmOperand<'a>, rows| {
            operand.tiling(rows, op.k).map(|tiling| Side { operand, tiling })
        };
        Ok(Self { cuda, op, sides: [side(op.a, op.m)?, side(op.b, op.n)?], scratch: Vec::new() })
    }

    /// As f32.
    pub fn c(&mut self) -> Result<Address> {
        self.cuda.as_f32(self.op.c, &mut self.scratch)
    }

    pub fn bias(&self) -> Result<Strided> {
        self.op.bias.map_or(Ok(Strided::default()), |bias| strided(bias, [0, 1, 0], [1; 2]))
    }

    fn scales_if(&self, apply: bool, line_len: usize) -> Result<[Strided; 2]> {
        let [a, b] = self.sides;
        Ok(if apply { [a.scales(line_len)?, b.scales(line_len)?] } else { Default::default() })
    }

    /// The scales that are applied once, at the end.
    pub fn final_scales(&self) -> Result<[Strided; 2]> {
        self.scales_if(!self.op.has_blocks(), 1)
    }

    /// The others, with a line for each span.
    pub fn span_scales(&self) -> Result<[Strided; 2]> {
        self.scales_if(self.op.has_blocks(), self.op.span())
    }

    /// Gives a job its panel.
    fn with_room(&mut self, job: Packing, lines: usize) -> Result<(Packing, usize)> {
        let is_batched = job.source.strides[0] > 0 || job.scales_in_factors.strides[0] > 0;
        let items = if is_batched { self.op.batch } else { 1 };
        let width = (job.rows as usize).next_multiple_of(ROW_ALIGNMENT / size_of::<u32>());
        let bytes = product(&[items, lines, width, size_of::<u32>()]);
        let out = Panel {
            words: self.cuda.scratch(bytes, &mut self.scratch)?,
            item_stride: if is_batched { (lines * width) as u64 } else { 0 },
            lines: lines as u32,
            width: width as u32,
        };
        let tiles = items * lines.div_ceil(PACK_TILE) * width.div_ceil(PACK_TILE);
        Ok((Packing { out, tiles: tiles as u32, ..job }, tiles))
    }

    /// Panels of the values in the given form, and of the scales that spans are folded with.
    pub fn panels(&mut self, form: u32, condition: Condition) -> Result<[[Panel; 2]; 2]> {
        let (op, mut jobs, mut tiles) = (self.op, [[Packing::default(); 2]; 2], 0);
        let (in_factors, of_spans) =
            (self.scales_if(op.scales_in_products(), 1)?, self.span_scales()?);
        for (index, Side { operand, tiling }) in self.sides.into_iter().enumerate() {
            let values = Packing {
                source: strided(operand.values, operand.value_strides(&tiling), [1; 2])?,
                scales_in_factors: in_factors[index],
                rows: tiling.rows as u32,
                form,
                from: operand.values.dtype.into(),
                ..Packing::default()
            };
            let scales = op.folds_scales().then(|| Packing {
                source: of_spans[index],
                rows: values.rows,
                form: PACK_FLOATS,
                from: operand.scale.map(|scale| scale.dtype.into()).unwrap_or_default(),
                ..Packing::default()
            });
            let wanted = [Some((values, op.k)), scales.map(|job| (job, op.k.div_ceil(op.span())))];
            for (kind, (job, lines)) in wanted.into_iter().flatten().enumerate() {
                let (job, count) = self.with_room(job, lines)?;
                (jobs[kind][index], tiles) = (job, tiles + count);
            }
        }
        let [[a, b], [scales_a, scales_b]] = jobs;
        let args = PackArgs { jobs: [scales_b, scales_a, b, a], condition };
        self.cuda.launch(&kernels::pack(), tiles, args)?;
        Ok(jobs.map(|pair| pair.map(|job| job.out)))
    }

    /// The values in aligned rows. Most operands are that already, and are not copied.
    pub fn rows(&mut self, may_be_transposed: bool) -> Result<[Rows; 2]> {
        let [a, b] = self.sides;
        Ok([self.rows_of(a, may_be_transposed)?, self.rows_of(b, may_be_transposed)?])
    }

    fn rows_of(
        &mut self,
        Side { operand, tiling }: Side<'_>,
        may_be_transposed: bool,
    ) -> Result<Rows> {
        let Tiling { rows, cols: k, .. } = tiling;
        let (size, first) = (operand.values.dtype.size(), address(operand.values)?);
        let described = |values, lines: usize, row_bytes: usize, is_transposed| Rows {
            values,
            item_bytes: if operand.batched { (lines * row_bytes) as u64 } else { 0 },
            row_bytes: row_bytes as u64,
            is_transposed,
        };
        if !operand.transposed && is_aligned(first, k * size) {
            return Ok(described(first, rows, k * size, false));
        }
        if may_be_transposed && is_transposed_half(&operand) && is_aligned(first, rows * size) {
            return Ok(described(first, k, rows * size, true));
        }
        let items = if operand.batched { self.op.batch } else { 1 };
        let row_bytes = (k * size).next_multiple_of(ROW_ALIGNMENT);
        let copy = self.cuda.scratch(items * rows * row_bytes, &mut self.scratch)?;
        let [item, row, step] = operand.value_strides(&tiling);
        let from = Place { first, strides: [0, item, row, step] };
        let to = Place { first: copy, strides: [0, rows * row_bytes / size, row_bytes / size, 1] };
        self.cuda.copy_box([1, items, rows, k], size, from, to)?;
        Ok(described(copy, rows, row_bytes, false))
    }
}
