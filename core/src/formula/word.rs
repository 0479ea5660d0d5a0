//! The values in a formula, with operators. `+ - * /` are those of f32, and `& | ^ << >>` work on bits.

use std::ops;

use super::Steps;

/// The sign bit of an f32.
pub const SIGN: u32 = 1 << 31;

/// 32 bits: an f32, an integer or a flag. Wherever one is taken, an `f32` or a `u32` will do.
#[derive(Debug, Clone, Copy)]
pub struct Word<S>(pub S);

impl<S: Steps> From<u32> for Word<S> {
    #[inline(always)]
    fn from(bits: u32) -> Self {
        Self(S::constant(bits))
    }
}

impl<S: Steps> From<f32> for Word<S> {
    #[inline(always)]
    fn from(value: f32) -> Self {
        value.to_bits().into()
    }
}

macro_rules! operators {
    ($literal:ty: $($trait:ident::$method:ident = $step:ident),+) => {$(
        impl<S: Steps> ops::$trait for Word<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(S::$step(self.0, other.0))
            }
        }

        impl<S: Steps> ops::$trait<$literal> for Word<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: $literal) -> Self {
                ops::$trait::$method(self, Self::from(other))
            }
        }

        impl<S: Steps> ops::$trait<Word<S>> for $literal {
            type Output = Word<S>;

            #[inline(always)]
            fn $method(self, other: Word<S>) -> Word<S> {
                ops::$trait::$method(Word::<S>::from(self), other)
            }
        }
    )+};
}
operators!(f32: Add::add = add, Sub::sub = sub, Mul::mul = mul, Div::div = div);
operators!(u32: BitAnd::bitand = and, BitOr::bitor = or, BitXor::bitxor = xor);
operators!(u32: Shl::shl = shift_left, Shr::shr = shift_right);

impl<S: Steps> ops::Neg for Word<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self ^ SIGN
    }
}

/// The opposite of a flag.
impl<S: Steps> ops::Not for Word<S> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        self ^ 1
    }
}

macro_rules! methods {
    ($($step:ident: $name:ident($($other:ident),*);)+) => {$(
        #[doc = concat!("[`Step::", stringify!($step), "`](super::Step::", stringify!($step), ").")]
        #[inline(always)]
        #[must_use]
        pub fn $name(self, $($other: impl Into<Self>),*) -> Self {
            Self(S::$name(self.0, $($other.into().0),*))
        }
    )+};
}

impl<S: Steps> Word<S> {
    methods! {
        Sqrt: sqrt();
        Fma: fma(factor, addend);
        Less: less(other);
        AtMost: at_most(other);
        Equal: equal(other);
        Plus: plus(other);
        Minus: minus(other);
        Times: times(other);
        TimesHigh: times_high(other);
        LeadingZeros: leading_zeros();
        Below: below(other);
        Same: same(other);
        Select: select(if_set, otherwise);
    }

    /// The magnitude of an f32.
    #[inline(always)]
    #[must_use]
    pub fn abs(self) -> Self {
        self & !SIGN
    }

    /// self > other, for f32.
    #[inline(always)]
    #[must_use]
    pub fn exceeds(self, other: impl Into<Self>) -> Self {
        other.into().less(self)
    }

    /// Whether an f32 is neither +0 nor -0.
    #[inline(always)]
    #[must_use]
    pub fn is_set(self) -> Self {
        !self.equal(0f32)
    }

    /// Whether an f32 is NaN.
    #[inline(always)]
    #[must_use]
    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// The top bit, as a flag. That of a NaN differs between backends, so no result may depend on it.
    #[inline(always)]
    #[must_use]
    pub fn has_sign(self) -> Self {
        self >> 31
    }
}
