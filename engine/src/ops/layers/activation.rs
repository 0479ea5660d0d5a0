//! Activations, plain and gated.

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{Function, Result, ensure, named_enum};

use super::{ensure_floats, with_width};
use crate::Tensor;
use crate::ops::copy::Strided;
use crate::ops::deferred::Deferred;
use crate::ops::terms::Terms;

named_enum! {
    /// The function between the two products of an MLP. A gated one takes twice the width, and gives
    /// the function of the first half times the second half.
    #[derive(Default)]
    pub enum Activation as "activation" {
        /// GELU in its tanh form.
        #[default]
        Gelu = "gelu",
        /// max(x, 0).
        Relu = "relu",
        /// Its square.
        Srelu = "srelu",
        /// x · σ(x).
        Silu = "silu",
        /// x · σ(1.702 x).
        Qgelu = "qgelu",
        /// Gated GELU.
        Geglu = "geglu",
        /// Gated ReLU.
        Reglu = "reglu",
        /// Gated squared ReLU.
        Sreglu = "sreglu",
        /// Gated SiLU.
        Swiglu = "swiglu",
        /// Gated quick GELU.
        Qgeglu = "qgeglu",
    }
}

impl Activation {
    /// Whether its input is twice as wide as its output.
    pub fn is_gated(self) -> bool {
        matches!(self, Self::Geglu | Self::Reglu | Self::Sreglu | Self::Swiglu | Self::Qgeglu)
    }

    /// The function, its gradient, and their constants.
    fn functions(self) -> ([Function; 2], [f32; 4]) {
        // (1 + tanh z) / 2 is σ(2z), and z is √(2/π) · (x + 0.044715 x³).
        const GELU: [f32; 3] = [1.595_769_2, 0.071_354_814, 0.214_064_45];
        let swish = [Function::Swish, Function::SwishGradient];
        let rectify = [Function::Rectify, Function::RectifyGradient];
        let (functions, [k1, k2, k3]) = match self {
            Self::Gelu | Self::Geglu => (swish, GELU),
            Self::Silu | Self::Swiglu => (swish, [1.0, 0.0, 0.0]),
            Self::Qgelu | Self::Qgeglu => (swish, [1.702, 0.0, 0.0]),
            Self::Relu | Self::Reglu => (rectify, [0.0; 3]),
            Self::Srelu | Self::Sreglu => (rectify, [1.0, 0.0, 0.0]),
        };
        (functions, [if self.is_gated() { 0.0 } else { -1.0 }, k1, k2, k3])
    }

    fn output_shape(self, x: &Tensor) -> Result<Vec<usize>> {
        ensure_dtype("activation", "the input", x.dtype(), FLOATS)?;
        let (shape, [_, cols]) = (x.shape(), x.as_matrix());
        ensure!(
            !self.is_gated() || cols.is_multiple_of(2),
            Shape,
            "{self} needs an even last dimension, and the input is {shape:?}"
        );
        Ok(if self.is_gated() { with_width(shape, cols / 2) } else { shape.into() })
    }

    /// `function`, with the first half of `x`, or all of it, as its first input.
    fn terms(self, function: Function, x: &Tensor) -> Terms<'_> {
        let [rows, cols] = x.as_matrix();
        let width = if self.is_gated() { cols / 2 } else { cols };
        Terms::over(x.device(), function, [1, 1, rows, width])
            .laid(x, Strided::rows(0, cols))
            .constants(self.functions().1)
    }

    /// The function of each element.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        activated(self, x)?.stored()
    }

    /// The gradient of the input.
    pub fn gradient(self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        ensure_floats("activation", "the gradient", dy, &self.output_shape(x)?)?;
        let ([_, cols], [function, slope]) = (x.as_matrix(), self.functions().0);
        let (mut dx, second_half) =
            (x.device().empty(x.dtype(), x.shape())?, Strided::rows(cols / 2, cols));
        let gate = self.is_gated().then_some(x);
        self.terms(slope, x)
            .laid(gate, second_half)
            .each(dy)
            .store_in(&mut dx, Strided::rows(0, cols))?;
        if self.is_gated() {
            self.terms(function, x).each(dy).store_in(&mut dx, second_half)?;
        }
        Ok(dx)
    }
}

/// [`Activation::apply`], for a quantizer to compute.
pub fn activated(activation: Activation, x: &Tensor) -> Result<Deferred<'_>> {
    let (shape, [_, cols], [function, _]) =
        (activation.output_shape(x)?, x.as_matrix(), activation.functions().0);
    let gate = activation.is_gated().then_some(x);
    let terms = activation.terms(function, x).laid(gate, Strided::rows(cols / 2, cols));
    Deferred::new(&[], terms, (x.dtype(), &shape))
}
