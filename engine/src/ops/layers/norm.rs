//! LayerNorm and RMSNorm, over the last dimension.

use samebits_core::op::Per;
use samebits_core::{Function, Result, ensure, named_enum};

use super::{ensure_floats, ensure_width};
use crate::Tensor;
use crate::ops::deferred::Deferred;
use crate::ops::terms::Terms;

named_enum! {
    /// How a row is normalised.
    #[derive(Default)]
    pub enum Normalization as "normalization" {
        /// To mean 0 and variance 1, with a weight and a bias.
        #[default]
        LayerNorm = "layernorm",
        /// To a mean square of 1, with a weight.
        RmsNorm = "rmsnorm",
    }
}

/// All that decides a norm, but for its parameters.
#[derive(Debug, Clone, Copy)]
pub struct NormRule {
    /// Its kind.
    pub normalization: Normalization,
    /// What is added to the variance.
    pub eps: f64,
    /// Whether it multiplies by 1 + gamma.
    pub zero_centered_gamma: bool,
}

/// What a norm keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct NormSaved {
    x: Tensor,
    gamma: Tensor,
    /// What is taken off gamma.
    gamma_offset: f32,
    mean: Option<Tensor>,
    factor: Tensor,
}

impl NormRule {
    /// Whether it is possible.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            (0.0..=f64::from(f32::MAX)).contains(&self.eps),
            Option,
            "eps is {}; expected a finite number that is not negative",
            self.eps
        );
        Ok(())
    }

    fn gamma_offset(&self) -> f32 {
        if self.zero_centered_gamma { -1.0 } else { 0.0 }
    }

    /// What a pass over `x` has saved, from its [`NormSaved::statistics`].
    pub fn saved(&self, x: &Tensor, gamma: &Tensor, statistics: [Tensor; 2]) -> NormSaved {
        let ([mean, factor], gamma_offset) = (statistics, self.gamma_offset());
        let mean = (self.normalization == Normalization::LayerNorm).then_some(mean);
        NormSaved { x: x.clone(), gamma: gamma.clone(), gamma_offset, mean, factor }
    }

    /// The output, of the input's shape.
    pub fn apply(
        &self,
        x: &Tensor,
        gamma: &Tensor,
        beta: Option<&Tensor>,
    ) -> Result<(Tensor, NormSaved)> {
        self.then(x, gamma, beta, Deferred::stored)
    }

    /// What `next` makes of the output, which it must store or quantize.
    pub fn then<'a, T>(
        &self,
        x: &'a Tensor,
        gamma: &'a Tensor,
        beta: Option<&'a Tensor>,
        next: impl FnOnce(&mut Deferred<'a>) -> Result<T>,
    ) -> Result<(T, NormSaved)> {
        ensure_width("norm", x, gamma.len())?;
        for (name, vector) in [("gamma", gamma), ("beta", beta.unwrap_or(gamma))] {
            ensure_floats("norm", name, vector, &[gamma.len()])?;
        }
        let is_centred = self.normalization == Normalization::LayerNorm;
        let (mean, first, gamma_offset) =
            (is_centred.then_some(0), usize::from(is_centred), self.gamma_offset());
        let of_rows = [
            Terms::of(Function::Sum, x).averaged(),
            Terms::of(Function::Variance, x).of_pass(mean).averaged(),
            Terms::over(x.device(), Function::InverseRoot, [1, 1, x.as_matrix()[0], 1])
                .of_pass(first)
                .constants([self.eps as f32]),
        ];
        let normalized = Terms::of(Function::Normalize, x).of_pass(mean).of_pass(first + 1);
        let last = normalized.per_column(gamma).per_column(beta).constants([gamma_offset]);
        let mut y = Deferred::new(&of_rows[1 - first..], last, (x.dtype(), x.shape()))?;
        let (result, values) = (next(&mut y)?, y.of_rows());
        Ok((result, self.saved(x, gamma, [values[0].clone(), values[first + 1].clone()])))
    }
}

impl NormSaved {
    /// Each row's mean, unless it is RMSNorm, and its factor.
    pub fn statistics(self) -> (Option<Tensor>, Tensor) {
        (self.mean, self.factor)
    }

    fn terms(&self, function: Function) -> Terms<'_> {
        Terms::of(function, &self.x).per_row(&self.mean).per_row(&self.factor)
    }

    fn weighted(&self, function: Function) -> Terms<'_> {
        self.terms(function).per_column(&self.gamma).constants([self.gamma_offset])
    }

    /// The gradient of the input, and the f32 gradient of gamma.
    pub fn gradients(&self, dy: &Tensor) -> Result<[Tensor; 2]> {
        ensure_floats("norm", "the gradient", dy, self.x.shape())?;
        let weighted_dy =
            Terms::of(Function::Dot, dy).per_column(&self.gamma).constants([self.gamma_offset]);
        let of_rows =
            [self.weighted(Function::NormDot).each(dy).averaged(), weighted_dy.averaged()];
        let offset = self.mean.as_ref().map(|_| 1);
        let last = self.weighted(Function::NormGradient).each(dy).of_pass(offset).of_pass(0);
        let (of_rows, like_x) =
            (&of_rows[..1 + offset.unwrap_or(0)], (self.x.dtype(), self.x.shape()));
        let dx = Deferred::new(of_rows, last, like_x)?.stored()?;
        Ok([
            dx,
            self.terms(Function::NormDot)
                .each(None)
                .each(dy)
                .constants([-1.0])
                .total(Per::Column)?,
        ])
    }
}

/// The f32 gradient of a bias that was added to each row.
pub fn bias_gradient(dy: &Tensor) -> Result<Tensor> {
    Terms::of(Function::Sum, dy).total(Per::Column)
}
