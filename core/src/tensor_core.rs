//! How matrix units add. A chip is a row of parameters for one rule.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Encoding, Error, Format, Result, ensure, named_enum};

/// How the products of a GEMM are added. Every profile gives the same bits on every backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum Accumulate {
    /// In ascending order, with each product and each sum rounded to f32.
    #[default]
    F32,
    /// As the tensor cores of an H100 or H200 do.
    Hopper,
    /// As those of an RTX 40 or L40 do.
    Ada,
    /// As those of a B200 or RTX 50 do.
    Blackwell,
    /// By a rule that is parsed from text, such as `block=32,align=13,result=13,round=truncate`.
    Rule(TensorCore),
}

impl Accumulate {
    /// Every value that has a name.
    pub const ALL: &'static [Self] = &[Self::F32, Self::Hopper, Self::Ada, Self::Blackwell];

    /// A rule's fields can be set after it was made.
    pub(crate) fn validate(self) -> Result<()> {
        let Self::Rule(rule) = self else { return Ok(()) };
        let TensorCore { block, aligned_bits, result_bits, min_exponent, rounding } = rule;
        ensure!(
            (-133..=-132).contains(&min_exponent),
            Option,
            "accumulate has min_exponent = {min_exponent}; expected -133 or -132"
        );
        TensorCore::new(block, aligned_bits, result_bits, rounding).map(drop)
    }
}

impl fmt::Display for Accumulate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => f.pad("f32"),
            Self::Hopper => f.pad("hopper"),
            Self::Ada => f.pad("ada"),
            Self::Blackwell => f.pad("blackwell"),
            Self::Rule(TensorCore { block, aligned_bits, result_bits, rounding, .. }) => {
                f.pad(&format!(
                    "block={block},align={aligned_bits},result={result_bits},round={rounding}"
                ))
            }
        }
    }
}

impl FromStr for Accumulate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(&named) = Self::ALL.iter().find(|named| named.to_string() == text) {
            return Ok(named);
        }
        let pairs = Vec::from_iter(text.split(',').map(|pair| pair.split_once('=')));
        let value =
            |key| pairs.iter().flatten().find(|it| it.0.trim() == key).map(|it| it.1.trim());
        let number = |key| value(key)?.parse::<u32>().ok();
        match (pairs.len(), number("block"), number("align"), number("result"), value("round")) {
            (4, Some(block), Some(aligned), Some(result), Some(rounding)) => {
                let rounding = rounding.parse().map_err(|_| {
                    Error::Option(format!(
                        "accumulate has round={rounding}; expected truncate, nearest, down or up"
                    ))
                })?;
                TensorCore::new(block as usize, aligned, result, rounding).map(Self::Rule)
            }
            _ => Err(Error::Option(format!(
                "accumulate is {text:?}; expected one of f32, hopper, ada, blackwell, or a rule \
                 such as block=32,align=13,result=13,round=truncate"
            ))),
        }
    }
}

named_enum! {
    /// How a block's sum loses its last bits.
    pub enum SumRounding as "round" {
        /// Toward zero.
        Truncate = "truncate",
        /// To nearest, ties to even.
        Nearest = "nearest",
        /// Toward -Inf.
        Down = "down",
        /// Toward +Inf.
        Up = "up",
    }
}

/// One instruction's way to add a block of products to a running sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorCore {
    /// Products in a block: a power of two, up to 128.
    pub block: usize,
    /// Fraction bits that each term keeps, below the block's largest exponent.
    pub aligned_bits: u32,
    /// Fraction bits that the sum keeps.
    pub result_bits: u32,
    /// The least exponent that terms are aligned to.
    pub min_exponent: i32,
    /// That of the sum.
    pub rounding: SumRounding,
}

/// An operand as a tensor core sees it.
#[derive(Debug, Clone, Copy)]
pub struct Factor {
    value: f64,
    /// That of its exponent field: a subnormal is not normalised.
    exponent: i32,
}

/// floor(log2 |x|), for a normal x.
#[inline]
pub fn exponent_of(x: f64) -> i32 {
    (x.to_bits() >> 52 & 0x7FF) as i32 - 1023
}

