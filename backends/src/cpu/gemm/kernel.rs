//! The register kernel. Each lane is one output, so every sum runs in ascending k.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;
use samebits_core::loss_math::power_of_two;
use samebits_core::op::Gemm;
use samebits_core::{DType, Input, Result, host};

use super::quads::{Decoder, Lines, Quads};
use crate::cpu::TASK;

/// Rows of A that the kernel takes at once.
pub(super) const PANEL_ROWS: usize = 6;
/// How much of K is packed at once: a multiple of every span, and a panel of B fits the L1 cache.
pub(super) const DEPTH: usize = 256;
/// The most spans in [`DEPTH`].
pub(super) const MAX_SPANS: usize = DEPTH / 32;

/// Products of bf16 within this many binades of 1 neither overflow nor lose a bit to underflow.
const MODERATE_BINADES: i32 = 60;

/// A decoded row of A, then its scale for each span. The padding also spreads rows over cache sets.
pub(super) type PackedRow = [f32; DEPTH + 16];

/// Which variant of the kernel a call uses.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    level: Level,
    /// Columns of D that the kernel takes at once.
    pub panel_cols: usize,
    pub span: usize,
    pub has_blocks: bool,
    has_exact_products: bool,
}

/// Whether the kernel is four vectors wide rather than two, which takes 32 registers. The portable
/// level is too, so that every machine tests that shape.
#[inline(always)]
pub(in crate::cpu) fn is_wide<S: Simd>(simd: S) -> bool {
    cfg!(target_arch = "aarch64") || S::f32s::LEN == 16 || simd.level().is_fallback()
}

/// Whether `mul_add` rounds once. On SSE, wasm and the portable level it is a multiply and an add.
#[inline(always)]
pub(in crate::cpu) fn has_fma<S: Simd>(simd: S) -> bool {
    (cfg!(target_arch = "aarch64") || S::f32s::LEN >= 8) && !simd.level().is_fallback()
}

/// Whether products of two such operands are exact in f32, so that a multiply and an add equal an fma.
fn has_exact_products(level: Level, values: Input<'_>) -> Result<bool> {
    const LOWEST: u16 = (127 - MODERATE_BINADES as u16) << 7;
    const HIGHEST: u16 = (127 + MODERATE_BINADES as u16) << 7;
    let is_moderate = |bits: &[u16]| {
        dispatch!(level, _simd => bits.iter().map(|bits| bits & 0x7FFF).fold(true, |all, magnitude| {
            all & ((magnitude == 0) | (LOWEST..HIGHEST).contains(&magnitude))
        }))
    };
    Ok(match values.dtype {
        DType::Bf16 => host::slice(values)?.par_chunks(TASK).all(is_moderate),
        dtype => dtype != DType::F32,
    })
}

impl Kernel {
    pub fn new(level: Level, op: &Gemm<'_>) -> Result<Self> {
        #[inline(always)]
        fn panel_cols<S: Simd>(simd: S) -> usize {
            S::f32s::LEN * if is_wide(simd) { 4 } else { 2 }
        }
        Ok(Self {
            level,
            panel_cols: match op.tensor_core() {
                Some(_) => super::tensor_core::PANEL_COLS,
                None => dispatch!(level, simd => panel_cols(simd)),
            },
            span: op.span(),
            has_blocks: op.has_blocks(),
            has_exact_products: has_exact_products(level, op.a.values)?
                && has_exact_products(level, op.b.values)?,
        })
    }

    /// Folds `depth` more products into `totals`, which is [rows of `a`, `panel_cols`].
    /// `b` is [[`DEPTH`] + [`MAX_SPANS`], `panel_cols`]: values, then scales.
    pub fn run(&self, a: &[PackedRow], b: &[f32], depth: usize, totals: &mut [f32]) {
        dispatch!(self.level, simd => match (is_wide(simd), has_fma(simd) || self.has_exact_products) {
            (true, true) => self.panels::<_, 4>(simd, a, b, depth, totals),
            (false, true) => self.panels::<_, 2>(simd, a, b, depth, totals),
            // An fma that is built from steps takes the registers that more rows would need.
            (true, false) => _ = self.groups::<_, 1, 4, true>(simd, a, b, depth, totals),
            (false, false) => _ = self.groups::<_, 1, 2, true>(simd, a, b, depth, totals),
        });
    }

