//! Launches gather and scatter.

use samebits_core::op::{Gather, Indices, Scatter};
use samebits_core::{DType, Input, Output, Result};
use samebits_cuda::args::{IndexedArgs, Labels, LossTargetsArgs};
use samebits_cuda::constants::FAULT_INDEX;
use samebits_cuda::{Address, kernels};

use super::{Cuda, address, out_address};

impl Cuda {
    /// Queues the check of the indices, which is that of targets with 0 as the ignored one.
    fn checked_args(
        &self,
        Indices { values, strides, shape, len }: Indices<'_>,
        source: Input<'_>,
        out: &Output<'_>,
    ) -> Result<IndexedArgs> {
        let (indices, [outer, count, inner]) = (address(values)?, shape.map(|side| side as u64));
        let (rows, vocabulary) = (values.len as u32, len as u32);
        let labels = Labels { target: indices, rows, vocabulary, ..Labels::default() };
        let (status, divisor) = (self.status.address(), Address::NONE);
        let args = LossTargetsArgs { labels, status, divisor, fault: FAULT_INDEX };
        self.launch(&kernels::loss_targets(), 1, args)?;
        Ok(IndexedArgs {
            source: address(source)?,
            out: out_address(out)?,
            indices,
            index_strides: strides.map(|stride| stride as u64),
            outer,
            count,
            inner,
            len: len as u64,
            element_bytes: source.dtype.size() as u32,
            is_float: source.dtype == DType::F32,
            ..IndexedArgs::default()
        })
    }

    pub(super) fn launch_gather(&self, op: &Gather<'_>) -> Result<()> {
        let args = self.checked_args(op.indices, op.source, &op.out)?;
        self.launch_threads(&kernels::gather(), op.out.len, args)
    }

    pub(super) fn launch_scatter(&self, op: &Scatter<'_>) -> Result<()> {
        let (args, buckets) = (self.checked_args(op.indices, op.source, &op.out)?, op.buckets());
        let [outer, _, inner] = op.indices.shape;
        let args = IndexedArgs { buckets: buckets as u32, adds: op.adds, ..args };
        self.launch_threads(&kernels::scatter(), outer * buckets * inner, args)
    }
}
