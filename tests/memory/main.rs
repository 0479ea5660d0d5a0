//! How much heap the work takes. These have a binary of their own, since they replace its allocator.

#[path = "../common/mod.rs"]
mod common;

mod checkpoints;
mod heap;
mod kernels;
mod training;
