//! A tensor that training changes.

use samebits_core::{DType, Result, ensure};

use crate::Tensor;
use crate::ops::cast::as_type;
use crate::ops::layers::ensure_floats;
use crate::ops::terms::add;

/// A value, and the f32 gradient that backward passes have added up for it.
#[derive(Debug, Clone)]
pub struct Parameter {
    pub(super) value: Tensor,
    pub(super) gradient: Option<Tensor>,
    /// The f32 value behind a 16-bit one, once an optimizer has stepped it.
    pub(super) master: Option<Tensor>,
    /// How often the value has been replaced. It tells one step from the next.
    pub(super) changes: u64,
}

impl Parameter {
    /// From f32, bf16 or f16 values.
    pub fn new(value: Tensor) -> Result<Self> {
        ensure_floats("a parameter", "its value", &value, value.shape())?;
        Ok(Self { value: value.contiguous()?, gradient: None, master: None, changes: 0 })
    }

    /// What layers compute with.
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// Its gradient, unless no backward pass has run since the last step.
    pub fn gradient(&self) -> Option<&Tensor> {
        self.gradient.as_ref()
    }

    /// Replaces the value, and any f32 value behind it, by one of the same shape on the same device. It is
    /// rounded to the parameter's type.
    pub fn set_value(&mut self, value: Tensor) -> Result<()> {
        self.ensure_fits("the new value", &value)?;
        (self.value, self.master) = (as_type(value, self.value.dtype())?, None);
        self.changes += 1;
        Ok(())
    }

    /// Replaces or clears the gradient, as averaging over ranks does.
    pub fn set_gradient(&mut self, gradient: Option<Tensor>) -> Result<()> {
        let as_f32 = |gradient: Tensor| {
            self.ensure_fits("the gradient", &gradient)?;
            as_type(gradient, DType::F32)
        };
        self.gradient = gradient.map(as_f32).transpose()?;
        Ok(())
    }

    /// What an optimizer steps.
    pub(super) fn exact(&self) -> &Tensor {
        self.master.as_ref().unwrap_or(&self.value)
    }

    pub(super) fn ensure_fits(&self, name: &str, tensor: &Tensor) -> Result<()> {
        ensure_floats("a parameter", name, tensor, self.value.shape())?;
        ensure!(
            tensor.is_on(self.value.device()),
            WrongDevice,
            "{name} is not on its parameter's device"
        );
        Ok(())
    }

    pub(super) fn add_gradient(&mut self, gradient: Tensor) -> Result<()> {
        self.ensure_fits("the gradient from this saved pass", &gradient)?;
        self.gradient = Some(match &self.gradient {
            Some(sum) => add(sum, &gradient)?,
            None => gradient,
        });
        Ok(())
    }
}
