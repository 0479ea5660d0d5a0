//! The CUDA C++ kernels of samebits: their sources, their variants, and the values that host and
//! kernel must agree on. Nothing here needs CUDA; NVRTC compiles the sources at run time.
//!
//! This crate is internal. Depend on `samebits`, which re-exports the stable part.

#![forbid(unsafe_code)]

pub mod args;
pub mod attention;
pub mod constants;
mod fields;
mod formula;
pub mod gemm;
pub mod kernels;
mod source;
mod target;

pub use fields::{Address, Field, TensorMap};
pub use source::{Kernel, Source, Variant};
pub use target::{Instruction, Target};
