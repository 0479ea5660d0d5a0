//! The operators and methods that build an [`Expr`]. A [`Tensor`] has them all too.

use std::ops;

use samebits_core::DType;

use super::{Expr, Reducer};
use crate::Tensor;

macro_rules! operators {
    ($($type:ty),+) => {$(
        operators!(@binary $type: Add::add = addition, Sub::sub = subtraction, Mul::mul = multiplication,
            Div::div = division, BitAnd::bitand = bitwise_and, BitOr::bitor = bitwise_or,
            BitXor::bitxor = bitwise_xor);
        operators!(@unary $type: Neg::neg = negation, Not::not = bitwise_not);
        // One type of each kind, so that a literal on the left needs no suffix.
        operators!(@number f32, $type: Add::add, Sub::sub, Mul::mul, Div::div);
        operators!(@number i64, $type: Add::add, Sub::sub, Mul::mul, Div::div);
    )+};
    (@binary $type:ty: $($trait:ident::$method:ident = $function:ident),+) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for $type {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.$function(other)
            }
        }
    )+};
    (@unary $type:ty: $($trait:ident::$method:ident = $function:ident),+) => {$(
        impl ops::$trait for $type {
            type Output = Expr;

            fn $method(self) -> Expr {
                self.$function()
            }
        }
    )+};
    (@number $number:ty, $type:ty: $($trait:ident::$method:ident),+) => {$(
        impl ops::$trait<$type> for $number {
            type Output = Expr;

            fn $method(self, other: $type) -> Expr {
                ops::$trait::$method(Expr::from(self), other)
            }
        }
    )+};
}
operators!(Expr, &Expr, Tensor, &Tensor);

macro_rules! on_both {
    ($($method:item)+) => {
        impl Expr { $($method)+ }
        impl Tensor { $($method)+ }
    };
}

on_both! {
    /// Each element in another type. Integers wrap, and become floats by way of f32. Floats become
    /// integers toward zero and within the type's limits, with 0 for NaN. All but zero is true.
    pub fn to(&self, dtype: DType) -> Expr {
        Expr::from(self).converted(dtype)
    }

    /// `if_true` where this `Bool` tensor is true, and `otherwise` elsewhere: PyTorch's `where`.
    pub fn select(&self, if_true: impl Into<Expr>, otherwise: impl Into<Expr>) -> Expr {
        Expr::from(self).selected(vec![if_true.into(), otherwise.into()])
    }

    /// The sum over these axes, which the result lacks. Floats are added in f32, in pairs; integers and
    /// `Bool` give `I64`.
    pub fn sum(&self, axes: &[usize]) -> Expr {
        Expr::from(self).reduced("sum", Reducer::Sum, axes)
    }

    /// The mean of floats over these axes.
    pub fn mean(&self, axes: &[usize]) -> Expr {
        Expr::from(self).reduced("mean", Reducer::Mean, axes)
    }

    /// The largest element over these axes, or NaN if there is one. A zero result is +0. For `Bool`,
    /// whether any is true.
    pub fn max(&self, axes: &[usize]) -> Expr {
        Expr::from(self).reduced("max", Reducer::Max, axes)
    }

    /// The smallest, likewise. For `Bool`, whether all are true.
    pub fn min(&self, axes: &[usize]) -> Expr {
        Expr::from(self).reversed().reduced("min", Reducer::Max, axes).reversed()
    }

    /// The elements that integer `indices` name along `axis`. A vector picks whole slices, as PyTorch's
    /// `index_select` does. Otherwise each element has its own index, as in PyTorch's `gather`, and axes
    /// of length 1 are broadcast. An index outside the axis is the error of the device's next read.
    pub fn gather(&self, axis: usize, indices: impl Into<Expr>) -> Expr {
        Expr::from(self).gathered(axis, indices.into())
    }

    /// A copy with `source` written to the elements that [`gather`](Self::gather) would read. Where
    /// indices repeat, the last wins.
    pub fn scatter(&self, axis: usize, indices: impl Into<Expr>, source: impl Into<Expr>) -> Expr {
        Expr::from(self).scattered(axis, [indices.into(), source.into()], false)
    }

    /// A copy with `source` added to those elements, in the order of the indices. 16-bit floats are added
    /// in f32, and rounded once.
    pub fn scatter_add(&self, axis: usize, indices: impl Into<Expr>, source: impl Into<Expr>) -> Expr {
        Expr::from(self).scattered(axis, [indices.into(), source.into()], true)
    }
}
