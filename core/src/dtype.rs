//! Element types.

use std::fmt;

use crate::{Encoding, named_enum};

named_enum! {
    /// An 8-bit floating-point format.
    #[derive(Default)]
    pub enum Format as "format" {
        /// OCP E4M3: up to 448, no infinities.
        #[default]
        E4m3 = "e4m3",
        /// OCP E5M2: up to 57344, with infinities.
        E5m2 = "e5m2",
        /// AMD's and Graphcore's E4M3: up to 240, one zero, one NaN.
        E4m3Fnuz = "e4m3fnuz",
        /// AMD's and Graphcore's E5M2: up to 57344, one zero, one NaN.
        E5m2Fnuz = "e5m2fnuz",
    }
}

impl Format {
    /// The largest finite value.
    pub fn max_value(self) -> f32 {
        let encoding = Encoding::of_format(self);
        encoding.decode(encoding.max_finite) as f32
    }
}

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE binary64. Only casts take it.
    F64,
    /// IEEE binary32.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE binary16.
    F16,
    /// FP8 codes.
    Fp8(Format),
    /// Bytes. As a scale, a byte is E8M0.
    U8,
    /// 32-bit integers.
    I32,
    /// 64-bit integers.
    I64,
    /// 8-bit integers.
    I8,
    /// 16-bit integers.
    I16,
    /// A byte that is true unless it is 0.
    Bool,
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 | Self::I16 => 2,
            Self::Fp8(_) | Self::U8 | Self::I8 | Self::Bool => 1,
        }
    }

    /// Whether it is an integer type, or `Bool`.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Bool | Self::U8 | Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl From<Format> for DType {
    fn from(format: Format) -> Self {
        Self::Fp8(format)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F64 => "f64",
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Fp8(format) => return format.fmt(f),
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::Bool => "bool",
        })
    }
}
