//! A stand-in for `libcuda.so` that interprets the PTX NVRTC emits. See `docs/cuda-emulator.md`.
//!
//! `driver` and `cublaslt` are the C interfaces. `ptx` parses a module, `isa` turns each instruction
//! into a closure over 32 lanes, and `machine` runs those closures and watches for faults.

mod chip;
mod config;
mod cublaslt;
mod driver;
mod fault;
mod footprint;
mod isa;
mod layouts;
mod machine;
mod memory;
mod numbers;
mod pages;
mod ptx;
mod tensor_core;
mod tensor_map;
