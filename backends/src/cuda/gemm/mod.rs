//! Launches GEMM: chooses a kernel, prepares the operands for it, and deals out a split K.

mod admission;
mod choice;
mod classes;
mod operands;
mod tensor_map;
mod trial;

use samebits_core::op::Gemm;
use samebits_core::{Result, TensorCore};
use samebits_cuda::args::{
    self, Epilogue, FoldArgs, LineScales, MmaArgs, PanelGemmArgs, Product, WgmmaArgs,
};
use samebits_cuda::constants::{KIND_F32, PACK_FACTORS, PACK_FLOATS};
use samebits_cuda::gemm::{self as kernels, EMULATE_TILE, F32_TILE, TensorKernel, Wgmma};
use samebits_cuda::{Address, Field, Kernel};

pub(super) use self::admission::TensorCores;
use self::operands::Operands;
use super::{Cuda, out_address};

/// The parts of a split K run side by side as far as their totals fit in this much scratch.
const SPLIT_BYTES: usize = 512 << 20;

/// What sums the products.
#[derive(Debug, Clone, Copy)]
enum Method {
    F32,
    Emulating(TensorCore),
    Native(TensorKernel),
}

impl Cuda {
    pub(super) fn launch_gemm(&self, op: &Gemm<'_>) -> Result<()> {
        if op.out.len == 0 {
            return Ok(());
        }
        self.multiply(op, self.choose_method(op)?)
    }

    fn multiply(&self, op: &Gemm<'_>, method: Method) -> Result<()> {
        let mut operands = Operands::new(self, op);
        let [scale_a, scale_b] = operands.line_scales()?;
        let product = Product {
            epilogue: Epilogue {
                out: out_address(&op.out)?,
                bias: operands.as_f32(op.bias)?,
                scale_a,
                scale_b,
                kind: args::Encoding::from(op.out.dtype).kind,
            },
            c: operands.as_f32(op.c)?,
            c_stride: op.c_stride() as u64,
            batch: op.batch as u32,
            m: op.m as u32,
            n: op.n as u32,
            k: op.k as u32,
            part_len: op.part() as u32,
            first_part: 0,
        };
        if op.k == 0 {
            return self.add_parts(op, product, Address::NONE, 0);
        }

        let log2_span = op.span().ilog2();
        let span_mask = if op.is_one_span() { u32::MAX } else { op.span() as u32 - 1 };
        let sum = Sum { cuda: self, op, product };
        let mut on_panels = |kernel, tile, form, unit| {
            let (operands, scales) = (operands.panels(form)?, operands.span_scales(false)?);
            let args = PanelGemmArgs { product, operands, scales, log2_span, span_mask, unit };
            sum.run(&kernel, [tile; 2], |product, tiles| (tiles, PanelGemmArgs { product, ..args }))
        };
        match method {
            Method::F32 => on_panels(
                kernels::f32_profile(),
                F32_TILE,
                PACK_FLOATS,
                args::TensorCore::default(),
            ),
            Method::Emulating(rule) => {
                on_panels(kernels::emulate(rule.block), EMULATE_TILE, PACK_FACTORS, rule.into())
            }
            Method::Native(kernel) => match kernel {
                TensorKernel::Mma(mma) => {
                    let (operands, scales) =
                        (operands.rows()?, operands.span_scales(mma.block_scaled)?);
                    let args = MmaArgs { product, operands, scales, log2_span, span_mask };
                    sum.run(&mma.kernel(), kernel.tile(), |product, tiles| {
                        (tiles, MmaArgs { product, ..args })
                    })
                }
                TensorKernel::Wgmma(wgmma) => {
                    // On trial, one thread block takes every tile, so that it goes round its loops.
                    let blocks =
                        if self.admission.is_twin() { 1 } else { self.card.multiprocessors };
                    let args = self.wgmma_args(op, wgmma, &mut operands)?;
                    sum.run(&wgmma.kernel(), kernel.tile(), |product, tiles| {
                        (tiles.min(blocks), WgmmaArgs { product, tiles: tiles as u32, ..args })
                    })
                }
            },
        }
    }

    fn wgmma_args(
        &self,
        op: &Gemm<'_>,
        wgmma: Wgmma,
        operands: &mut Operands<'_>,
    ) -> Result<WgmmaArgs> {
        let (rows, scales) = (operands.rows()?, operands.span_scales(false)?);
        let (mut args, tile) = (WgmmaArgs::default(), TensorKernel::Wgmma(wgmma).tile());
        for (side, len) in [op.m, op.n].into_iter().enumerate() {
            let size = wgmma.types[side].size();
            args.maps[side] = self.map_rows(rows[side], size, [op.k, len, op.batch], tile[side])?;
            args.is_batched[side] = rows[side].item_bytes > 0;
            if wgmma.spans.are_scaled() {
                let piece = [tile[side], wgmma.spans.per_stage()];
                args.maps[2 + side] = self.map_panel(scales[side], op.batch, piece)?;
                args.is_batched[2 + side] = scales[side].item_stride > 0;
            }
        }
        Ok(args)
    }

    fn add_parts(
        &self,
        op: &Gemm<'_>,
        product: Product,
        planes: Address,
        count: usize,
    ) -> Result<()> {
        let args = FoldArgs { product, planes, count: count as u32 };
        self.launch_threads(&kernels::fold(), op.batch * op.m * op.n.div_ceil(4), args)
    }
}

/// Runs a GEMM kernel over all parts of K.
struct Sum<'a> {
    cuda: &'a Cuda,
    op: &'a Gemm<'a>,
    product: Product,
}

impl Sum<'_> {
    /// `plan` gives the thread blocks and the arguments for so many tiles.
    fn run<A: Field>(
        &self,
        kernel: &Kernel<A>,
        tile: [usize; 2],
        plan: impl Fn(Product, usize) -> (usize, A),
    ) -> Result<()> {
        let Self { cuda, op, product } = *self;
        let launch = |product, parts: usize| {
            let tiles = parts * choice::tiles(op, tile);
            super::launch::ensure_fits_a_grid(kernel.variant(), tiles)?;
            let (blocks, args) = plan(product, tiles);
            cuda.launch(kernel, blocks, args)
        };
        if op.parts() == 1 {
            return launch(product, 1);
        }

        let one = LineScales { values: cuda.one.address, ..LineScales::default() };
        let bare = |out, first_part: usize| Product {
            epilogue: Epilogue {
                out,
                bias: Address::NONE,
                scale_a: one,
                scale_b: one,
                kind: KIND_F32,
            },
            first_part: first_part as u32,
            ..product
        };
        let plane = op.out.len * size_of::<f32>();
        let group = (cuda.options.split_bytes.unwrap_or(SPLIT_BYTES) / plane).clamp(1, op.parts());
        // From the second group on, the first plane holds the sum so far.
        let (mut planes, mut held, mut done) = (cuda.context.allocate(group * plane)?, 0, 0);
        loop {
            let parts = group.min(op.parts() - done);
            launch(bare(planes.address + held * plane, done), parts)?;
            done += parts;
            if done == op.parts() {
                return cuda.add_parts(op, product, planes.address, held + parts);
            }
            let next = cuda.context.allocate((1 + group) * plane)?;
            cuda.add_parts(op, bare(next.address, 0), planes.address, held + parts)?;
            (planes, held) = (next, 1);
        }
    }
}
