//! The ops that users call. Each checks shapes, allocates its results and queues kernels.

pub mod attention;
pub mod cast;
pub mod copy;
pub(crate) mod deferred;
pub mod gemm;
pub mod layers;
pub mod layout;
pub mod loss;
pub mod quantize;
pub mod sharded;
pub mod statistics;
pub mod terms;
