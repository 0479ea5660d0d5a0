//! The emulator as its users meet it: NVRTC's PTX, launched through cudarc.

mod arithmetic;
mod clusters;
mod control;
mod conversions;
mod copies;
mod cublaslt;
mod driver;
mod faults;
mod gemm;
mod graphs;
mod harness;
mod host;
mod instructions;
mod loading;
mod queues;
mod relay;
mod streams;
mod tensor_cores;
mod vectors;
