//! Where two tensors part.

use std::fmt;

use samebits_core::DType;

use super::{Code, Elements, Number};

/// Whether two NaNs with other bits differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[allow(missing_docs)]
pub enum NanBits {
    #[default]
    Compared,
    Ignored,
}

/// One element that differs.
#[derive(Debug, Clone, PartialEq)]
pub struct Mismatch {
    /// Its coordinates.
    pub position: Vec<usize>,
    /// Its two bit patterns, in hexadecimal.
    pub bits: [String; 2],
    /// What they stand for, if we know the type.
    pub values: Option<[Number; 2]>,
    /// Their distance in units in the last place, unless one is NaN.
    pub ulps: Option<u64>,
}

/// How many elements differ, and in what way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, serde::Serialize)]
pub struct Counts {
    /// All that were compared.
    pub elements: usize,
    /// All that differ. The rest are among these.
    pub different: usize,
    /// Those that are NaN on one side only.
    pub one_nan: usize,
    /// Those that are NaN on both.
    pub nan_bits: usize,
    /// Those that are zero on both.
    pub zero_sign: usize,
}

/// How two tensors differ.
#[derive(Debug, Clone, PartialEq)]
pub enum Difference {
    /// In type or shape.
    Kind([(String, Vec<usize>); 2]),
    /// In some elements.
    Elements {
        /// What bytes were read as.
        code: Option<Code>,
        /// How many.
        counts: Counts,
        /// The first of them.
        first: Box<Mismatch>,
        /// The first of those that are most ulps apart.
        worst: Option<Box<Mismatch>>,
    },
}

impl Difference {
    /// `None` if they are the same. Bytes may stand for FP8 codes.
    pub fn between(left: Elements<'_>, right: Elements<'_>) -> Option<Self> {
        Tally::default().whole(&left, &right)
    }

    /// Of two tensors whose elements cannot be compared.
    pub fn in_kind(sides: [&Elements<'_>; 2]) -> Self {
        Self::Kind(sides.map(|side| (side.type_name.clone(), side.shape.clone())))
    }
}

/// Finds a [`Difference`] in tensors of one type that come piece by piece.
#[derive(Debug, Default)]
pub struct Tally {
    nan_bits: NanBits,
    code: Option<Code>,
    counts: Counts,
    /// Until the shape is known, their position is one flat index.
    first: Option<Mismatch>,
    worst: Option<Mismatch>,
}

impl Tally {
    /// One that has seen nothing yet.
    pub fn new(nan_bits: NanBits) -> Self {
        Self { nan_bits, ..Self::default() }
    }

    /// The difference of two tensors that come in one piece, and may be of any types.
    pub fn whole(mut self, left: &Elements<'_>, right: &Elements<'_>) -> Option<Difference> {
        let is_alike = match (left.dtype, right.dtype) {
            (Some(DType::U8), Some(DType::Fp8(_))) | (Some(DType::Fp8(_)), Some(DType::U8)) => true,
            _ => left.type_name == right.type_name,
        };
        if !is_alike || left.shape != right.shape {
            return Some(Difference::in_kind([left, right]));
        }
        self.add(left, right);
        self.difference(&left.shape)
    }

    /// Takes in the next piece of each. One side's code serves both, and codes that disagree leave bytes.
    pub fn add(&mut self, left: &Elements<'_>, right: &Elements<'_>) {
        self.code = left.code.or(right.code).filter(|code| right.code.is_none_or(|it| it == *code));
        if left.bytes != right.bytes {
            let pairs = left.bits().zip(right.bits()).enumerate();
            for (index, (a, b)) in pairs.filter(|(_, (a, b))| a != b) {
                self.add_one(left, self.counts.elements + index, [a, b]);
            }
        }
        self.counts.elements += left.bytes.len() / left.size;
    }

    fn add_one(&mut self, like: &Elements<'_>, index: usize, bits: [u64; 2]) {
        let [(a, place_a), (b, place_b)] = bits.map(|bits| like.read(bits, self.code));
        let values = a.zip(b).map(<[_; 2]>::from);
        // The ends of a 64-bit type are less than 2^64 apart.
        let ulps = place_a.zip(place_b).map(|(a, b)| a.abs_diff(b) as u64);
        match (values, place_a.or(place_b), ulps) {
            (Some(_), None, _) if self.nan_bits == NanBits::Ignored => return,
            (Some(_), None, _) => self.counts.nan_bits += 1,
            (Some(_), _, None) => self.counts.one_nan += 1,
            (.., Some(0)) => self.counts.zero_sign += 1,
            _ => {}
        }
        self.counts.different += 1;
        let hex = |bits| format!("0x{bits:0digits$X}", digits = 2 * like.size);
        let mismatch = || Mismatch { position: vec![index], bits: bits.map(hex), values, ulps };
        self.first.get_or_insert_with(mismatch);
        if ulps > self.worst.as_ref().and_then(|worst| worst.ulps) {
            self.worst = Some(mismatch());
        }
    }

    /// `None` if all pieces were the same.
    pub fn difference(self, shape: &[usize]) -> Option<Difference> {
        let placed = |flat: Mismatch| {
            let (mut index, mut position) = (flat.position[0], vec![0; shape.len()]);
            for (coordinate, len) in position.iter_mut().zip(shape).rev() {
                (*coordinate, index) = (index % len, index / len);
            }
            Box::new(Mismatch { position, ..flat })
        };
        let Self { code, counts, first, worst, .. } = self;
        Some(Difference::Elements { code, counts, first: placed(first?), worst: worst.map(placed) })
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, bits: [left, right], values, ulps } = self;
        let Some([a, b]) = values else {
            return write!(f, "{position:?}: {left} against {right}");
        };
        write!(f, "{position:?}: {left} ({a}) against {right} ({b})")?;
        match (ulps, a) {
            (None, _) | (_, Number::Integer(_)) => Ok(()),
            (Some(1), _) => write!(f, ", 1 ulp"),
            (Some(ulps), _) => write!(f, ", {ulps} ulps"),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kind([left, right]) => {
                write!(f, "{} {:?} against {} {:?}", left.0, left.1, right.0, right.1)
            }
            Self::Elements { counts, first, worst, .. } => {
                let Counts { elements, different, one_nan, nan_bits, zero_sign } = *counts;
                write!(f, "{different} of {elements} elements differ, first at {first}")?;
                match worst.as_ref().filter(|_| different > 1) {
                    Some(worst) if worst.position != first.position => {
                        write!(f, "; worst at {worst}")?
                    }
                    Some(_) => write!(f, "; none is further apart")?,
                    None => {}
                }
                let ways = [
                    (one_nan, "NaN on one side only"),
                    (nan_bits, "only a NaN's bits"),
                    (zero_sign, "only the sign of zero"),
                ];
                let mut ways = ways.iter().filter(|(count, _)| *count > 0);
                ways.try_for_each(|(count, way)| write!(f, "; {way} in {count}"))
            }
        }
    }
}
