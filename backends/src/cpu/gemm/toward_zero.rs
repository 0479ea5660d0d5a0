//! FP8 under Hopper's and Ada's rule, on AVX-512, whose fma can round toward zero.
//!
//! An accumulator has the exponent at which its last bit is worth the block's unit, so its fraction is an
//! integer. One fma then multiplies two magnitudes, truncates their product and adds it. To subtract, the
//! fraction is inverted before and after, since !(!x + y) = x - y.

use std::arch::x86_64::*;

use samebits_core::op::Gemm;
use samebits_core::{DType, Encoding, Result, TensorCore};

use super::kernel::{DEPTH, PackedRow};
use super::ranges::is_finite_fp8;
use super::tensor_core::{Line, PANEL_COLS};
use crate::cpu::convert::INFINITY;
use crate::cpu::simd::SimdLevel;

const TOWARD_ZERO: i32 = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC;
/// An exponent byte is this plus the exponent. Zero gets 0, which puts its products below all others.
const EXPONENT_BIAS: i32 = 64;
const FRACTION: u32 = (1 << 23) - 1;
/// The fraction that stands for a sum of 0.
const MIDDLE: i32 = 1 << 22;
const SHORTEST_BLOCK: usize = 16;

/// What `LANES` lines along K have besides their magnitudes.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Marks<const LANES: usize> {
    /// [`FRACTION`] where the sign is not that of the value before. Each block follows a positive one.
    flips: [[u32; LANES]; DEPTH],
    /// The same for a positive value after each block.
    last_flips: [[u32; LANES]; DEPTH / SHORTEST_BLOCK],
    /// A word has those of four values of k.
    exponents: [[u32; LANES]; DEPTH / 4],
}

pub(super) type Row = Marks<1>;
pub(super) type Panel = Marks<PANEL_COLS>;

/// Whether the terms of a block fit an f32, and are all finite and far from the ends of its range.
pub(super) fn suits(simd: SimdLevel, rule: TensorCore, op: &Gemm<'_>) -> Result<bool> {
    Ok(simd.has_avx512()
        && rule.is_of_a_profile(op.types())
        && rule.aligned_bits <= 14
        && rule.block >= SHORTEST_BLOCK
        && op.c.is_none()
        && is_finite_fp8(simd.level, op.a.values)?
        && is_finite_fp8(simd.level, op.b.values)?)
}

impl<const LANES: usize> Marks<LANES> {
    pub const EMPTY: Self =
        Self { flips: [[0; _]; _], last_flips: [[0; _]; _], exponents: [[0; _]; _] };

    /// Leaves the magnitudes in `values`, which has whole blocks.
    #[inline(always)]
    pub fn take_from(&mut self, values: &mut [f32], dtype: DType, block: usize) {
        let (least, mut bytes) = (1 - Encoding::of(dtype).bias, [[0; LANES]; DEPTH]);
        let flip = |value: f32| (value.to_bits() as i32 >> 31) as u32 & FRACTION;
        let flips = self.flips.as_flattened_mut();
        for (own, (&value, &before)) in
            flips[LANES..].iter_mut().zip(values.iter().skip(LANES).zip(&*values))
        {
            *own = flip(value) ^ flip(before);
        }
        for (index, values) in values.as_chunks::<LANES>().0.chunks_exact(block).enumerate() {
            self.flips[index * block] = values[0].map(flip);
            self.last_flips[index] = values[block - 1].map(flip);
        }
        for (value, byte) in values.iter_mut().zip(bytes.as_flattened_mut()) {
            *value = value.abs();
            let exponent = ((value.to_bits() >> 23) as i32 - 127).max(least);
            *byte = if *value == 0.0 { 0 } else { (exponent + EXPONENT_BIAS) as u8 };
        }
        for (bytes, words) in bytes.as_chunks::<4>().0.iter().zip(&mut self.exponents) {
            for (lane, word) in words.iter_mut().enumerate() {
                *word = u32::from_le_bytes([0, 1, 2, 3].map(|k| bytes[k][lane]));
            }
        }
    }
}

impl Panel {
    /// Adds the block that starts at `k` to the sums of these rows.
    #[target_feature(enable = "avx512f,avx512bw")]
    pub fn add_block(
        &self,
        rule: TensorCore,
        k: usize,
        (a, rows): (&[PackedRow], &[Row]),
        b: &[Line],
        sums: &mut [Line],
    ) {
        let mut done = 0;
        macro_rules! in_groups_of {
            ($($count:literal)+) => {$(
                while let Some(sums) = sums[done..].first_chunk_mut::<$count>() {
                    let a = (&a[done..].as_chunks().0[0], &rows[done..].as_chunks().0[0]);
                    self.add_to_rows(rule, k, a, &b.as_chunks().0[0], sums);
                    done += $count;
                }
            )+};
        }
        in_groups_of!(12 4 1);
    }