    #[inline(always)]
    fn panels<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        a: &[PackedRow],
        b: &[f32],
        depth: usize,
        totals: &mut [f32],
    ) {
        let (a, totals) = self.groups::<S, PANEL_ROWS, VECTORS, false>(simd, a, b, depth, totals);
        let (a, totals) = self.groups::<S, 4, VECTORS, false>(simd, a, b, depth, totals);
        let (a, totals) = self.groups::<S, 2, VECTORS, false>(simd, a, b, depth, totals);
        self.groups::<S, 1, VECTORS, false>(simd, a, b, depth, totals);
    }

    /// Takes `ROWS` rows at a time, and returns those that are left, with their totals.
    #[inline(always)]
    fn groups<'a, S: Simd, const ROWS: usize, const VECTORS: usize, const BUILDS_FMA: bool>(
        &self,
        simd: S,
        a: &'a [PackedRow],
        b: &[f32],
        depth: usize,
        totals: &'a mut [f32],
    ) -> (&'a [PackedRow], &'a mut [f32]) {
        let (cols, zero) = (VECTORS * S::f32s::LEN, S::f32s::splat(simd, 0.0));
        let (b, b_scales) = b[..(DEPTH + MAX_SPANS) * cols].split_at(DEPTH * cols);
        let (groups, rest) = a.as_chunks::<ROWS>();
        let (totals, rest_totals) = totals.split_at_mut(groups.len() * ROWS * cols);
        for (a, totals) in groups.iter().zip(totals.chunks_exact_mut(ROWS * cols)) {
            let (mut start, depth) = (0, depth.min(DEPTH));
            for (span, b_scales) in (0..MAX_SPANS).zip(b_scales.chunks_exact(cols)) {
                if start >= depth {
                    break;
                }
                let end = depth.min(start + self.span);
                let mut sums = [[zero; VECTORS]; ROWS];
                for (k, b) in (start..end).zip(b[start * cols..end * cols].chunks_exact(cols)) {
                    let b = load::<S, VECTORS>(simd, b);
                    for (sums, a) in sums.iter_mut().zip(a) {
                        let a = S::f32s::splat(simd, a[k]);
                        for (sum, b) in sums.iter_mut().zip(b) {
                            *sum = if BUILDS_FMA {
                                a.mul_add_precise(b, *sum)
                            } else {
                                a.mul_add(b, *sum)
                            };
                        }
                    }
                }
                start = end;
                self.fold(simd, sums, a, span, b_scales, totals);
            }
        }
        (rest, rest_totals)
    }

    /// As [`Self::run`] for a single row, which uses each value of B once and so decodes it in
    /// registers. Only the scales of `b` are read. It declines what it cannot do.
    pub fn run_on_codes(
        &self,
        a: &[PackedRow; 1],
        codes: Lines<'_>,
        quads: &mut Quads,
        b: &[f32],
        totals: &mut [f32],
    ) -> bool {
        self.has_exact_products
            && codes.len.is_multiple_of(4)
            && dispatch!(self.level, simd => match is_wide(simd) {
                true => self.one_row::<_, 4>(simd, a, codes, quads, b, totals),
                false => self.one_row::<_, 2>(simd, a, codes, quads, b, totals),
            })
    }

    #[inline(always)]
    fn one_row<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        a: &[PackedRow; 1],
        codes: Lines<'_>,
        quads: &mut Quads,
        b: &[f32],
        totals: &mut [f32],
    ) -> bool {
        let (lanes, decoder) = (S::f32s::LEN, Decoder::new(simd, codes.encoding));
        let cols = VECTORS * lanes;
        let Some(words) = quads.turn(simd, codes, cols) else { return false };
        // A takes back some of what B lacks. Then every product is exact, and sums round as they would.
        let (mut raised, rest) = ([0.0; DEPTH], power_of_two(decoder.binades - MODERATE_BINADES));
        raised
            .iter_mut()
            .zip(&a[0])
            .for_each(|(raised, a)| *raised = a * power_of_two(MODERATE_BINADES));
        let spans = raised[..codes.len].chunks(self.span).zip(words.chunks(self.span / 4 * cols));
        for (span, (row, words)) in spans.enumerate() {
            let mut sums = [S::f32s::splat(simd, 0.0); VECTORS];
            for (row, words) in row.as_chunks::<4>().0.iter().zip(words.chunks_exact(cols)) {
                for (sum, words) in sums.iter_mut().zip(words.chunks_exact(lanes)) {
                    for (b, &a) in
                        decoder.shrunk(S::u32s::from_slice(simd, words)).into_iter().zip(row)
                    {
                        *sum = b.mul_add(a, *sum);
                    }
                }
            }
            sums.iter_mut().for_each(|sum| *sum *= rest);
            self.fold(simd, [sums], a, span, &b[(DEPTH + span) * cols..][..cols], totals);
        }
        true
    }

    /// Adds the sums of one span to the totals.
    #[inline(always)]
    fn fold<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sums: [[S::f32s; VECTORS]; ROWS],
        a: &[PackedRow; ROWS],
        span: usize,
        b_scales: &[f32],
        totals: &mut [f32],
    ) {
        let (lanes, b_scales) = (S::f32s::LEN, load::<S, VECTORS>(simd, b_scales));
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let stored = &mut totals[(row * VECTORS + vector) * lanes..][..lanes];
                let (total, sum) = (S::f32s::from_slice(simd, stored), sums[row][vector]);
                let total = if self.has_blocks {
                    sum.mul_add_precise(b_scales[vector] * a[row][DEPTH + span], total)
                } else {
                    total + sum
                };
                total.store_slice(stored);
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd, const VECTORS: usize>(simd: S, values: &[f32]) -> [S::f32s; VECTORS] {
    let mut vectors = [S::f32s::splat(simd, 0.0); VECTORS];
    for (vector, values) in vectors.iter_mut().zip(values.chunks_exact(S::f32s::LEN)) {
        *vector = S::f32s::from_slice(simd, values);
    }
    vectors
}
