//! Launches casts.

use samebits_core::op::{Cast, Log2Scale};
use samebits_core::{DType, Input, Overflow, Result};
use samebits_cuda::args::CastArgs;
use samebits_cuda::constants::CAST_PER_THREAD;
use samebits_cuda::{Address, kernels};

use super::context::Memory;
use super::{Cuda, address, out_address};

impl Cuda {
    fn convert(&self, x: Input<'_>, to: DType, out: Address, options: CastArgs) -> Result<()> {
        let (from, len) = (x.dtype, x.len as u64);
        let args =
            CastArgs { x: address(x)?, out, len, from: from.into(), to: to.into(), ..options };
        // The scale is checked even if there is nothing to scale.
        let threads =
            x.len.div_ceil(CAST_PER_THREAD).max(usize::from(args.status != Address::NONE));
        self.launch_threads(&kernels::cast(from, to), threads, args)
    }

    pub(super) fn launch_cast(&self, op: &Cast<'_>) -> Result<()> {
        let run = |options| self.convert(op.x, op.out.dtype, out_address(&op.out)?, options);
        let options =
            CastArgs { saturate: op.overflow == Overflow::Saturate, ..CastArgs::default() };
        match op.log2_scale {
            Log2Scale::Host(log2_scale) => run(CastArgs { log2_scale, ..options }),
            Log2Scale::Device(k) => {
                let options = CastArgs { device_log2_scale: address(k)?, ..options };
                let status = if op.check_range { self.status.address() } else { Address::NONE };
                run(CastArgs { status, ..options })
            }
        }
    }

    /// Where `x` lies as f32. A copy, if one is needed, is added to `scratch`.
    pub(super) fn as_f32(
        &self,
        x: Option<Input<'_>>,
        scratch: &mut Vec<Memory>,
    ) -> Result<Address> {
        let Some(x) = x else { return Ok(Address::NONE) };
        if x.dtype == DType::F32 {
            return address(x);
        }
        let out = self.scratch(x.len * size_of::<f32>(), scratch)?;
        self.convert(x, DType::F32, out, CastArgs::default())?;
        Ok(out)
    }
}
