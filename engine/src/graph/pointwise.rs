//! The elementwise functions of tensors. A row here is all that one needs to run on every backend: it
//! gives the formula for each kind of element, and becomes a method of `Tensor` and of `Expr`.

use std::str::FromStr;

use samebits_core::op::FLOATS;
use samebits_core::{DType, Error, Result};

use super::Expr;
use super::functions::{circular, error, exponential, random, whole};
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
        #[allow(dead_code, reason = "other crates reach a private one as a `Pointwise`")]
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
    /// e to the power of each element.
    Exp: pub fn exp [x] {
        Floats => exponential::exp(x),
    }
    /// 2 to the power of each element.
    Exp2: pub fn exp2 [x] {
        Floats => exponential::exp2(x),
    }
    /// exp(x) - 1, which keeps its precision near 0.
    Expm1: pub fn expm1 [x] {
        Floats => exponential::expm1(x),
    }
    /// The natural logarithm.
    Log: pub fn log [x] {
        Floats => exponential::log(x),
    }
    /// The logarithm to base 2.
    Log2: pub fn log2 [x] {
        Floats => exponential::log2(x),
    }
    /// The logarithm to base 10.
    Log10: pub fn log10 [x] {
        Floats => exponential::log10(x),
    }
    /// log(1 + x), which keeps its precision near 0.
    Log1p: pub fn log1p [x] {
        Floats => exponential::log1p(x),
    }
    /// self to the power of `exponent`.
    Pow: pub fn pow [x, exponent] {
        Floats => exponential::pow(x, exponent),
    }
    /// The hyperbolic sine.
    Sinh: pub fn sinh [x] {
        Floats => exponential::sinh(x),
    }
    /// The hyperbolic cosine.
    Cosh: pub fn cosh [x] {
        Floats => exponential::cosh(x),
    }
    /// The hyperbolic tangent.
    Tanh: pub fn tanh [x] {
        Floats => exponential::tanh(x),
    }
    /// The inverse of `sinh`.
    Asinh: pub fn asinh [x] {
        Floats => exponential::asinh(x),
    }
    /// The inverse of `cosh`.
    Acosh: pub fn acosh [x] {
        Floats => exponential::acosh(x),
    }
    /// The inverse of `tanh`.
    Atanh: pub fn atanh [x] {
        Floats => exponential::atanh(x),
    }
    /// The sine of radians of any size.
    Sin: pub fn sin [x] {
        Floats => circular::sin(x),
    }
    /// The cosine.
    Cos: pub fn cos [x] {
        Floats => circular::cos(x),
    }
    /// The tangent.
    Tan: pub fn tan [x] {
        Floats => circular::tan(x),
    }
    /// The inverse of `sin`.
    Asin: pub fn asin [x] {
        Floats => circular::asin(x),
    }
    /// The inverse of `cos`.
    Acos: pub fn acos [x] {
        Floats => circular::acos(x),
    }
    /// The angle of the point (`x`, self).
    Atan2: pub fn atan2 [y, x] {
        Floats => circular::atan2(y, x),
    }
    /// √(self² + `other`²), without overflow on the way.
    Hypot: pub fn hypot [x, other] {
        Floats => circular::hypot(x, other),
    }
    /// The error function.
    Erf: pub fn erf [x] {
        Floats => error::erf(x),
    }
    /// 1 - erf(x), which keeps its precision for large x.
    Erfc: pub fn erfc [x] {
        Floats => error::erfc(x),
    }
    /// The inverse of `erf`.
    Erfinv: pub fn erfinv [x] {
        Floats => error::erfinv(x),
    }
    /// The nearest whole number, or the even one of two.
    Round: pub fn round [x] {
        Floats => whole::round(x),
    }
    /// The whole number at or below.
    Floor: pub fn floor [x] {
        Floats => whole::floor(x),
    }
    /// The whole number toward zero.
    Trunc: pub fn trunc [x] {
        Floats => whole::trunc(x),
    }
    /// The exact remainder, with the sign of self.
    Fmod: pub fn fmod [x, divisor] {
        Floats => whole::fmod(x, divisor),
    }
    /// The magnitude of self with the sign of `sign`.
    Copysign: pub fn copysign [x, sign] {
        Floats => whole::copysign(x, sign),
    }
    /// Integers that sort as the floats do, with NaN last.
    OrderKey: pub(super) fn order_key [x] -> I32 {
        Floats => whole::order_key(x),
    }
    /// The 64 bits of a key and a counter.
    RandomBits: pub(super) fn random_bits [key, counter] -> I64 {
        Integers => random::bits(key, counter),
    }
    /// A number from 0 up to 1, from those bits.
    RandomUniform: pub(super) fn random_uniform [key, counter] -> F32 {
        Integers => random::uniform(random::bits(key, counter)),
    }
    /// A standard normal number, from those bits.
    RandomNormal: pub(super) fn random_normal [key, counter] -> F32 {
        Integers => random::normal(random::bits(key, counter)),
    }
    /// An exponential number with mean 1, from those bits.
    RandomExponential: pub(super) fn random_exponential [key, counter] -> F32 {
        Integers => random::exponential(random::bits(key, counter)),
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
