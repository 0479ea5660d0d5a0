//! The three products of a linear layer, without any state. [`Linear`](super::Linear) and the Python
//! package both run on this.

use samebits_core::{Accumulate, Block, DType, Result};

use super::Pass;
use super::pass::Precision;
use crate::debug::{LayerName, Probe, Subject};
use crate::ops::gemm::product_options;
use crate::recipe::quantizer::{Copies, Factor, Gauge, Quantizer};
use crate::recipe::{BackwardOverride, Recipe, Role};
use crate::{Tensor, amax, dequantize, gemm};

/// A quantized weight that later passes may take.
#[derive(Debug, Clone)]
pub struct KeptWeight {
    pub(super) quantizer: Quantizer,
    pub(super) copies: Copies,
}

/// The input and the weight. The backward pass has the first only if it needs the weight's gradient, and
/// the second only if it needs the input's.
pub type Pair<T> = [T; 2];

/// How one pass runs them.
#[derive(Debug, Clone)]
pub struct Product {
    /// Unless they are in high precision.
    recipe: Option<Recipe>,
    calibrates: bool,
    accumulate: Accumulate,
    is_first_microbatch: Option<bool>,
    probe: Option<Probe>,
}

impl Product {
    pub(crate) fn new(pass: &Pass<'_>, name: &LayerName) -> Result<Self> {
        let probe = pass.session.as_ref().map_or(Ok(None), |session| session.probe(name))?;
        let recipe = match &pass.precision {
            Precision::Fp8(recipe) => {
                recipe.validate()?;
                let is_allowed = probe.as_ref().map_or(Ok(true), |probe| probe.allows(recipe))?;
                is_allowed.then(|| recipe.clone())
            }
            Precision::Calibrating(recipe) => recipe.validate().map(|()| None)?,
            Precision::High(_) => None,
        };
        Ok(Self {
            recipe,
            calibrates: matches!(pass.precision, Precision::Calibrating(_)),
            accumulate: pass.accumulate(),
            is_first_microbatch: pass.is_first_microbatch,
            probe,
        })
    }

    /// For the layer that debug configs know by `name`.
    pub fn named(pass: &Pass<'_>, name: &str) -> Result<Self> {
        Self::new(pass, &LayerName::new(Some(name)))
    }

