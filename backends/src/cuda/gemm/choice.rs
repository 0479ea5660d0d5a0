//! Which kernel runs a product. The choice changes its speed, and never its bits.

use samebits_core::op::Gemm;
use samebits_core::{Result, TensorCore};
use samebits_cuda::Instruction;
use samebits_cuda::gemm::{Mma, Spans, TENSOR_TILE, TensorKernel, Wgmma};

use super::Method;
use super::classes::Classes;
use crate::cuda::Cuda;

/// Multiply-adds from which the `f32` profile is worth a word about the tensor cores.
const HINT_FROM: usize = 1 << 27;
/// The time of a wide tile, in tenths of a narrow one's. It is twice the work on 1.5 times the bytes.
const WIDE_TILE_TENTHS: usize = 17;

pub(super) enum Choice {
    Settled(Method),
    /// For a kernel that has failed its trial on some classes of input. The card chooses.
    ByClasses {
        native: Method,
        admitted: Classes,
        fallback: Method,
    },
}

/// The tiles of one part of K.
pub(super) fn tiles(op: &Gemm<'_>, [rows, cols]: [usize; 2]) -> usize {
    op.batch * op.m.div_ceil(rows) * op.n.div_ceil(cols)
}

impl Cuda {
    pub(super) fn choose(&self, op: &Gemm<'_>) -> Result<Choice> {
        let Some(rule) = op.tensor_core() else {
            self.hint_at_tensor_cores(op);
            return Ok(Choice::Settled(Method::F32));
        };
        let (kernel, fallback) = (self.native_kernel(op, rule)?, Method::Emulating(rule));
        if kernel.is_none() && !self.options.emulating_only {
            self.tell_of_emulation(op);
        }
        let Some(kernel) = kernel.filter(|_| op.k > 0) else {
            return Ok(Choice::Settled(fallback));
        };
        let admitted = self.admitted(kernel, op)?;
        if admitted == Classes::NONE {
            return Ok(Choice::Settled(fallback));
        }
        let native = Method::Native(kernel, self.abilities(kernel, op)?);
        Ok(match admitted {
            Classes::ALL => Choice::Settled(native),
            _ => Choice::ByClasses { native, admitted, fallback },
        })
    }

    fn native_kernel(&self, op: &Gemm<'_>, rule: TensorCore) -> Result<Option<TensorKernel>> {
        let types = op.types();
        Ok(
            match self.card.target.instruction(rule, types).filter(|_| !self.options.emulating_only)
            {
                None => None,
                Some(Instruction::Mma) => {
                    Some(TensorKernel::Mma(Mma { types, block_scaled: op.scales_in_products() }))
                }
                Some(Instruction::Wgmma) => {
                    let b = op.b.tiling(op.n, op.k)?;
                    let in_squares = op.b.scale.is_none()
                        || b.grid_rows == 1
                        || b.block_rows.is_multiple_of(TENSOR_TILE);
                    let spans = match op.span() {
                        _ if op.fast => Spans::Chain,
                        _ if !op.has_blocks() => Spans::Plain,
                        128 if in_squares => Spans::ScaledInSquares,
                        span => Spans::Scaled(span),
                    };
                    let waves = |cols| {
                        (op.parts() * tiles(op, [TENSOR_TILE, cols]))
                            .div_ceil(self.card.multiprocessors)
                    };
                    let is_faster =
                        waves(2 * TENSOR_TILE) * WIDE_TILE_TENTHS < waves(TENSOR_TILE) * 10;
                    let wide = spans.can_be_wide()
                        && op.c.is_none()
                        && self.options.wide_tiles.unwrap_or(is_faster);
                    Some(TensorKernel::Wgmma(Wgmma { types, spans, wide }))
                }
            },
        )
    }

    fn tell_of_emulation(&self, op: &Gemm<'_>) {
        self.tensor_cores.told_of_emulation.call_once(|| {
            let (name, target, [a, b]) = (&self.card.info().name, self.card.target, op.types());
            log::warn!(
                "{name}: accumulate = {} is emulated for {a} x {b} on {target}, without tensor cores. \
                 Its bits are right, and it is an estimated 10 times slower than accumulate = f32",
                op.accumulate
            )
        });
    }

    fn hint_at_tensor_cores(&self, op: &Gemm<'_>) {
        let types = op.types();
        if let Some((profile, _)) = self.card.target.tensor_cores(types[0].size())
            && TensorCore::of(profile, types).is_some()
            && op.out.len.saturating_mul(op.k) >= HINT_FROM
        {
            self.tensor_cores.hinted.call_once(|| {
                log::warn!(
                    "{}: the f32 profile cannot use tensor cores. With accumulate = {profile}, GEMM runs \
                     on this card's, and every backend gives those bits too",
                    self.card.info().name
                )
            });
        }
    }
}
