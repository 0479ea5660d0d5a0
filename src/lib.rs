#![doc = include_str!("../README.md")]

pub mod debug;
mod device;
mod digest;
mod math;
pub mod nn;
mod ops;
pub mod recipe;
mod tensor;

// The command line, the Python package and the test suite are built on these. They are not a stable interface.
#[doc(hidden)]
pub mod case;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod demo;
#[doc(hidden)]
pub mod file;
#[doc(hidden)]
pub mod sharing;
#[doc(hidden)]
pub mod train;

#[cfg(doctest)]
#[doc = include_str!("../docs/layers.md")]
struct LayersPage;

/// The number of the rules that decide every bit. Results can be compared only under the same number.
pub const ARITHMETIC: u32 = 2;

pub use half::{bf16, f16};
pub use samebits_core::op::Reduction;
pub use samebits_core::{
    Accumulate, Block, DType, DeviceInfo, Error, Format, Overflow, Result, ScaleRule,
};

pub use crate::device::Device;
pub use crate::ops::cast::{CastOptions, cast, convert, decode};
pub use crate::ops::gemm::{GemmOptions, Operand, gemm};
pub use crate::ops::layout::ScaleLayout;
pub use crate::ops::loss::{
    CrossEntropy, LossOptions, VocabularyShard, cross_entropy, cross_entropy_sharded,
};
pub use crate::ops::quantize::{
    Quantized, Scheme, amax, dequantize, quantize, quantize_both, quantize_with, scales,
};
pub use crate::ops::sharded;
pub use crate::tensor::{Element, Tensor};