    /// Each stage has its own array, so that those of the long loops stay in registers.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn add_to_rows<const ROWS: usize>(
        &self,
        rule: TensorCore,
        first: usize,
        (a, rows): (&[PackedRow; ROWS], &[Row; ROWS]),
        b: &[Line; DEPTH],
        sums: &mut [Line; ROWS],
    ) {
        let (end, block) = ((first + rule.block).min(DEPTH), first / rule.block);
        let mut largest = [[_mm512_setzero_si512(); 2]; ROWS];
        for quad in first / 4..end / 4 {
            let b = vectors(&self.exponents[quad]);
            for row in 0..ROWS {
                let a = _mm512_set1_epi32(rows[row].exponents[quad][0] as i32);
                for (largest, b) in largest[row].iter_mut().zip(b) {
                    *largest = _mm512_max_epu8(*largest, _mm512_add_epi8(a, b));
                }
            }
        }
        for (sums, largest) in sums.iter_mut().zip(std::hint::black_box(&largest)) {
            let c = vectors(sums);
            *sums = bytemuck::cast([start(rule, largest[0], c[0]), start(rule, largest[1], c[1])]);
        }
        let mut all = [[_mm512_setzero_si512(); 2]; ROWS];
        for row in 0..ROWS {
            all[row] = vectors(&sums[row]);
        }
        for k in first..end {
            let (flips, b) = (vectors(&self.flips[k]), vectors(&b[k]));
            for row in 0..ROWS {
                let (own, a) = (rows[row].flips[k][0], _mm512_set1_ps(a[row][k]));
                for half in 0..2 {
                    all[row][half] = _mm512_castps_si512(_mm512_fmadd_round_ps::<TOWARD_ZERO>(
                        a,
                        _mm512_castsi512_ps(b[half]),
                        _mm512_castsi512_ps(flipped(all[row][half], own, flips[half])),
                    ));
                }
            }
        }
        let flips = vectors(&self.last_flips[block]);
        for row in 0..ROWS {
            let own = rows[row].last_flips[block][0];
            let results = [
                finish(rule, flipped(all[row][0], own, flips[0])),
                finish(rule, flipped(all[row][1], own, flips[1])),
            ];
            sums[row] = bytemuck::cast(results);
        }
    }
}

#[inline(always)]
fn vectors<T: bytemuck::Pod>(line: &[T; PANEL_COLS]) -> [__m512i; 2] {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(line))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn flipped(sum: __m512i, of_a: u32, of_b: __m512i) -> __m512i {
    const XOR: i32 = 0x96;
    _mm512_ternarylogic_epi32::<XOR>(sum, of_b, _mm512_set1_epi32(of_a as i32))
}

/// The accumulator with `c` in it. Each word of `largest` has four sums of two exponent bytes.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn start(rule: TensorCore, largest: __m512i, c: __m512i) -> __m512i {
    let splat = _mm512_set1_epi32;
    let largest = _mm512_max_epu8(largest, _mm512_slli_epi32::<16>(largest));
    let largest = _mm512_max_epu8(largest, _mm512_slli_epi32::<8>(largest));
    // With both biases, this exponent field is one too high. The bits below it do not decide.
    let of_products = _mm512_sub_epi32(_mm512_srli_epi32::<1>(largest), splat(1 << 23));
    let magnitude = _mm512_and_si512(c, splat(i32::MAX));
    let power = _mm512_and_si512(_mm512_max_epi32(of_products, magnitude), splat(INFINITY as i32));
    let zero = _mm512_add_epi32(power, splat(((23 - rule.aligned_bits as i32) << 23) + MIDDLE));
    let above = _mm512_castps_si512(_mm512_add_round_ps::<TOWARD_ZERO>(
        _mm512_castsi512_ps(zero),
        _mm512_castsi512_ps(magnitude),
    ));
    let is_negative = _mm512_cmplt_epi32_mask(c, _mm512_setzero_si512());
    _mm512_mask_sub_epi32(above, is_negative, _mm512_add_epi32(zero, zero), above)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn finish(rule: TensorCore, sum: __m512i) -> __m512i {
    let splat = _mm512_set1_epi32;
    let zero = _mm512_or_si512(_mm512_and_si512(sum, splat(INFINITY as i32)), splat(MIDDLE));
    let exact = _mm512_sub_ps(_mm512_castsi512_ps(sum), _mm512_castsi512_ps(zero));
    _mm512_and_si512(_mm512_castps_si512(exact), splat(-1 << (23 - rule.result_bits)))
}
