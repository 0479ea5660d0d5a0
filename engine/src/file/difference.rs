//! Where two tensors part.

use std::fmt;

use safetensors::tensor::TensorInfo;
use samebits_core::op::FLOATS;
use samebits_core::{DType, Encoding};

use super::{HostTensor, dtype_of};

/// A tensor to compare, of any type that a file can hold.
#[derive(Debug, Clone)]
pub struct Elements<'a> {
    /// Our type for it, if we have one.
    pub dtype: Option<DType>,
    /// The name of its type.
    pub type_name: String,
    /// Bytes per element, 1 to 8.
    pub size: usize,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its elements.
    pub bytes: &'a [u8],
}

impl<'a> From<&'a HostTensor> for Elements<'a> {
    fn from(HostTensor { dtype, shape, bytes }: &'a HostTensor) -> Self {
        Self {
            dtype: Some(*dtype),
            type_name: dtype.to_string(),
            size: dtype.size(),
            shape: shape.clone(),
            bytes,
        }
    }
}

impl<'a> Elements<'a> {
    /// Some or all bytes of a file's tensor.
    pub fn stored(entry: &TensorInfo, bytes: &'a [u8]) -> Self {
        let dtype = dtype_of(entry.dtype);
        let type_name =
            dtype.map_or_else(|| entry.dtype.to_string().to_lowercase(), |dtype| dtype.to_string());
        match entry.dtype.bitsize() / 8 {
            // Elements smaller than a byte are compared as the bytes that hold them.
            0 => {
                let type_name = format!("{type_name} {:?} in bytes", entry.shape);
                let shape = vec![entry.data_offsets.1 - entry.data_offsets.0];
                Self { dtype, type_name, size: 1, shape, bytes }
            }
            size => Self { dtype, type_name, size, shape: entry.shape.clone(), bytes },
        }
    }

    /// Their values, if they are floats of 16 bits or more. FP8 codes say little without their scales.
    pub fn values(&self) -> Option<impl Iterator<Item = f64>> {
        let dtype = self.dtype.filter(|dtype| *dtype == DType::F64 || FLOATS.contains(dtype))?;
        Some(self.bits().map(move |bits| match dtype {
            DType::F64 => f64::from_bits(bits),
            DType::F32 => f32::from_bits(bits as u32).into(),
            _ => Encoding::of(dtype).decode(bits as u32),
        }))
    }

    fn bits(&self) -> impl Iterator<Item = u64> {
        let little_endian =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        self.bytes.chunks_exact(self.size).map(little_endian)
    }

    /// An element's place in the order of its type, so that neighbours are 1 apart. NaN has none.
    fn rank(&self, bits: u64) -> Option<i128> {
        let sign = 1 << (8 * self.size - 1);
        let is_nan = match self.dtype? {
            DType::U8 | DType::Bool => return Some(bits.into()),
            signed if signed.is_integer() => return Some(i128::from(bits ^ sign)),
            DType::F64 => f64::from_bits(bits).is_nan(),
            float => Encoding::of(float).decode(bits as u32).is_nan(),
        };
        (!is_nan).then_some(if bits & sign == 0 {
            i128::from(bits)
        } else {
            -i128::from(bits ^ sign)
        })
    }
}

/// How two tensors differ.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Difference {
    /// In type or shape, each given as text.
    Kind([String; 2]),
    /// In some elements.
    Elements {
        /// How many differ.
        count: usize,
        /// How many there are.
        total: usize,
        /// The position of the first that differs.
        position: Vec<usize>,
        /// Its two bit patterns, in hexadecimal.
        bits: [String; 2],
        /// Their distance in units in the last place, unless one is NaN.
        ulps: Option<u128>,
        /// The largest such distance.
        max_ulps: Option<u128>,
    },
}

impl Difference {
    /// `None` if they are the same. Bytes may stand for FP8 codes.
    pub fn between(left: Elements<'_>, right: Elements<'_>) -> Option<Self> {
        let is_alike = match (left.dtype, right.dtype) {
            (Some(DType::U8), Some(DType::Fp8(_))) | (Some(DType::Fp8(_)), Some(DType::U8)) => true,
            _ => left.type_name == right.type_name,
        };
        if !is_alike || left.shape != right.shape {
            return Some(Self::Kind(
                [&left, &right].map(|side| format!("{} {:?}", side.type_name, side.shape)),
            ));
        }
        let mut tally = Tally::default();
        tally.add(&left, &right);
        tally.difference(&left.shape)
    }
}

/// Finds a [`Difference`] in tensors of one type that come piece by piece.
#[derive(Debug, Default)]
pub struct Tally {
    count: usize,
    total: usize,
    /// Its index, its bit patterns and their distance.
    first: Option<(usize, [String; 2], Option<u128>)>,
    max_ulps: Option<u128>,
}

impl Tally {
    /// Takes in the next piece of each.
    pub fn add(&mut self, left: &Elements<'_>, right: &Elements<'_>) {
        let typed = if left.dtype == Some(DType::U8) { right } else { left };
        if left.bytes != right.bytes {
            let pairs = left.bits().zip(right.bits()).enumerate();
            for (index, (a, b)) in pairs.filter(|(_, (a, b))| a != b) {
                let ulps = typed.rank(a).zip(typed.rank(b)).map(|(a, b)| a.abs_diff(b));
                let hex = |bits| format!("0x{bits:0digits$X}", digits = 2 * left.size);
                self.first.get_or_insert_with(|| (self.total + index, [a, b].map(hex), ulps));
                (self.count, self.max_ulps) = (self.count + 1, self.max_ulps.max(ulps));
            }
        }
        self.total += left.bytes.len() / left.size;
    }

    /// `None` if all pieces were the same.
    pub fn difference(self, shape: &[usize]) -> Option<Difference> {
        let Self { count, total, first, max_ulps } = self;
        let ((mut index, bits, ulps), mut position) = (first?, vec![0; shape.len()]);
        for (coordinate, len) in position.iter_mut().zip(shape).rev() {
            (*coordinate, index) = (index % len, index / len);
        }
        Some(Difference::Elements { count, total, position, bits, ulps, max_ulps })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kind([left, right]) => write!(f, "{left} against {right}"),
            Self::Elements { count, total, position, bits: [left, right], ulps, max_ulps } => {
                write!(
                    f,
                    "{count} of {total} elements differ, first at {position:?}: {left} against {right}"
                )?;
                let in_ulps =
                    |ulps: &u128| format!("{ulps} ulp{}", if *ulps == 1 { "" } else { "s" });
                ulps.iter().try_for_each(|ulps| write!(f, " ({})", in_ulps(ulps)))?;
                max_ulps
                    .iter()
                    .filter(|_| *count > 1)
                    .try_for_each(|ulps| write!(f, "; at most {}", in_ulps(ulps)))
            }
        }
    }
}
