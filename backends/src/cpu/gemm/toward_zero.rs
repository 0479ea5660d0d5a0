//! FP8 under Hopper's and Ada's rule, on AVX-512, whose fma can round toward zero.
//!
//! An accumulator starts at the power of two whose last bit is worth the block's unit. One fma then
//! multiplies two magnitudes, truncates their product and adds it. A second accumulator takes only the
//! products that are negative, and counts twice against the first.

use std::arch::x86_64::*;

use samebits_core::op::Gemm;
use samebits_core::{DType, Encoding, Result, TensorCore};

use super::kernel::{DEPTH, PANEL_ROWS, PackedRow};
use super::ranges::is_finite_fp8;
use super::tensor_core::{Line, PANEL_COLS};
use crate::cpu::convert::INFINITY;
use crate::cpu::simd::{Extension, SimdLevel};

const TOWARD_ZERO: i32 = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC;
/// An exponent byte is this plus the exponent. Zero gets 0, which puts its products below all others.
const EXPONENT_BIAS: i32 = 64;

/// What a row of A has besides its magnitudes.
#[derive(Clone)]
pub(super) struct Row {
    exponents: [u8; DEPTH],
    /// For each k, where the line of B starts whose products with it are negative.
    opposites: [u8; DEPTH],
}

#[repr(align(64))]
pub(super) struct Panel {
    /// For each k: the magnitudes, those of the negative values alone, and those of the positive ones.
    lines: [[Line; 3]; DEPTH],
    /// A word has those of four values of k.
    exponents: [[u32; PANEL_COLS]; DEPTH / 4],
}

/// Whether the terms of a block fit an f32, and are all finite and far from the ends of its range.
pub(super) fn suits(simd: SimdLevel, rule: TensorCore, op: &Gemm<'_>) -> Result<bool> {
    Ok(matches!(simd.extension, Extension::Avx512 | Extension::Avx512Bf16)
        && rule.aligned_bits <= 15
        && op.c.is_none()
        && is_finite_fp8(simd.level, op.a.values)?
        && is_finite_fp8(simd.level, op.b.values)?)
}

#[inline(always)]
fn exponent_byte(value: f32, least: i32) -> u8 {
    let exponent = ((value.to_bits() & INFINITY) >> 23) as i32 - 127;
    if value == 0.0 { 0 } else { (exponent.max(least) + EXPONENT_BIAS) as u8 }
}

impl Row {
    /// Leaves the magnitudes in `values`.
    #[inline(always)]
    pub fn take_from(values: &mut PackedRow, dtype: DType) -> Self {
        let (mut row, least) =
            (Self { exponents: [0; _], opposites: [0; _] }, 1 - Encoding::of(dtype).bias);
        for ((value, exponent), opposite) in
            values.iter_mut().zip(&mut row.exponents).zip(&mut row.opposites)
        {
            *exponent = exponent_byte(*value, least);
            *opposite = (value.to_bits() >> 31) as u8 * size_of::<Line>() as u8;
            *value = value.abs();
        }
        row
    }
}

impl Panel {
    pub fn empty() -> Box<Self> {
        Box::new(Self { lines: [[[0.0; _]; _]; _], exponents: [[0; _]; _] })
    }

    /// `values` has a multiple of 4 lines.
    #[inline(always)]
    pub fn fill(&mut self, values: &[Line], dtype: DType) {
        let least = 1 - Encoding::of(dtype).bias;
        for (values, [all, negative, positive]) in values.iter().zip(&mut self.lines) {
            for (col, &value) in values.iter().enumerate() {
                all[col] = value.abs();
                negative[col] = if value < 0.0 { -value } else { 0.0 };
                positive[col] = if value > 0.0 { value } else { 0.0 };
            }
        }
        for ([a, b, c, d], words) in values.as_chunks().0.iter().zip(&mut self.exponents) {
            for (col, word) in words.iter_mut().enumerate() {
                let byte = |line: &Line| u32::from(exponent_byte(line[col], least));
                *word = byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
            }
        }
    }