    /// The recipe of the backward products, if they are in FP8.
    pub(super) fn backward_recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref().filter(|recipe| recipe.backward_override().is_none())
    }

    fn quantized_weight(
        &self,
        recipe: &Recipe,
        weight: impl Fn() -> Result<Tensor>,
        both: bool,
        kept: &mut Option<KeptWeight>,
        gauge: &mut Gauge,
    ) -> Result<Copies> {
        let quantizer = recipe.quantizer(Role::Weight);
        if let Some(kept) = kept
            && self.is_first_microbatch == Some(false)
            && kept.quantizer == quantizer
            && (kept.copies.columnwise.is_some() || !both)
        {
            return Ok(kept.copies.clone());
        }
        let copies = recipe.quantize(Role::Weight, &weight()?, both, gauge)?;
        if self.is_first_microbatch.is_some() {
            *kept = Some(KeptWeight { quantizer, copies: copies.clone() });
        }
        Ok(copies)
    }

    /// The factors of the forward product, and those that are `wanted` for the backward ones. `x` is a
    /// matrix.
    pub fn factors(
        &self,
        x: &Tensor,
        weight: impl Fn() -> Result<Tensor>,
        wanted: Pair<bool>,
        kept: &mut Option<KeptWeight>,
        [x_gauge, weight_gauge]: &mut Pair<Gauge>,
    ) -> Result<(Pair<Factor>, Pair<Option<Factor>>)> {
        let original = |side: usize| if side == 0 { Ok(x.clone()) } else { weight() };
        let mut columnwise = [None, None];
        let mut rowwise = match &self.recipe {
            None => {
                let plain = [x.clone(), weight()?];
                if self.calibrates {
                    x_gauge.amax = Some(amax(&plain[0], Block::Tensor)?);
                    weight_gauge.amax = Some(amax(&plain[1], Block::Tensor)?);
                }
                let plain = plain.map(Factor::Plain);
                columnwise = [0, 1].map(|side| wanted[side].then(|| plain[side].clone()));
                plain
            }
            Some(recipe) => {
                let both = wanted.map(|wanted| wanted && recipe.backward_override().is_none());
                let copies = [
                    recipe.quantize(Role::Input, x, both[0], x_gauge)?,
                    self.quantized_weight(recipe, &weight, both[1], kept, weight_gauge)?,
                ];
                for side in [0, 1].into_iter().filter(|&side| wanted[side]) {
                    columnwise[side] = match recipe.backward_override() {
                        None => copies[side].columnwise.clone().map(Factor::Fp8),
                        Some(BackwardOverride::HighPrecision) => {
                            Some(Factor::Plain(original(side)?))
                        }
                        Some(BackwardOverride::Dequantized) => {
                            Some(Factor::Plain(dequantize(&copies[side].rowwise, x.dtype())?))
                        }
                    };
                }
                copies.map(|copies| Factor::Fp8(copies.rowwise))
            }
        };
        if let Some(probe) = &self.probe {
            for (side, subject) in [Subject::Activation, Subject::Weight].into_iter().enumerate() {
                let (recipe, saved) = (self.recipe.as_ref(), columnwise[side].as_mut());
                probe.operand(subject, || original(side), recipe, &mut rowwise[side], saved)?;
            }
        }
        Ok((rowwise, columnwise))
    }

    /// [`Self::output`] for a pass without gradients, scaling state or probe, under the weight's own recipe.
    pub fn with_kept(
        &self,
        x: &Tensor,
        weight: &KeptWeight,
        bias: Option<&Tensor>,
        out: DType,
    ) -> Result<Tensor> {
        let x = match &self.recipe {
            Some(recipe) => {
                Factor::Fp8(recipe.quantize(Role::Input, x, false, &mut Gauge::default())?.rowwise)
            }
            None => Factor::Plain(x.clone()),
        };
        self.output(&[x, Factor::Fp8(weight.copies.rowwise.clone())], bias, out)
    }

    /// x · Wᵀ + b, as a matrix.
    pub fn output(
        &self,
        [x, weight]: &Pair<Factor>,
        bias: Option<&Tensor>,
        out: DType,
    ) -> Result<Tensor> {
        let has_tensor_scales = matches!(x, Factor::Fp8(input) if input.block() == Block::Tensor);
        let options =
            product_options(self.accumulate, [x.dtype(), weight.dtype()], has_tensor_scales, out);
        let options = bias.into_iter().fold(options, |options, bias| options.bias(bias));
        let mut y = gemm(x.operand(), weight.operand(), &options)?;
        self.probe.iter().try_for_each(|probe| probe.result(Subject::Output, &mut y))?;
        Ok(y)
    }

    /// The gradient of the input, in its type, and the f32 gradient of the weight. `dy` is a matrix.
    pub fn gradients(
        &self,
        [x, weight]: &Pair<Option<Factor>>,
        dy: &Tensor,
        input_dtype: DType,
        gauge: &mut Gauge,
    ) -> Result<Pair<Option<Tensor>>> {
        let recipe = self.backward_recipe();
        let (mut by_rows, mut by_columns) = match recipe {
            Some(recipe) => {
                let copies = recipe.quantize(Role::Gradient, dy, x.is_some(), gauge)?;
                (Factor::Fp8(copies.rowwise), copies.columnwise.map(Factor::Fp8))
            }
            None => (Factor::Plain(dy.clone()), Some(Factor::Plain(dy.clone()))),
        };
        if let Some(probe) = &self.probe {
            let original = || Ok(dy.clone());
            probe.operand(
                Subject::Gradient,
                original,
                recipe,
                &mut by_rows,
                by_columns.as_mut(),
            )?;
        }
        let multiply = |subject, a: &Factor, b: &Factor| -> Result<Tensor> {
            let (left, out) = match subject {
                Subject::Dgrad => (a.operand(), input_dtype),
                _ => (a.operand().t(), DType::F32),
            };
            let options = product_options(self.accumulate, [a.dtype(), b.dtype()], false, out);
            let mut result = gemm(left, b.operand().t(), &options)?;
            self.probe.iter().try_for_each(|probe| probe.result(subject, &mut result))?;
            Ok(result)
        };
        let dx = weight.as_ref().map(|weight| multiply(Subject::Dgrad, &by_rows, weight));
        let dw = x.as_ref().zip(by_columns).map(|(x, dy)| multiply(Subject::Wgrad, &dy, x));
        Ok([dx.transpose()?, dw.transpose()?])
    }
}
