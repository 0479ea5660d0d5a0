//! The steps that formulas are made of. Each takes and gives 32-bit words, and has one right result,
//! but for which NaN it gives. A flag is 0 or 1.

#[inline(always)]
fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

macro_rules! steps {
    ($($(#[$doc:meta])* $variant:ident: $name:ident($($operand:ident),+) => $value:expr;)+) => {
        /// One step, as data.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Step {
            $($(#[$doc])* $variant,)+
        }

        /// What a formula runs on: `u32` computes each step, and [`super::Recorded`] writes it down.
        #[allow(clippy::should_implement_trait, reason = "the operators belong to `Word`")]
        pub trait Steps: Copy {
            /// These bits.
            fn constant(bits: u32) -> Self;

            $($(#[$doc])* fn $name($($operand: Self),+) -> Self;)+
        }

        impl Steps for u32 {
            #[inline(always)]
            fn constant(bits: u32) -> Self {
                bits
            }

            $(#[inline(always)]
            fn $name($($operand: Self),+) -> Self {
                $value
            })+
        }

        /// Four positions, whose steps take turns.
        impl Steps for [u32; 4] {
            #[inline(always)]
            fn constant(bits: u32) -> Self {
                [bits; 4]
            }

            $(#[inline(always)]
            fn $name($($operand: Self),+) -> Self {
                [
                    <u32 as Steps>::$name($($operand[0]),+),
                    <u32 as Steps>::$name($($operand[1]),+),
                    <u32 as Steps>::$name($($operand[2]),+),
                    <u32 as Steps>::$name($($operand[3]),+),
                ]
            })+
        }

        impl Steps for super::Recorded<'_> {
            fn constant(bits: u32) -> Self {
                Self::Constant(bits)
            }

            $(fn $name($($operand: Self),+) -> Self {
                Self::after(Step::$variant, &[$($operand),+])
            })+
        }

        impl Step {
            /// Every step.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its result. It ignores the operands that it does not take.
            pub fn compute(self, operands: [u32; 3]) -> u32 {
                match self {
                    $(Self::$variant => {
                        let [$($operand),+, ..] = operands;
                        $value
                    })+
                }
            }

            /// The same at each position, in a loop that vectorises.
            #[inline(always)]
            pub fn compute_each<const N: usize>(self, [a, b, c]: [&[u32; N]; 3], out: &mut [u32; N]) {
                match self {
                    $(Self::$variant => for at in 0..N {
                        let [$($operand),+, ..] = [a[at], b[at], c[at]];
                        out[at] = $value;
                    })+
                }
            }
        }
    };
}

steps! {
    /// The f32 sum.
    Add: add(a, b) => (float(a) + float(b)).to_bits();
    /// The f32 difference.
    Sub: sub(a, b) => (float(a) - float(b)).to_bits();
    /// The f32 product.
    Mul: mul(a, b) => (float(a) * float(b)).to_bits();
    /// The f32 quotient.
    Div: div(a, b) => (float(a) / float(b)).to_bits();
    /// The f32 square root.
    Sqrt: sqrt(a) => float(a).sqrt().to_bits();
    /// a · b + c, rounded once.
    Fma: fma(a, b, c) => crate::fma::fma(float(a), float(b), float(c)).to_bits();
    /// a < b, for f32.
    Less: less(a, b) => u32::from(float(a) < float(b));
    /// a ≤ b, for f32.
    AtMost: at_most(a, b) => u32::from(float(a) <= float(b));
    /// a = b, for f32.
    Equal: equal(a, b) => u32::from(float(a) == float(b));
    /// The low word of the integer sum.
    Plus: plus(a, b) => a.wrapping_add(b);
    /// The low word of the integer difference.
    Minus: minus(a, b) => a.wrapping_sub(b);
    /// The low word of the integer product.
    Times: times(a, b) => a.wrapping_mul(b);
    /// The high word of the unsigned product.
    TimesHigh: times_high(a, b) => ((u64::from(a) * u64::from(b)) >> 32) as u32;
    /// The bits that both have.
    And: and(a, b) => a & b;
    /// The bits that either has.
    Or: or(a, b) => a | b;
    /// The bits that only one has.
    Xor: xor(a, b) => a ^ b;
    /// a, moved up by b mod 32 bits.
    ShiftLeft: shift_left(a, b) => a << (b & 31);
    /// a, moved down by b mod 32 bits, with zeros above.
    ShiftRight: shift_right(a, b) => a >> (b & 31);
    /// The zero bits above the highest one.
    LeadingZeros: leading_zeros(a) => a.leading_zeros();
    /// a < b, for unsigned integers.
    Below: below(a, b) => u32::from(a < b);
    /// Whether the bits are the same.
    Same: same(a, b) => u32::from(a == b);
    /// b where a is not 0, and c elsewhere.
    Select: select(a, b, c) => std::hint::select_unpredictable(a != 0, b, c);
}
