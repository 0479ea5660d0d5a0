//! Prepares packed operands for the tensor-core kernel, block by block along K.

use fearless_simd::dispatch;
use samebits_core::Encoding;
use samebits_core::loss_math::power_of_two;

use super::kernel::{DEPTH, PackedRow};
use super::tensor_core::{Line, PANEL_COLS, TensorKernel};
use crate::cpu::convert::MAGNITUDE;

/// An exponent byte is this plus the exponent after normalising, which is at most 1. Zero gets 0.
pub(super) const EXPONENT_BIAS: i32 = 126;
/// A block whose exponents lie further apart is left as it is, for the scalar rule. Only bf16 can.
const WIDEST: i32 = 40;
const SHORTEST_BLOCK: usize = 8;

/// One block of each of `LANES` rows.
#[derive(Clone, Copy)]
pub(super) struct Blocks<const LANES: usize> {
    /// The exponent that was taken out of the values, with that of a scale that enters products.
    pub shifts: [i32; LANES],
    pub is_wide: [bool; LANES],
    /// Whether any lane is wide, or has an infinity or a NaN.
    pub is_unusual: bool,
}

/// Everything that normalising took out of `LANES` packed rows.
#[derive(Clone, Copy)]
pub(super) struct Normalized<const LANES: usize, const BYTES: usize> {
    /// For each k, one byte a lane. A single lane is repeated, so that a plain load broadcasts it.
    pub exponents: [[u8; BYTES]; DEPTH],
    blocks: [Blocks<LANES>; DEPTH / SHORTEST_BLOCK],
}

pub(super) type RowBlocks = Normalized<1, 4>;
pub(super) type ColumnBlocks = Normalized<PANEL_COLS, PANEL_COLS>;

impl<const LANES: usize, const BYTES: usize> Normalized<LANES, BYTES> {
    pub const EMPTY: Self = Self {
        exponents: [[0; BYTES]; DEPTH],
        blocks: [Blocks { shifts: [0; LANES], is_wide: [false; LANES], is_unusual: false };
            DEPTH / SHORTEST_BLOCK],
    };

    /// The block that starts at `k`.
    #[inline(always)]
    pub fn summary(&self, k: usize) -> &Blocks<LANES> {
        &self.blocks[k / SHORTEST_BLOCK]
    }

    /// `packed` is [`DEPTH`] lines of values, and then a line of scales for every 32 of them.
    #[inline(always)]
    fn fill(
        &mut self,
        kernel: &TensorKernel,
        side: usize,
        packed: &mut [[f32; LANES]],
        depth: usize,
    ) {
        let (block, least) = (kernel.rule.block, 1 - Encoding::of(kernel.dtypes[side]).bias);
        let exponent = |value: f32| (((value.to_bits() & MAGNITUDE) >> 23) as i32 - 127).max(least);
        let counts = |value: f32| (value != 0.0) & value.is_finite();
        let (values, scales) = packed.split_at_mut(DEPTH);
        // Zeros take no part in a block, so they can fill the last one.
        values[depth..depth.next_multiple_of(block)].fill([0.0; LANES]);

        for k in (0..depth).step_by(block) {
            let values = &mut values[k..k + block];
            let scales = if kernel.scales_in_products { scales[k / 32] } else { [1.0; LANES] };
            let (mut highest, mut lowest, mut is_special) =
                ([least; LANES], [127; LANES], [false; LANES]);
            for line in values.iter() {
                for (lane, &value) in line.iter().enumerate() {
                    highest[lane] =
                        highest[lane].max(if counts(value) { exponent(value) } else { least });
                    lowest[lane] =
                        lowest[lane].min(if counts(value) { exponent(value) } else { 127 });
                    is_special[lane] |= !value.is_finite();
                }
            }

            let (summary, mut taken, mut factors) =
                (&mut self.blocks[k / SHORTEST_BLOCK], [0; LANES], [0.0; LANES]);
            summary.is_unusual = false;
            for lane in 0..LANES {
                summary.is_wide[lane] = highest[lane] - lowest[lane] > WIDEST;
                summary.is_unusual |=
                    summary.is_wide[lane] | is_special[lane] | scales[lane].is_nan();
                // 2^-127 would be subnormal.
                taken[lane] = if summary.is_wide[lane] { 0 } else { highest[lane].min(126) };
                summary.shifts[lane] =
                    taken[lane] + ((scales[lane].to_bits() & MAGNITUDE) >> 23) as i32 - 127;
                factors[lane] =
                    if scales[lane].is_nan() { f32::NAN } else { power_of_two(-taken[lane]) };
            }
            for (line, bytes) in values.iter_mut().zip(&mut self.exponents[k..]) {
                for (index, byte) in bytes.iter_mut().enumerate() {
                    let (value, taken) = (line[index % LANES], taken[index % LANES]);
                    let biased =
                        (exponent(value) - taken + EXPONENT_BIAS).clamp(0, EXPONENT_BIAS + 1);
                    *byte = if counts(value) { biased as u8 } else { 0 };
                }
                line.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            }
        }
    }
}

impl TensorKernel {
    /// Normalises packed rows of A in place.
    pub(super) fn normalize_rows(
        &self,
        rows: &mut [PackedRow],
        depth: usize,
        blocks: &mut [RowBlocks],
    ) {
        dispatch!(self.level, _simd => for (row, blocks) in rows.iter_mut().zip(blocks) {
            blocks.fill(self, 0, row.as_chunks_mut().0, depth);
        });
    }

    /// Normalises a packed panel of B in place.
    pub(super) fn normalize_panel(
        &self,
        lines: &mut [Line],
        depth: usize,
        blocks: &mut ColumnBlocks,
    ) {
        dispatch!(self.level, _simd => blocks.fill(self, 1, lines, depth));
    }
}
