//! Launches attention.

use samebits_core::op::{Attend, AttendBack, Scores, Summed};
use samebits_core::{DType, Output, Result};
use samebits_cuda::args::{AttentionArgs, TensorCore};
use samebits_cuda::attention::Chains;
use samebits_cuda::constants::{ATTENTION_OWNERS, ATTENTION_TILE};
use samebits_cuda::{Address, Kernel};

use super::context::Memory;
use super::{Cuda, address, out_address};

/// What the launches of one pass share.
struct Pass<'a> {
    op: &'a Scores<'a>,
    kernel: Kernel<AttentionArgs>,
    args: AttentionArgs,
    /// The key of dropout, the sequences, and the slopes.
    _table: Vec<Memory>,
}

impl Cuda {
    pub(super) fn launch_attend(&self, op: &Attend<'_>) -> Result<()> {
        let mut pass = self.pass(&op.scores, false)?;
        pass.args.totals = out_address(&op.totals)?;
        self.sum(&pass, Summed::Output, &op.sums)
    }

    pub(super) fn launch_attend_back(&self, op: &AttendBack<'_>) -> Result<()> {
        let mut pass = self.pass(&op.scores, true)?;
        (pass.args.dy, pass.args.totals) = (address(op.dy)?, address(op.totals)?);
        pass.args.dscore_strides = op.dscore_strides().map(|stride| stride as u64);
        op.outputs().try_for_each(|(summed, out)| self.sum(&pass, summed, out))
    }

    fn attention_kernel(
        &self,
        op: &Scores<'_>,
        is_backward: bool,
    ) -> Result<Kernel<AttentionArgs>> {
        let (rule, on_units) = (op.tensor_core(), Chains::Mma(op.q.dtype).kernel(is_backward));
        Ok(match rule {
            None => Chains::Fma.kernel(is_backward),
            Some(rule) if !rule.is_of_a_profile([op.q.dtype; 2]) => {
                Chains::AnyRule.kernel(is_backward)
            }
            _ if Chains::is_own(self.card.target, rule)
                && (self.admission.is_twin() || !self.options.emulating_only)
                && self.may_use(on_units.variant())? =>
            {
                on_units
            }
            _ => Chains::Emulated.kernel(is_backward),
        })
    }

    fn pass<'a>(&self, op: &'a Scores<'a>, is_backward: bool) -> Result<Pass<'a>> {
        let fields = op.sequences.iter().flat_map(|it| [it.rows, it.lens, it.corner]).flatten();
        let slopes = op.slopes.iter().map(|slope| slope.to_bits());
        let words =
            op.dropping.key.into_iter().chain(fields.map(|field| field as u32)).chain(slopes);
        let (mut table, rule) = (Vec::new(), op.tensor_core());
        let own_key = self.table(bytemuck::cast_slice(&Vec::from_iter(words)), &mut table)?;
        let sequences = own_key + size_of_val(&op.dropping.key);
        let padding = |side: usize| op.padding[side].map_or(Ok(Address::NONE), address);
        let args = AttentionArgs {
            q: address(op.q)?,
            k: address(op.k)?,
            v: address(op.v)?,
            sequences,
            padding: [padding(0)?, padding(1)?],
            slopes: if op.slopes.is_empty() {
                Address::NONE
            } else {
                sequences + 24 * op.sequences.len()
            },
            bias: op.bias.map_or(Ok(Address::NONE), |bias| address(bias.values))?,
            bias_strides: op.bias.map_or([0; 4], |bias| bias.strides.map(|stride| stride as u64)),
            inputs: op.q.dtype.into(),
            bias_type: op.bias.map_or(DType::F32, |bias| bias.values.dtype).into(),
            heads: op.heads as u32,
            groups: op.groups as u32,
            key_size: op.sizes[0] as u32,
            value_size: op.sizes[1] as u32,
            steps: op.steps.map(|step| step as u32),
            before: op.window[0] as i32,
            after: op.window[1] as i32,
            bottom_right: op.bottom_right,
            scale: op.scale,
            bias_scale: op.bias_scale,
            key: op.key.map_or(Ok(own_key), address)?,
            threshold: op.dropping.threshold,
            kept_factor: op.dropping.factor,
            unit: rule.map(TensorCore::from).unwrap_or_default(),
            ..AttentionArgs::default()
        };
        Ok(Pass { op, kernel: self.attention_kernel(op, is_backward)?, args, _table: table })
    }

    fn sum(
        &self,
        Pass { op, kernel, args, .. }: &Pass<'_>,
        summed: Summed,
        out: &Output<'_>,
    ) -> Result<()> {
        let longest = op.sequences.iter().map(|it| it.lens[summed.side()]).max().unwrap_or(0);
        let width = if summed == Summed::ScoreGradient { 1 } else { op.sizes[summed.size()] };
        let tiles = [longest.div_ceil(ATTENTION_OWNERS), width.div_ceil(ATTENTION_TILE)];
        let args = AttentionArgs {
            out: out_address(out)?,
            summed: summed as u32,
            owns_keys: summed.side() == 1,
            owner_tiles: tiles[0] as u32,
            column_tiles: tiles[1] as u32,
            ..*args
        };
        self.launch(kernel, op.sequences.len() * op.heads * tiles[0] * tiles[1], args)
    }
}
