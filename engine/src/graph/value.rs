//! An element of any type inside a fused formula, with integer arithmetic and conversions.

use samebits_core::formula::{self, Recorded, SIGN};
use samebits_core::loss_math::power_of_two;
use samebits_core::{CANONICAL_NAN, DType};

pub(super) type Word<'a> = formula::Word<Recorded<'a>>;

/// A float is an f32 in `low`. An integer is an i64, whatever its type; recording drops the steps for a
/// high word that nothing reads.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pub low: Word<'a>,
    pub high: Word<'a>,
}

/// A float or a flag.
impl<'a> From<Word<'a>> for Value<'a> {
    fn from(low: Word<'a>) -> Self {
        Self { low, high: 0u32.into() }
    }
}

/// The least and the greatest value of an integer type.
pub(super) fn limits(dtype: DType) -> [i64; 2] {
    let least = i64::MIN >> (64 - 8 * dtype.size());
    match dtype {
        DType::Bool => [0, 1],
        DType::U8 => [0, u8::MAX.into()],
        _ => [least, !least],
    }
}

/// An unsigned word, rounded to f32. Each half is exact, so only their sum rounds.
fn unsigned_to_float(word: Word<'_>) -> Word<'_> {
    const UNITS: f32 = power_of_two(23);
    let [high, low] = [word >> 16, word & 0xFFFF].map(|half| (half | UNITS.to_bits()) - UNITS);
    high * 65536.0 + low
}

impl<'a> Value<'a> {
    pub fn of(integer: i64) -> Self {
        Self { low: (integer as u32).into(), high: ((integer >> 32) as u32).into() }
    }

    /// From what a formula reads of an element: one word, or two of an `I64`.
    pub fn loaded(dtype: DType, words: &[Word<'a>]) -> Self {
        match dtype {
            DType::I64 => Self { low: words[0], high: words[1] },
            DType::Bool => (!words[0].same(0u32)).into(),
            _ if dtype.is_integer() => Self::from(words[0]).settled(dtype),
            _ => words[0].into(),
        }
    }

    /// What is read back after this has been stored as `dtype`. So fusing keeps every rounding.
    pub fn settled(self, dtype: DType) -> Self {
        let x = self.low;
        let signed = |low: Word<'a>| Self { low, high: Word::from(0u32).minus(low >> 31) };
        match dtype {
            DType::Bool => (x & 1).into(),
            DType::U8 => (x & 0xFF).into(),
            DType::I8 => signed((x & 0xFF ^ 0x80).minus(0x80u32)),
            DType::I16 => signed((x & 0xFFFF ^ 0x8000).minus(0x8000u32)),
            DType::I32 => signed(x),
            DType::Bf16 => {
                let rounded = x.plus(0x7FFFu32).plus(x >> 16 & 1) & 0xFFFF_0000;
                x.is_nan().select(CANONICAL_NAN, rounded).into()
            }
            DType::F16 => {
                // Beside a power of two this large, an f32's last bit is the f16's: the adder rounds.
                let (magnitude, smallest_normal) = (x.abs(), power_of_two(-14));
                let binade = magnitude.less(smallest_normal).select(smallest_normal, magnitude);
                let shifter = (binade & f32::INFINITY.to_bits()).plus(13u32 << 23);
                let rounded =
                    magnitude.less(65520f32).select((magnitude + shifter) - shifter, f32::INFINITY);
                x.is_nan().select(CANONICAL_NAN, rounded | x & SIGN).into()
            }
            _ => self,
        }
    }

    /// The value in another type, before it is [`settled`](Self::settled).
    pub fn converted(self, from: DType, to: DType) -> Self {
        match (from.is_integer(), to.is_integer()) {
            (true, true) if to == DType::Bool => (!self.equal(Self::of(0))).into(),
            (false, true) if to == DType::Bool => self.low.is_set().into(),
            (false, true) => Self::truncated(self.low, limits(to)),
            (true, false) => self.to_float(from).into(),
            _ => self,
        }
    }

    fn to_float(self, from: DType) -> Word<'a> {
        let Self { low, high } = self.abs();
        let magnitude = match from {
            DType::Bool => return self.low.select(1f32, 0f32),
            DType::I64 => {
                // The leading 32 bits, with the lowest set if any bit after them is.
                let zeros = high.leading_zeros();
                let leading = high << zeros | low >> 1 >> Word::from(31u32).minus(zeros);
                let leading = high.select(leading | !(low << zeros).same(0u32), low);
                unsigned_to_float(leading) * (Word::from(127u32 + 32).minus(zeros) << 23)
            }
            _ => unsigned_to_float(low),
        };
        magnitude | self.high & SIGN
    }

    /// Toward zero, and within the limits. NaN gives 0.
    fn truncated(x: Word<'a>, [least, greatest]: [i64; 2]) -> Self {
        let (exponent, significand) = ((x.abs() >> 23).minus(127u32), x << 8 | SIGN);
        // Shifts count modulo 32, so this is the low word up to 2^32, and the high word from there.
        let leading = significand >> Word::from(31u32).minus(exponent);
        let long = Self { low: significand << exponent.plus(1u32), high: leading };
        let magnitude = Self::from(leading).if_set(exponent.below(32u32), long);
        let whole = Self::of(0).minus(magnitude).if_set(x.has_sign(), magnitude);
        let whole = Self::of(greatest).if_set(!x.less(greatest as f32), whole);
        let whole = Self::of(least).if_set(x.at_most(least as f32), whole);
        whole.if_set(Word::from(1f32).at_most(x.abs()), Self::of(0))
    }

    /// This where the flag is set, and `otherwise` elsewhere.
    pub fn if_set(self, flag: Word<'a>, otherwise: Self) -> Self {
        self.each_word(otherwise, |a, b| flag.select(a, b))
    }

    pub fn each_word(self, other: Self, step: impl Fn(Word<'a>, Word<'a>) -> Word<'a>) -> Self {
        Self { low: step(self.low, other.low), high: step(self.high, other.high) }
    }

    pub fn plus(self, other: Self) -> Self {
        let Self { low, high } = self.each_word(other, Word::plus);
        Self { low, high: high.plus(low.below(self.low)) }
    }

    pub fn minus(self, other: Self) -> Self {
        let Self { low, high } = self.each_word(other, Word::minus);
        Self { low, high: high.minus(self.low.below(other.low)) }
    }

    pub fn times(self, other: Self) -> Self {
        let across = self.low.times(other.high).plus(self.high.times(other.low));
        Self { low: self.low.times(other.low), high: self.low.times_high(other.low).plus(across) }
    }

    pub fn abs(self) -> Self {
        Self::of(0).minus(self).if_set(self.high.has_sign(), self)
    }

    pub fn less(self, other: Self) -> Word<'a> {
        let by_high = (self.high ^ SIGN).below(other.high ^ SIGN);
        by_high | self.high.same(other.high) & self.low.below(other.low)
    }

    pub fn equal(self, other: Self) -> Word<'a> {
        self.low.same(other.low) & self.high.same(other.high)
    }
}
