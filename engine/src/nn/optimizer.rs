//! AdamW. Its step reads nothing from the device.

use std::collections::BTreeMap;

use samebits_core::op::ensure_dtype;
use samebits_core::{DType, Error, Result, ensure};

use super::buckets::{Member, buckets, join, split};
use super::{Parameter, State};
use crate::setters::setters;
use crate::{Tensor, convert};

const SUFFIXES: [&str; 3] = [".exp_avg", ".exp_avg_sq", ".step"];

/// What Adam remembers of one parameter.
#[derive(Debug, Clone)]
pub(crate) struct Moments {
    pub first: Tensor,
    pub second: Tensor,
    pub steps: u64,
}

/// Adam with decoupled weight decay, and PyTorch's defaults. Its moments are f32, and a 16-bit parameter
/// is stepped through an f32 master copy. The settings may change between steps.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AdamW {
    /// By default, 0.001.
    pub learning_rate: f64,
    /// How much of each moment a step keeps. By default, 0.9 and 0.999.
    pub betas: [f64; 2],
    /// What is added to the root of the second moment. By default, 1e-8.
    pub eps: f64,
    /// By default, 0.01.
    pub weight_decay: f64,
    moments: BTreeMap<String, Moments>,
}

setters!(AdamW { learning_rate: f64, betas: [f64; 2], eps: f64, weight_decay: f64 });

impl Default for AdamW {
    fn default() -> Self {
        Self {
            learning_rate: 1e-3,
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            moments: BTreeMap::new(),
        }
    }
}

impl AdamW {
    pub(crate) fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("learning_rate", self.learning_rate),
            ("eps", self.eps),
            ("weight_decay", self.weight_decay),
        ] {
            ensure!(
                value >= 0.0 && value.is_finite(),
                Option,
                "{name} is {value}; expected a finite number that is not negative"
            );
        }
        ensure!(
            self.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            Option,
            "betas are {:?}; expected at least 0 and less than 1",
            self.betas
        );
        Ok(())
    }

    /// Steps each parameter that has a gradient, and clears that gradient. So if memory runs out on the
    /// way, calling it again finishes the step.
    pub fn step(&mut self, state: State<'_>) -> Result<()> {
        self.validate()?;
        state.ensure_unique_names()?;
        for (name, parameter) in &state.parameters {
            self.moments.get(name).iter().try_for_each(|moments| {
                parameter.ensure_fits(&format!("the moment of {name}"), &moments.first)
            })?;
        }
        let mut members = state.parameters;
        members.retain(|(_, parameter)| parameter.gradient.is_some());
        // Parameters almost always agree on their step, and then share one upload.
        let mut latest: Option<(u64, Tensor)> = None;
        for bucket in buckets(members, |name| self.steps_of(name)) {
            let (earlier, device) =
                (self.steps_of(&bucket[0].0).unwrap_or(0), bucket[0].1.value.device());
            let (_, schedule) = match latest.take() {
                Some(same) if same.0 == earlier && same.1.is_on(device) => latest.insert(same),
                _ => latest.insert((earlier, self.schedule(device, earlier)?)),
            };
            self.step_bucket(bucket, schedule)?;
        }
        Ok(())
    }

    fn steps_of(&self, name: &str) -> Option<u64> {
        self.moments.get(name).map(|moments| moments.steps)
    }

    /// After an error, nothing has changed.
    fn step_bucket(&mut self, bucket: Vec<Member<'_, String>>, schedule: &Tensor) -> Result<()> {
        let parameters = || bucket.iter().map(|(_, parameter)| &**parameter);
        let old = || bucket.iter().filter_map(|(name, _)| self.moments.get(name));
        let joined = self.steps_of(&bucket[0].0).map(|steps| -> Result<Moments> {
            let first = join(old().map(|moments| &moments.first))?;
            Ok(Moments { first, second: join(old().map(|moments| &moments.second))?, steps })
        });
        let (weight, Moments { first, second, steps }) = self.stepped(
            &join(parameters().map(Parameter::exact))?,
            &join(parameters().filter_map(Parameter::gradient))?,
            joined.transpose()?.as_ref(),
            schedule,
        )?;
        let (value, master) = match bucket[0].1.value.dtype() {
            DType::F32 => (weight, None),
            dtype => (convert(&weight, dtype)?, Some(weight)),
        };
        let mut masters = master.map_or(Ok(Vec::new()), |it| split(it, &bucket))?.into_iter();
        let values = split(value, &bucket)?;
        let moments = split(first, &bucket)?.into_iter().zip(split(second, &bucket)?);
        for (((name, parameter), value), (first, second)) in
            bucket.into_iter().zip(values).zip(moments)
        {
            let (master, changes) = (masters.next(), parameter.changes + 1);
            *parameter = Parameter { value, gradient: None, master, changes };
            self.moments.insert(name, Moments { first, second, steps });
        }
        Ok(())
    }

    /// What must be saved to go on later: `NAME.exp_avg`, `NAME.exp_avg_sq` and `NAME.step`.
    pub fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for (name, Moments { first, second, steps }) in &self.moments {
            let parts =
                [first.clone(), second.clone(), first.device().tensor(&[*steps as i64], &[])?];
            tensors.extend(SUFFIXES.map(|suffix| format!("{name}{suffix}")).into_iter().zip(parts));
        }
        Ok(tensors)
    }

    /// The inverse of [`AdamW::tensors`]. After an error, nothing has changed.
    pub fn load(&mut self, mut tensors: BTreeMap<String, Tensor>) -> Result<()> {
        let names: Vec<String> = tensors
            .keys()
            .filter_map(|name| name.strip_suffix(SUFFIXES[0]).map(String::from))
            .collect();
        let mut moments = BTreeMap::new();
        for name in names {
            let mut take = |suffix: &str, dtype| {
                let name = format!("{name}{suffix}");
                let tensor = tensors
                    .remove(&name)
                    .ok_or_else(|| Error::Malformed(format!("there is no tensor {name:?}")))?;
                ensure_dtype("AdamW", &name, tensor.dtype(), &[dtype]).map(|()| tensor)
            };
            let (first, second) = (take(SUFFIXES[0], DType::F32)?, take(SUFFIXES[1], DType::F32)?);
            ensure!(
                first.shape() == second.shape(),
                Shape,
                "the moments of {name} are {:?} and {:?}",
                first.shape(),
                second.shape()
            );
            let &[steps @ 0..=i64::MAX] = &take(SUFFIXES[2], DType::I64)?.to_vec::<i64>()?[..]
            else {
                return Err(Error::Malformed(format!(
                    "{name}.step is not one number that is not negative"
                )));
            };
            moments.insert(name, Moments { first, second, steps: steps as u64 });
        }
        if let Some(name) = tensors.keys().next() {
            return Err(Error::Malformed(format!("the tensor {name:?} belongs to no moments")));
        }
        self.moments = moments;
        Ok(())
    }
}
