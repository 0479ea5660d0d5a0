#![doc = include_str!("../README.md")]

pub mod debug;
pub mod nn;
pub mod recipe;

#[cfg(doctest)]
#[doc = include_str!("../docs/layers.md")]
struct LayersPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/tensors.md")]
struct TensorsPage;

pub use samebits_engine::{
    ARITHMETIC, Accumulate, Block, CastOptions, CrossEntropy, DType, Device, DeviceInfo, Element,
    Error, Expr, Format, GemmOptions, LossOptions, Operand, Overflow, Quantized, Reduction, Result,
    ScaleLayout, ScaleRule, Scheme, Tensor, VocabularyShard, amax, bf16, cast, convert,
    cross_entropy, cross_entropy_sharded, decode, dequantize, f16, gemm, quantize, quantize_both,
    quantize_with, scales, sharded,
};
