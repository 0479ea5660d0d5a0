//! The ops that a backend may fuse, element by element.

use super::Reference;
use super::elements::{Reader, Writer};
use super::map::in_pairs;
use crate::formula::{PARAMETERS, Site, Word, layers};
use crate::op::{Adam, Checked, Coded, History, Op, QuantizeCopies, Rescale, ScaledBy, Source};
use crate::{
    Backend, Combine, DType, Encoding, Fused, Input, Overflow, Result, ScaleRule, Tiling, host,
};

/// A formula at one position.
fn value<const N: usize>(
    formula: fn(&Site<u32>, [Word<u32>; N]) -> Word<u32>,
    constants: &[f32],
    inputs: [f32; N],
) -> f32 {
    let word = |value: f32| Word(value.to_bits());
    let parameters: [_; PARAMETERS] =
        std::array::from_fn(|index| word(constants.get(index).copied().unwrap_or(0.0)));
    f32::from_bits(formula(&Site { parameters, random: Word(0) }, inputs.map(word)).0)
}

fn finite(x: f32) -> f32 {
    value(layers::finite, &[], [x])
}

/// `max` skips NaN.
fn amax(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |largest, x| largest.max(x.abs()))
}

fn floats(x: Input<'_>) -> Result<Vec<f32>> {
    let reader = Reader::new(x)?;
    Ok((0..x.len).map(|index| reader.get(index)).collect())
}

impl Fused for Reference {
    fn quantize_copies(&self, op: Checked<QuantizeCopies<'_>>) -> Result<bool> {
        let op = op.into_inner();
        let ([rows, cols], (rule, epsilon), target) = (op.shape, op.rule(), op.target());
        let x = match op.source {
            Source::Stored(x) => floats(x)?,
            Source::Computed(mut passes) => {
                self.passes(passes.reborrow().checked(self.id)?)?;
                floats(passes.last().out.as_input())?
            }
        };
        if let Some(sums) = op.column_sums {
            let mut sums = Writer::new(sums)?;
            for col in 0..cols {
                let term = |row: usize| x[row * cols + col].to_bits();
                sums.set(col, 0.0 + in_pairs(Combine::Sum, 0..rows, term));
            }
        }
        let constants = [target, epsilon, f32::from(rule == ScaleRule::Pow2)];
        let own = |amax| value(layers::multiplier, &constants, [amax]);
        let mut of_history = None;
        if let ScaledBy::History { given, amax: out, .. } = op.scaled_by {
            let largest = amax(x.iter().copied());
            Writer::new(out)?.set(0, finite(largest));
            let given = given.map(floats).transpose()?.map(|given| given[0]);
            of_history = Some(given.filter(|&given| given != 0.0).unwrap_or(own(largest)));
        }
        let marked = |x: f32| if op.marks_infinities && x.is_infinite() { f32::NAN } else { x };
        let encoding = Encoding::of_format(op.format);
        for Coded { block, is_turned, codes, scale } in op.copies {
            let tiling = Tiling::new(block, rows, cols)?;
            let stored_at = |index: usize, [down, across]: [usize; 2]| match is_turned {
                true => index % across * down + index / across,
                false => index,
            };
            let block_of = |index: usize| tiling.block_at(index / cols, index % cols);
            let mut multipliers = host::zeroed::<f32>(tiling.blocks())?;
            for (index, &x) in x.iter().enumerate() {
                multipliers[block_of(index)] = amax([multipliers[block_of(index)], marked(x)]);
            }
            let (mut codes, mut scale) = (Writer::new(codes)?, Writer::new(scale)?);
            for (index, multiplier) in multipliers.iter_mut().enumerate() {
                let place = stored_at(index, tiling.grid());
                if rule.scale_dtype() == DType::U8 {
                    let byte;
                    (*multiplier, byte) = rule.derive(op.format, *multiplier);
                    scale.set_bits(place, byte);
                } else {
                    *multiplier = of_history.unwrap_or(own(*multiplier));
                    scale.set(place, 1.0 / *multiplier);
                }
            }
            for (index, &x) in x.iter().enumerate() {
                let scaled = marked(x) * multipliers[block_of(index)];
                let code = encoding.encode(scaled.into(), 0, Overflow::Saturate);
                codes.set_bits(stored_at(index, op.shape), code);
            }
        }
        Ok(true)
    }

