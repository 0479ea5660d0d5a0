//! All that a layer or a model holds, by name.

use std::collections::BTreeMap;

use samebits_core::op::ensure_dtype;
use samebits_core::{DType, Error, Result, ensure};

use super::Parameter;
use super::linear::Fp8State;
use crate::Tensor;
use crate::ops::cast::as_type;
use crate::recipe::Direction;
use crate::recipe::histories::Tracked;
use crate::recipe::history::History;

/// The parameters and the scaling state of some layers, borrowed, under TransformerEngine's names.
/// Every layer has a `state()`, and a model joins those of its layers.
#[derive(Debug, Default)]
pub struct State<'a> {
    pub(super) parameters: Vec<(String, &'a mut Parameter)>,
    /// Each with the prefix of its names.
    pub(super) products: Vec<(String, &'a mut Fp8State)>,
}

fn missing(name: &str) -> Error {
    Error::Malformed(format!("there is no tensor {name:?}"))
}

impl<'a> State<'a> {
    /// Adds a parameter.
    #[must_use]
    pub fn with(mut self, name: &str, parameter: &'a mut Parameter) -> Self {
        self.parameters.push((name.into(), parameter));
        self
    }

    /// Adds all of `other`, with `prefix` before each name.
    #[must_use]
    pub fn join(mut self, prefix: &str, other: Self) -> Self {
        self.parameters.extend(
            other.parameters.into_iter().map(|(name, part)| (format!("{prefix}{name}"), part)),
        );
        self.products.extend(
            other.products.into_iter().map(|(name, part)| (format!("{prefix}{name}"), part)),
        );
        self
    }

    /// The parameters, in the order in which they were added.
    pub fn parameters(self) -> Vec<(String, &'a mut Parameter)> {
        self.parameters
    }

    pub(super) fn ensure_unique_names(&self) -> Result<()> {
        let mut names: Vec<_> = self.parameters.iter().map(|(name, _)| name).collect();
        names.sort();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::Option(format!(
                "two parameters are named {:?}; join each layer under its own prefix",
                pair[0]
            ))),
            None => Ok(()),
        }
    }

    /// What must be saved to go on later: each parameter, `NAME.master` for the f32 value behind a 16-bit
    /// one, and the scales and amax histories of delayed scaling.
    pub fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        self.ensure_unique_names()?;
        let mut tensors = BTreeMap::new();
        for (name, parameter) in &self.parameters {
            tensors.insert(name.clone(), parameter.value.clone());
            tensors
                .extend(parameter.master.clone().map(|master| (format!("{name}.master"), master)));
        }
        tensors.extend(self.scaling()?);
        Ok(tensors)
    }

    /// Only the state of delayed scaling.
    fn scaling(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for (prefix, product) in &self.products {
            for (&direction, history) in Direction::ALL.iter().zip(&product.histories.by_direction)
            {
                let history = history.as_ref().map(Tracked::settled).transpose()?;
                let parts = history.into_iter().flat_map(|History { scale, amax }| [scale, amax]);
                tensors.extend(direction.names(prefix).into_iter().zip(parts));
            }
        }
        Ok(tensors)
    }

    /// The inverse of [`State::tensors`]. Every parameter must be there, and nothing unknown. Gradients
    /// and kept quantized weights are dropped, and parameters keep their types. After an error, nothing has changed.
    pub fn load(mut self, mut tensors: BTreeMap<String, Tensor>) -> Result<()> {
        self.ensure_unique_names()?;
        let mut parameters = Vec::new();
        for (name, parameter) in &self.parameters {
            let (value, master) = (
                tensors.remove(name).ok_or_else(|| missing(name))?,
                tensors.remove(&format!("{name}.master")),
            );
            parameter.ensure_fits(name, &value)?;
            if let Some(master) = &master {
                parameter.ensure_fits(name, master)?;
                ensure_dtype(name, "master", master.dtype(), &[DType::F32])?;
            }
            let dtype = parameter.value.dtype();
            let value =
                as_type(master.clone().filter(|_| dtype != value.dtype()).unwrap_or(value), dtype)?;
            parameters.push(Parameter {
                value,
                gradient: None,
                master: master.filter(|_| dtype != DType::F32),
                changes: 0,
            });
        }
        self.load_scaling(tensors)?;
        self.parameters.into_iter().zip(parameters).for_each(|((_, old), new)| *old = new);
        Ok(())
    }

    /// The inverse of [`State::scaling`].
    fn load_scaling(&mut self, mut tensors: BTreeMap<String, Tensor>) -> Result<()> {
        let mut histories = Vec::new();
        for (prefix, product) in &self.products {
            let mut take = |direction: Direction| {
                let [scale_name, amax_name] = direction.names(prefix);
                let (scale, amax) = match (tensors.remove(&scale_name), tensors.remove(&amax_name))
                {
                    (None, None) => return Ok(None),
                    (scale, amax) => (
                        scale.ok_or_else(|| missing(&scale_name))?,
                        amax.ok_or_else(|| missing(&amax_name))?,
                    ),
                };
                ensure!(
                    [&scale, &amax].iter().all(|tensor| tensor.is_on(&product.histories.device)),
                    WrongDevice,
                    "{scale_name} or {amax_name} is not on its layer's device"
                );
                History::new(scale, amax, direction, prefix).map(|it| Some(it.into()))
            };
            histories.push([take(Direction::Forward)?, take(Direction::Backward)?]);
        }
        if let Some(name) = tensors.keys().next() {
            return Err(Error::Malformed(format!("the tensor {name:?} belongs to no layer")));
        }
        for ((_, product), histories) in self.products.iter_mut().zip(histories) {
            (product.histories.by_direction, product.kept_weight) = (histories, None);
            product.waiting_since = [None; 2];
        }
        Ok(())
    }
}
