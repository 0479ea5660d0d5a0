//! Updates of many tensors in one launch, by a table on the card.

use samebits_core::op::{Adam, Rescale};
use samebits_core::{DType, Input, Result};
use samebits_cuda::args::{AdamArgs, Encoding, History, RescaleArgs, Stepped};
use samebits_cuda::constants::ADAM_BLOCK;
use samebits_cuda::{Address, kernels};

use crate::cuda::{Cuda, address, out_address};

fn address_if_any(input: Option<Input<'_>>) -> Result<Address> {
    input.map_or(Ok(Address::NONE), address)
}

fn kind(dtype: DType) -> u32 {
    Encoding::from(dtype).kind
}

impl Cuda {
    pub(super) fn launch_rescale(&self, op: &Rescale<'_>) -> Result<bool> {
        let kernel = kernels::rescale();
        if !self.may_use(kernel.variant())? {
            return Ok(false);
        }
        let (mut out, mut table, mut scratch) = (out_address(&op.out)?, Vec::new(), Vec::new());
        for it in &op.histories {
            let (step, latest) = (it.step, it.step.and_then(|step| step.latest));
            table.push(History {
                scale: address(it.scale)?,
                amaxes: address(it.amaxes)?,
                latest: address_if_any(latest)?,
                out,
                slots: it.scale.len as u32,
                rows: (it.amaxes.len / it.scale.len) as u32,
                length: it.length as u32,
                latest_count: latest.map_or(0, |latest| latest.len as u32),
                target: step.map_or(0.0, |step| step.target),
                steps: step.is_some().into(),
                replaces: step.is_some_and(|step| step.replaces).into(),
                follows_latest: step.is_some_and(|step| step.follows_latest).into(),
            });
            out = out + it.results() * size_of::<f32>();
        }
        let histories = self.table(bytemuck::cast_slice(&table), &mut scratch)?;
        self.launch(&kernel, table.len(), RescaleArgs { histories }).map(|()| true)
    }

    pub(super) fn launch_adam(&self, op: &Adam<'_>) -> Result<bool> {
        let kernel = kernels::adam();
        if !self.may_use(kernel.variant())? {
            return Ok(false);
        }
        let (mut blocks, mut table, mut scratch) = (0, Vec::new(), Vec::new());
        for it in op.0.iter().filter(|it| it.weight.len > 0) {
            let moment = |index: usize| address_if_any(it.moments.map(|moments| moments[index]));
            let [weight, first, second] = it.out.each_ref().map(out_address);
            table.push(Stepped {
                weight: address(it.weight)?,
                master: address_if_any(it.master)?,
                gradient: address(it.gradient)?,
                moments: [moment(0)?, moment(1)?],
                schedule: address(it.schedule)?,
                out: [weight?, first?, second?],
                rounded: it.rounded.as_ref().map_or(Ok(Address::NONE), out_address)?,
                len: it.weight.len as u64,
                maximizes: it.maximizes.into(),
                first_block: blocks as u32,
                weight_kind: kind(it.weight.dtype),
                gradient_kind: kind(it.gradient.dtype),
                rounded_kind: it.rounded.as_ref().map_or(0, |out| kind(out.dtype)),
            });
            blocks += it.weight.len.div_ceil(ADAM_BLOCK);
        }
        let parameters = self.table(bytemuck::cast_slice(&table), &mut scratch)?;
        let args = AdamArgs { parameters, count: table.len() as u32 };
        self.launch(&kernel, blocks, args).map(|()| true)
    }
}
