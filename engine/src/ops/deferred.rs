//! Formulas over the same rows, which run only when their result is needed. A quantizer may then take them
//! in its own kernel.

use samebits_core::op::{self, Passes, Source};
use samebits_core::{DType, Result};

use super::terms::{Terms, dense};
use crate::Tensor;
use crate::device::Internals;

/// A tensor whose elements may not have been computed yet.
pub struct Deferred<'a> {
    /// Those that have yet to run.
    formulas: Vec<Terms<'a>>,
    of_rows: Vec<Tensor>,
    result: Tensor,
}

impl From<&Tensor> for Deferred<'_> {
    fn from(values: &Tensor) -> Self {
        Self { formulas: Vec::new(), of_rows: Vec::new(), result: values.clone() }
    }
}

impl<'a> Deferred<'a> {
    /// Each of `of_rows` gives one f32 a row, and `last` a tensor of this type and shape.
    pub(crate) fn new(
        of_rows: &[Terms<'a>],
        last: Terms<'a>,
        (dtype, shape): (DType, &[usize]),
    ) -> Result<Self> {
        let (device, rows) = (last.device, op::product(&last.shape[..3]));
        Ok(Self {
            formulas: [of_rows, &[last]].concat(),
            of_rows: of_rows
                .iter()
                .map(|_| device.empty(DType::F32, &[rows]))
                .collect::<Result<_>>()?,
            result: device.empty(dtype, shape)?,
        })
    }

    /// For its type, shape and device.
    pub fn like(&self) -> &Tensor {
        &self.result
    }

    /// What the formulas before the last have given, once it has been stored or quantized.
    pub(crate) fn of_rows(&self) -> &[Tensor] {
        &self.of_rows
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.formulas.is_empty()
    }

    /// Its elements.
    pub fn stored(&mut self) -> Result<Tensor> {
        match self.formulas[..] {
            [] => {}
            [only] => only.store_in(&mut self.result, dense(only.shape))?,
            [first, ..] => first.device.backend().passes(first.device.check(self.passes()?)?)?,
        }
        self.formulas.clear();
        Ok(self.result.clone())
    }

    /// The same, with leading dimensions flattened into rows.
    pub(crate) fn matrix(&mut self) -> Result<Tensor> {
        self.stored()?.reshape(&self.result.as_matrix())
    }

    pub(crate) fn source(&mut self) -> Result<Source<'_>> {
        if self.is_stored() {
            self.result.input().map(Source::Stored)
        } else {
            self.passes().map(Source::Computed)
        }
    }

    fn passes(&mut self) -> Result<Passes<'_>> {
        let outputs = self.of_rows.iter_mut().chain([&mut self.result]);
        let each = self.formulas.iter().zip(outputs).map(|(terms, out)| terms.pass(out.output()?));
        each.collect::<Result<_>>().map(Passes)
    }
}
