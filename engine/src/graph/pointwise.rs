//! The elementwise functions of tensors. A row here is all that one needs to run on every backend: it
//! gives the formula for each kind of element, and becomes a method of `Tensor` and of `Expr`.

use std::str::FromStr;

use samebits_core::op::FLOATS;
use samebits_core::{DType, Error, Result};

use super::Expr;
use super::value::Value;
use crate::Tensor;

/// The types that a formula serves. One for `Floats` gets f32 words, and the others 64-bit [`Value`]s.
enum Kind {
    Floats,
    Integers,
    IntegersAndBool,
}

impl Kind {
    fn has(self, dtype: DType) -> bool {
        match self {
            Self::Floats => FLOATS.contains(&dtype),
            Self::Integers => dtype.is_integer() && dtype != DType::Bool,
            Self::IntegersAndBool => dtype.is_integer(),
        }
    }
}

macro_rules! pointwise {
    ($(
        $(#[$doc:meta])*
        $variant:ident: $visibility:vis fn $name:ident $operands:tt $(-> $gives:ident)? {
            $($kind:ident => $formula:expr,)+
        }
    )+) => {
        /// An elementwise function.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Pointwise {
            $($(#[$doc])* $variant,)+
        }

        impl Pointwise {
            const ALL: &[Self] = &[$(Self::$variant),+];

            pub(super) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)+
                }
            }

            pub(super) fn arity(self) -> usize {
                match self {
                    $(Self::$variant => pointwise!(@count $operands),)+
                }
            }

            /// The type of its result, if it takes operands of this one.
            pub(super) fn gives(self, dtype: DType) -> Option<DType> {
                match self {$(
                    Self::$variant => ($(Kind::$kind.has(dtype))||+)
                        .then_some([$(DType::$gives,)? dtype][0]),
                )+}
            }

            /// Records it on operands of a type that it takes.
            pub(super) fn apply<'a>(self, dtype: DType, operands: &[Value<'a>]) -> Value<'a> {
                match self {
                    $($(Self::$variant if Kind::$kind.has(dtype) => {
                        let $operands = std::array::from_fn(|at| pointwise!(@$kind operands[at]));
                        Value::from($formula)
                    })+)+
                    _ => unreachable!("an expression checks its types when it is built"),
                }
            }
        }

        impl Expr {
            $(pointwise!(@method $(#[$doc])* $variant: $visibility $name $operands);)+
        }

        impl Tensor {
            $(pointwise!(@method $(#[$doc])* $variant: $visibility $name $operands);)+
        }
    };
    (@method $(#[$doc:meta])* $variant:ident: $visibility:vis $name:ident [$own:ident $(, $other:ident)*]) => {
        $(#[$doc])*
        $visibility fn $name(&self $(, $other: impl Into<Expr>)*) -> Expr {
            Pointwise::$variant.of(vec![self.into() $(, $other.into())*])
        }
    };
    (@count [$($operand:ident),+]) => { [$(stringify!($operand)),+].len() };
    (@Floats $value:expr) => { $value.low };
    (@$kind:ident $value:expr) => { $value };
}

impl FromStr for Pointwise {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.iter().copied();
        known.clone().find(|function| function.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = Vec::from_iter(known.map(Self::name)).join(", ");
            Error::Option(format!("function is {name:?}; expected one of {names}"))
        })
    }
}

pointwise! {
    /// `+`.
    Add: pub(super) fn addition [a, b] {
        Floats => a + b,
        Integers => a.plus(b),
    }
    /// `-`.
    Sub: pub(super) fn subtraction [a, b] {
        Floats => a - b,
        Integers => a.minus(b),
    }
    /// `*`.
    Mul: pub(super) fn multiplication [a, b] {
        Floats => a * b,
        Integers => a.times(b),
    }
    /// `/`.
    Div: pub(super) fn division [a, b] {
        Floats => a / b,
    }
    /// `-`, of one operand.
    Neg: pub(super) fn negation [x] {
        Floats => -x,
        Integers => Value::of(0).minus(x),
    }
    /// `&`.
    And: pub(super) fn bitwise_and [a, b] {
        IntegersAndBool => a.each_word(b, |a, b| a & b),
    }
    /// `|`.
    Or: pub(super) fn bitwise_or [a, b] {
        IntegersAndBool => a.each_word(b, |a, b| a | b),
    }
    /// `^`.
    Xor: pub(super) fn bitwise_xor [a, b] {
        IntegersAndBool => a.each_word(b, |a, b| a ^ b),
    }
    /// `!`.
    Not: pub(super) fn bitwise_not [x] {
        IntegersAndBool => x.each_word(Value::of(-1), |a, b| a ^ b),
    }
    /// The magnitude of each element.
    Abs: pub fn abs [x] {
        Floats => x.abs(),
        Integers => x.abs(),
    }
    /// The square root of each element.
    Sqrt: pub fn sqrt [x] {
        Floats => x.sqrt(),
    }
    /// self · `factor` + `addend`, rounded to f32 once.
    MulAdd: pub fn mul_add [x, factor, addend] {
        Floats => x.fma(factor, addend),
    }
    /// The larger of each pair, or NaN if either is. +0 is larger than -0.
    Maximum: pub fn maximum [x, other] {
        Floats => x.equal(other).select(x & other, (other.less(x) | x.is_nan()).select(x, other)),
        IntegersAndBool => x.if_set(other.less(x), other),
    }
    /// The smaller of each pair, or NaN if either is. -0 is smaller than +0.
    Minimum: pub fn minimum [x, other] {
        Floats => x.equal(other).select(x | other, (x.less(other) | x.is_nan()).select(x, other)),
        IntegersAndBool => x.if_set(x.less(other), other),
    }
    /// Where self = `other`.
    Equal: pub fn equal [x, other] -> Bool {
        Floats => x.equal(other),
        IntegersAndBool => x.equal(other),
    }
    /// Where self ≠ `other`, as NaN always is.
    NotEqual: pub fn not_equal [x, other] -> Bool {
        Floats => !x.equal(other),
        IntegersAndBool => !x.equal(other),
    }
    /// Where self < `other`.
    Less: pub fn less [x, other] -> Bool {
        Floats => x.less(other),
        IntegersAndBool => x.less(other),
    }
    /// Where self ≤ `other`.
    LessEqual: pub fn less_equal [x, other] -> Bool {
        Floats => x.at_most(other),
        IntegersAndBool => !other.less(x),
    }
    /// Where self > `other`.
    Greater: pub fn greater [x, other] -> Bool {
        Floats => other.less(x),
        IntegersAndBool => other.less(x),
    }
    /// Where self ≥ `other`.
    GreaterEqual: pub fn greater_equal [x, other] -> Bool {
        Floats => other.at_most(x),
        IntegersAndBool => !x.less(other),
    }
}
