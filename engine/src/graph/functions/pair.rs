//! A number as the sum of two f32, which has about 44 bits. It must stay finite.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Word, polynomial};

#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub high: Word<'a>,
    pub low: Word<'a>,
}

impl<'a> From<Word<'a>> for Pair<'a> {
    fn from(high: Word<'a>) -> Self {
        Self { high, low: 0f32.into() }
    }
}

impl From<f64> for Pair<'_> {
    fn from(value: f64) -> Self {
        let high = value as f32;
        Self { high: high.into(), low: ((value - f64::from(high)) as f32).into() }
    }
}

impl<'a> Pair<'a> {
    /// a + b, exactly (Knuth).
    pub fn sum(a: impl Into<Word<'a>>, b: impl Into<Word<'a>>) -> Self {
        let (a, b) = (a.into(), b.into());
        let high = a + b;
        let of_b = high - a;
        Self { high, low: (a - (high - of_b)) + (b - of_b) }
    }

    /// The same in half the steps, where b is the smaller or a is 0.
    pub fn ordered_sum(a: impl Into<Word<'a>>, b: Word<'a>) -> Self {
        let a = a.into();
        Self { high: a + b, low: b - (a + b - a) }
    }

    /// a · b, exactly (Dekker). Halves of 12 bits have exact products.
    pub fn product(a: Word<'a>, b: Word<'a>) -> Self {
        let [[a1, a2], [b1, b2]] = [a, b].map(|x| [x & 0xFFFF_F000, x - (x & 0xFFFF_F000)]);
        Self { high: a * b, low: a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2 }
    }

    pub fn rounded(self) -> Word<'a> {
        self.high + self.low
    }

    /// With a small term more.
    pub fn nudged(self, term: Word<'a>) -> Self {
        Self::ordered_sum(self.high, self.low + term)
    }

    /// A step on both parts that is exact, such as a product with a power of two.
    pub fn each(self, step: impl Fn(Word<'a>) -> Word<'a>) -> Self {
        Self { high: step(self.high), low: step(self.low) }
    }

    pub fn if_set(self, flag: Word<'a>, otherwise: impl Into<Self>) -> Self {
        let Self { high, low } = otherwise.into();
        Self { high: flag.select(self.high, high), low: flag.select(self.low, low) }
    }

    pub fn sqrt(self) -> Self {
        let root = self.high.sqrt();
        let rest = self.beyond(Self::product(root, root)) / (root + root);
        Self::ordered_sum(root, root.is_set().select(rest, 0f32))
    }

    /// What it has more than a pair that is very near.
    fn beyond(self, near: Self) -> Word<'a> {
        self.high - near.high - near.low + self.low
    }

    /// A [`polynomial`] whose first `precise` terms are added as pairs.
    pub fn polynomial(self, coefficients: &[f64], precise: usize) -> Self {
        let (first, rest) = coefficients.split_at(precise);
        first.iter().rev().fold(polynomial(self.high, rest).into(), |sum, &term| sum * self + term)
    }
}

impl Neg for Pair<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.each(|part| -part)
    }
}

impl<T: Into<Self>> Add<T> for Pair<'_> {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self::sum(self.high, other.high).nudged(self.low + other.low)
    }
}

impl<T: Into<Self>> Sub<T> for Pair<'_> {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(-other.into())
    }
}

impl<T: Into<Self>> Mul<T> for Pair<'_> {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        Self::product(self.high, other.high).nudged(self.high * other.low + self.low * other.high)
    }
}

impl<T: Into<Self>> Div<T> for Pair<'_> {
    type Output = Self;

    fn div(self, other: T) -> Self {
        let other = other.into();
        let quotient = self.high / other.high;
        let rest = self.beyond(Self::product(quotient, other.high)) - quotient * other.low;
        Self::ordered_sum(quotient, rest / other.high)
    }
}