    /// Adds the block that starts at `k` to the sums of these rows.
    #[target_feature(enable = "avx512f,avx512bw")]
    pub fn add_block(
        &self,
        rule: TensorCore,
        k: usize,
        a: &[PackedRow],
        rows: &[Row],
        sums: &mut [Line],
    ) {
        let (groups, rest) = sums.as_chunks_mut::<PANEL_ROWS>();
        let done = groups.len() * PANEL_ROWS;
        for ((sums, a), rows) in groups.iter_mut().zip(a.as_chunks().0).zip(rows.as_chunks().0) {
            self.add_to_rows(rule, k, a, rows, sums);
        }
        for ((sums, a), row) in rest.iter_mut().zip(&a[done..]).zip(&rows[done..]) {
            use std::array::{from_mut, from_ref};
            self.add_to_rows(rule, k, from_ref(a), from_ref(row), from_mut(sums));
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn add_to_rows<const ROWS: usize>(
        &self,
        rule: TensorCore,
        first: usize,
        a: &[PackedRow; ROWS],
        rows: &[Row; ROWS],
        sums: &mut [Line; ROWS],
    ) {
        let end = (first + rule.block).min(DEPTH);
        let mut largest = [[_mm512_setzero_si512(); 2]; ROWS];
        for quad in first / 4..end / 4 {
            let b = vectors(bytemuck::cast_ref(&self.exponents[quad]));
            for (largest, row) in largest.iter_mut().zip(rows) {
                let a = _mm512_set1_epi32(i32::from_ne_bytes(row.exponents.as_chunks().0[quad]));
                for (largest, b) in largest.iter_mut().zip(b) {
                    *largest =
                        _mm512_max_epu8(*largest, _mm512_add_epi8(a, _mm512_castps_si512(b)));
                }
            }
        }
        let mut starts = [[_mm512_setzero_ps(); 2]; ROWS];
        for row in 0..ROWS {
            let c = vectors(&sums[row]);
            starts[row] = [start(rule, largest[row][0], c[0]), start(rule, largest[row][1], c[1])];
        }

        let (mut all, mut negative) = (starts, starts);
        for k in first..end {
            let [magnitudes, signed @ ..] = &self.lines[k];
            let b = vectors(magnitudes);
            for row in 0..ROWS {
                let (a, offset) = (_mm512_set1_ps(a[row][k]), usize::from(rows[row].opposites[k]));
                // SAFETY: the offset is 0 or the size of a line, and `signed` has two aligned lines.
                let opposite =
                    unsafe { signed.as_ptr().byte_add(offset).cast::<[__m512; 2]>().read() };
                for half in 0..2 {
                    all[row][half] =
                        _mm512_fmadd_round_ps::<TOWARD_ZERO>(a, b[half], all[row][half]);
                    negative[row][half] = _mm512_fmadd_round_ps::<TOWARD_ZERO>(
                        a,
                        opposite[half],
                        negative[row][half],
                    );
                }
            }
        }

        for row in 0..ROWS {
            let mut c = vectors(&sums[row]);
            for (half, c) in c.iter_mut().enumerate() {
                *c = finish(rule, *c, starts[row][half], all[row][half], negative[row][half]);
            }
            // SAFETY: both types are 128 plain bytes.
            sums[row] = unsafe { std::mem::transmute::<[__m512; 2], Line>(c) };
        }
    }
}

#[inline(always)]
fn vectors(line: &Line) -> [__m512; 2] {
    // SAFETY: both types are 128 plain bytes.
    unsafe { std::mem::transmute::<Line, [__m512; 2]>(*line) }
}

/// The accumulators' first value. Each word of `largest` has four sums of two exponent bytes.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn start(rule: TensorCore, largest: __m512i, c: __m512) -> __m512 {
    let largest = _mm512_max_epu8(largest, _mm512_slli_epi32::<16>(largest));
    let largest = _mm512_max_epu8(largest, _mm512_slli_epi32::<8>(largest));
    // With both biases, this exponent field is one too high. The bits below it do not decide.
    let of_c = _mm512_and_si512(_mm512_castps_si512(c), _mm512_set1_epi32(INFINITY as i32));
    let of_products = _mm512_sub_epi32(_mm512_srli_epi32::<1>(largest), _mm512_set1_epi32(1 << 23));
    let power =
        _mm512_and_si512(_mm512_max_epi32(of_products, of_c), _mm512_set1_epi32(INFINITY as i32));
    _mm512_castsi512_ps(_mm512_add_epi32(
        power,
        _mm512_set1_epi32((23 - rule.aligned_bits as i32) << 23),
    ))
}

/// Every step is exact, but for the two that truncate.
#[inline]
#[target_feature(enable = "avx512f")]
fn finish(rule: TensorCore, c: __m512, start: __m512, all: __m512, negative: __m512) -> __m512 {
    let sign = _mm512_and_si512(_mm512_castps_si512(c), _mm512_set1_epi32(i32::MIN));
    let signed = _mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(start), sign));
    let c = _mm512_sub_ps(_mm512_add_round_ps::<TOWARD_ZERO>(c, signed), signed);
    let products = _mm512_sub_ps(_mm512_sub_ps(all, negative), _mm512_sub_ps(negative, start));
    let sum = _mm512_castps_si512(_mm512_add_ps(products, c));
    _mm512_castsi512_ps(_mm512_and_si512(sum, _mm512_set1_epi32(-1 << (23 - rule.result_bits))))
}