    fn rescale(&self, op: Checked<Rescale<'_>>) -> Result<bool> {
        let Rescale { histories, out } = op.into_inner();
        let mut results = Vec::new();
        for History { scale, amaxes, length, step } in histories {
            let (slots, mut scale, mut amaxes) = (scale.len, floats(scale)?, floats(amaxes)?);
            let oldest = amaxes.len() - (length - 1) * slots;
            let past = |amaxes: &[f32], slot: usize| {
                Vec::from_iter(amaxes[oldest..].iter().copied().skip(slot).step_by(slots))
            };
            if let Some(step) = step {
                let latest = step.latest.map(floats).transpose()?.unwrap_or_default();
                let old = std::mem::replace(&mut amaxes, vec![0.0; oldest + (length - 1) * slots]);
                for slot in 0..slots {
                    let first = finite(match latest.get(slot) {
                        Some(&latest) if step.replaces => latest,
                        Some(&latest) => amax([old[slot], latest]),
                        None => old[slot],
                    });
                    let mut all = Vec::from_iter(past(&old, slot).into_iter().map(finite));
                    all.push(first);
                    let chosen = if step.follows_latest { first } else { amax(all.clone()) };
                    let inputs = [chosen, first, scale[slot]];
                    scale[slot] = value(layers::next_scale, &[step.target, 1.0], inputs);
                    // A tensor that was not used keeps its history as it is.
                    for (row, &kept) in
                        all[usize::from(first != 0.0)..][..length - 1].iter().enumerate()
                    {
                        amaxes[oldest + row * slots + slot] = kept;
                    }
                }
                results.extend([&scale[..], &amaxes, &[length as f32]].concat());
            }
            results.extend(scale.iter().enumerate().map(|(slot, &scale)| {
                let is_known = match length {
                    1 => scale != 1.0,
                    _ => finite(amax(past(&amaxes, slot))) != 0.0,
                };
                if is_known { scale } else { 0.0 }
            }));
        }
        let mut out = Writer::new(out)?;
        results.into_iter().enumerate().for_each(|(index, result)| out.set(index, result));
        Ok(true)
    }

    fn adam(&self, op: Checked<Adam<'_>>) -> Result<bool> {
        for it in op.into_inner().0 {
            let (mut weights, encoding) = (floats(it.weight)?, Encoding::of(it.weight.dtype));
            for (weight, master) in weights.iter_mut().zip(it.master.map_or(Ok(vec![]), floats)?) {
                let code = encoding.encode(master.into(), 0, Overflow::Nonsaturating);
                *weight = if encoding.decode(code) as f32 == *weight { master } else { *weight };
            }
            let moment = |index: usize| match it.moments {
                Some(moments) => floats(moments[index]),
                None => host::zeroed(weights.len()),
            };
            let (mut first, mut second, schedule) = (moment(0)?, moment(1)?, floats(it.schedule)?);
            for (index, gradient) in floats(it.gradient)?.into_iter().enumerate() {
                let gradient = if it.maximizes { -gradient } else { gradient };
                first[index] = value(layers::blend, &schedule[3..5], [first[index], gradient]);
                second[index] =
                    value(layers::second_moment, &schedule[5..7], [second[index], gradient]);
                let [decay, correction, rate] = [0, 1, 2].map(|index| schedule[index]);
                let inputs = [weights[index], first[index], second[index], decay, correction, rate];
                weights[index] = value(layers::adam_step, &schedule[7..], inputs);
            }
            let results = [&weights, &first, &second, &weights];
            for (out, values) in it.out.into_iter().chain(it.rounded).zip(results) {
                let mut out = Writer::new(out)?;
                values.iter().enumerate().for_each(|(index, &value)| out.set(index, value));
            }
        }
        Ok(true)
    }
}
