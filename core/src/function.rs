//! The functions of the elementwise skeleton. Layers, recipes and the optimizer are built from them.
//! [`crate::layer_math`] has the arithmetic of each.

use std::fmt;

/// The most tensors that a function reads. With the result, that fills WebGPU's eight bindings.
pub const MAX_INPUTS: usize = 7;

/// How the terms along an axis are combined: neighbours in pairs, level by level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Their sum.
    Sum,
    /// The largest, or NaN if there is one.
    Max,
}

impl Combine {
    /// The term that changes no total.
    pub const fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
        }
    }

    /// Two neighbours as one.
    #[inline(always)]
    pub fn apply(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Sum => left + right,
            Self::Max if left > right || left.is_nan() => left,
            Self::Max => right,
        }
    }
}

/// Calls `$with!` on the list of functions, as `Variant: formula / inputs, how terms are combined;`.
/// Every backend has the formula under that name.
#[macro_export]
macro_rules! with_functions {
    ($with:ident) => {
        $with! {
            Identity: identity / 1, None;
            Blend: blend / 2, None;
            Product: product / 2, None;
            Choose: choose / 3, None;
            Rotate: rotate / 4, None;
            Dropout: dropout / 2, None;
            InverseRoot: inverse_root / 1, None;
            Normalize: normalized / 5, None;
            NormGradient: norm_gradient / 7, None;
            Mask: mask / 4, None;
            Softmax: softmax / 4, None;
            SoftmaxGradient: softmax_gradient / 3, None;
            Swish: swish / 2, None;
            SwishGradient: swish_gradient / 3, None;
            Rectify: rectify / 2, None;
            RectifyGradient: rectify_gradient / 3, None;
            SecondMoment: second_moment / 2, None;
            AdamStep: adam_step / 3, None;
            Root: root / 1, None;
            ClipFactor: clip_factor / 1, None;
            Multiplier: multiplier / 1, None;
            NextScale: next_scale / 3, None;
            Sum: identity / 1, Some(Combine::Sum);
            Max: identity / 1, Some(Combine::Max);
            Dot: product / 2, Some(Combine::Sum);
            Variance: squared_deviation / 2, Some(Combine::Sum);
            NormDot: norm_term / 5, Some(Combine::Sum);
            MaxScore: score / 2, Some(Combine::Max);
            SumOfExps: exponential / 3, Some(Combine::Sum);
        }
    };
}

macro_rules! declare {
    ($($variant:ident: $formula:ident / $inputs:literal, $combine:expr;)+) => {
        /// A formula, whose values are either stored or combined along an axis.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each is documented with its formula")]
        pub enum Function {
            $($variant,)+
        }

        impl Function {
            /// Every function.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name of its formula.
            pub const fn formula(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($formula),)+
                }
            }

            /// How many tensors it reads.
            pub const fn inputs(self) -> usize {
                match self {
                    $(Self::$variant => $inputs,)+
                }
            }

            /// How its values are combined, unless they are stored.
            pub const fn combine(self) -> Option<Combine> {
                match self {
                    $(Self::$variant => $combine,)+
                }
            }
        }
    };
}
with_functions!(declare);

impl Function {
    /// Whether its formula reads random bits.
    pub const fn is_random(self) -> bool {
        matches!(self, Self::Dropout)
    }

    /// The function that combines this one's partial totals.
    pub const fn of_partial_totals(self) -> Self {
        if matches!(self.combine(), Some(Combine::Max)) { Self::Max } else { Self::Sum }
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
