//! What a kernel needs beyond its results does not grow with the job.

use std::sync::atomic::Ordering;

use samebits::{
    Accumulate, Block, DType, Format, GemmOptions, ScaleRule, Scheme, Tensor, cross_entropy,
    dequantize, gemm, quantize,
};
use samebits_engine::ops::attention::Attention;

use crate::common;
use crate::heap::{self, LIVE_BYTES, PEAK_BYTES};

/// The most heap that `work` holds at once. The device is new, so that it has nothing to reuse.
fn peak<T>(shape: [usize; 2], work: impl FnOnce(&Tensor) -> samebits::Result<T>) -> usize {
    let x = common::cpu().zeros(DType::F32, &shape).unwrap();
    let before = LIVE_BYTES.load(Ordering::Relaxed);
    PEAK_BYTES.store(before, Ordering::Relaxed);
    work(&x).unwrap();
    PEAK_BYTES.load(Ordering::Relaxed) - before
}

#[test]
fn kernels_need_their_results_and_little_more() {
    heap::alone_on_one_thread(run_kernels);
}

#[test]
fn attention_needs_memory_that_is_linear_in_the_length() {
    heap::alone_on_one_thread(|| {
        let attention = Attention { window: [None, Some(0)], ..Attention::default() };
        let tokens = 4096;
        let bytes = peak([tokens, 64], |x| {
            let x = &x.reshape(&[tokens, 1, 2, 32])?;
            let (y, totals) = attention.forward([x; 3])?;
            attention.backward([x; 3], (&y, &totals), x, false)
        });
        // The scores of one head alone would be 64 times the input.
        assert!(bytes <= 12 * 4 * tokens * 64, "{bytes}");
    });
}

fn run_kernels() {
    const LITTLE: usize = 64 << 10;
    const GEMM_WORKSPACE: usize = 12_000_000;
    for rows in [32, 320] {
        let cols = 128_000;
        let loss = peak([rows, cols], |x| {
            let target = x.device().zeros(DType::I64, &[rows])?;
            cross_entropy(x, &target, &Default::default())?.gradient(None)
        });
        assert!(loss <= 4 * rows * cols + 64 * rows + LITTLE, "the loss of {rows} rows: {loss}");

        for scheme in [Scheme::MXFP8, Scheme::new(Format::E4m3, Block::Tensor, ScaleRule::F32)] {
            let bytes = peak([rows, cols], |x| dequantize(&quantize(x, scheme)?, DType::F32));
            assert!(
                bytes <= rows * cols * (5 * 32 + 1) / 32 + LITTLE,
                "{scheme:?}, {rows} rows: {bytes}"
            );
        }

        let side = 8 * rows;
        for accumulate in [Accumulate::F32, Accumulate::Hopper] {
            let bytes = peak([side, 288], |x| {
                let q = quantize(x, Scheme::MXFP8)?;
                gemm(&q, &q, &GemmOptions::default().accumulate(accumulate))
            });
            assert!(
                bytes <= 4 * side * side + 297 * side + GEMM_WORKSPACE,
                "{accumulate}, {side}: {bytes}"
            );
        }
    }
}