/// 2^`exponent`, which must be a normal f64.
#[inline]
pub fn two_to_the(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Factor {
    /// An element of type `dtype`, and the E8M0 scale that enters its exponent, or 1.
    pub fn new(value: f32, dtype: DType, scale: f32) -> Self {
        let (value, scale) = (f64::from(value), f64::from(scale));
        let exponent = exponent_of(value).max(1 - Encoding::of(dtype).bias);
        Self { value: value * scale, exponent: exponent + exponent_of(scale) }
    }
}

impl TensorCore {
    /// The longest block. Each divides a span.
    pub const MAX_BLOCK: usize = 128;
    /// The most bits that a term may keep. A block's sum then still fits an f64.
    pub const MAX_ALIGNED_BITS: u32 = 40;

    /// A rule that has no name.
    pub fn new(
        block: usize,
        aligned_bits: u32,
        result_bits: u32,
        rounding: SumRounding,
    ) -> Result<Self> {
        ensure!(
            block.is_power_of_two() && block <= Self::MAX_BLOCK,
            Option,
            "accumulate has block={block}; expected a power of two, up to {}",
            Self::MAX_BLOCK
        );
        for (name, bits, most) in
            [("align", aligned_bits, Self::MAX_ALIGNED_BITS), ("result", result_bits, 23)]
        {
            ensure!(
                (1..=most).contains(&bits),
                Option,
                "accumulate has {name}={bits}; expected 1 to {most}"
            );
        }
        Ok(Self { block, aligned_bits, result_bits, min_exponent: -133, rounding })
    }

    /// The unit of `chip` that multiplies these two types, if it has one. A rule that spells
    /// the row of a profile for these types is that row, with its least exponent.
    pub fn of(chip: Accumulate, types: [DType; 2]) -> Option<Self> {
        let is_fp8 =
            types.iter().all(|dtype| matches!(dtype, DType::Fp8(Format::E4m3 | Format::E5m2)));
        let is_16_bit = matches!(types, [DType::Bf16, DType::Bf16] | [DType::F16, DType::F16]);
        let (block, aligned_bits, result_bits, min_exponent) = match chip {
            Accumulate::Ada if is_fp8 => (16, 13, 13, -132),
            Accumulate::Hopper if is_fp8 => (32, 13, 13, -133),
            Accumulate::Blackwell if is_fp8 => (32, 25, 23, -133),
            Accumulate::Ada if is_16_bit => (8, 24, 23, -132),
            Accumulate::Hopper | Accumulate::Blackwell if is_16_bit => (16, 25, 23, -133),
            Accumulate::Rule(rule) if is_fp8 || is_16_bit => {
                let is_spelled =
                    |row: &Self| Self { min_exponent: row.min_exponent, ..rule } == *row;
                return Self::of_profiles(types).find(is_spelled).or(Some(rule));
            }
            _ => return None,
        };
        Some(Self {
            block,
            aligned_bits,
            result_bits,
            min_exponent,
            rounding: SumRounding::Truncate,
        })
    }

    fn of_profiles(types: [DType; 2]) -> impl Iterator<Item = Self> {
        Accumulate::ALL.iter().filter_map(move |&chip| Self::of(chip, types))
    }

    /// Whether a named profile adds these types so. The quick kernels serve only such rules.
    pub fn is_of_a_profile(self, types: [DType; 2]) -> bool {
        Self::of_profiles(types).any(|row| row == self)
    }

    /// c + Σ a·b for one block. Every f64 step here is exact.
    pub fn add_block(self, c: f32, pairs: impl Iterator<Item = (Factor, Factor)> + Clone) -> f32 {
        let products = pairs
            .map(|(a, b)| Factor { value: a.value * b.value, exponent: a.exponent + b.exponent });
        let terms =
            products.chain([Factor::new(c, DType::F32, 1.0)]).filter(|term| term.value != 0.0);

        // Only an infinity or a NaN among the terms can make this sum one.
        let plain_sum: f64 = terms.clone().map(|term| term.value).sum();
        if !plain_sum.is_finite() {
            return plain_sum as f32;
        }
        let largest = terms.clone().map(|term| term.exponent).fold(self.min_exponent, i32::max);
        let per_unit = two_to_the(self.aligned_bits as i32 - largest);
        let units: i64 = terms.map(|term| (term.value * per_unit) as i64).sum();
        self.rounded(units as f64 / per_unit)
    }

    /// A block's result, from the exact sum of its aligned terms.
    #[inline]
    pub fn rounded(self, sum: f64) -> f32 {
        if !sum.is_finite() {
            return sum as f32;
        }
        let last_bit = two_to_the(exponent_of(sum).max(-126) - self.result_bits as i32);
        let kept = match self.rounding {
            SumRounding::Truncate => sum / last_bit,
            SumRounding::Nearest => (sum / last_bit).round_ties_even(),
            SumRounding::Down => (sum / last_bit).floor(),
            SumRounding::Up => (sum / last_bit).ceil(),
        };
        (kept as i64 as f64 * last_bit) as f32
    }
}
