//! Where a tensor has its sequences, and which of their tokens are real.

use std::ops::Range;

use samebits_core::op::{product, unpadded};
use samebits_core::{DType, Error, Result, ensure, named_enum};

use crate::Tensor;
use crate::device::Internals;

/// The host keeps a list of them.
const MAX_SEQUENCES: usize = 1 << 24;

named_enum! {
    /// The axes of queries, keys or values: sequence, batch, packed tokens, heads, and a head's elements.
    #[derive(Default)]
    pub enum QkvFormat as "qkv_format" {
        /// [sequence, batch, heads, size]
        #[default]
        Sbhd = "sbhd",
        /// [batch, sequence, heads, size]
        Bshd = "bshd",
        /// [tokens, heads, size], with one sequence after another.
        Thd = "thd",
    }
}

/// Which tokens are not padding.
#[derive(Debug, Clone, Default)]
pub enum Real {
    /// All of them. Packed tokens are then one sequence.
    #[default]
    All,
    /// Those whose byte, in [batch, sequence], is 0.
    Unpadded(Vec<u8>),
    /// The same, from a mask on the device. A backend that plans on the host waits for it.
    Unmasked(Tensor),
    /// For each sequence, a stretch of its own axis, or of the packed tokens.
    Within(Vec<Range<usize>>),
}

/// The queries, or the keys and values.
#[derive(Debug, Clone, Default)]
pub struct Tokens {
    /// Their axes.
    pub format: QkvFormat,
    /// Those that count.
    pub real: Real,
}

/// Tokens in a tensor of a known shape.
pub(super) struct Located {
    /// Each sequence's first real row, its length, and that token's place in a mask.
    pub sequences: Vec<[usize; 3]>,
    /// The rows from one token to the next.
    pub step: usize,
    /// The length of their axis in a mask.
    pub len: usize,
    /// [batch, `len`], if there is padding between real tokens.
    pub holes: Option<Vec<u8>>,
    /// [batch, `len`], if the kernel is to find the real tokens.
    pub padding: Option<Tensor>,
    /// The tensor as [rows, heads, size].
    pub shape: [usize; 3],
}

impl Real {
    /// From TransformerEngine's running sums of lengths. `starts` is for packed tokens with padding between
    /// their sequences.
    pub fn from_offsets(format: QkvFormat, ends: &[i64], starts: Option<&[i64]>) -> Result<Self> {
        let starts = starts.unwrap_or(ends);
        ensure!(
            !ends.is_empty() && ends.is_sorted() && ends.len() == starts.len(),
            Shape,
            "attention: cu_seqlens must be equally long lists of running sums, which never fall"
        );
        let is_negative = ends.iter().chain(starts).any(|&sum| sum < 0);
        ensure!(!is_negative, Shape, "attention: cu_seqlens has a negative entry");
        let range = |(pair, &start): (&[i64], &i64)| {
            let start = if format == QkvFormat::Thd { start as usize } else { 0 };
            start..start.saturating_add((pair[1] - pair[0]) as usize)
        };
        Ok(Self::Within(ends.windows(2).zip(starts).map(range).collect()))
    }
}

impl Tokens {
    pub(super) fn locate(&self, name: &str, shape: &[usize]) -> Result<Located> {
        let format = self.format;
        // The last is the rows from one sequence to the next.
        let ([batch, len, step, spacing], heads, size) = match (format, shape) {
            (QkvFormat::Sbhd, &[len, batch, heads, size]) => ([batch, len, batch, 1], heads, size),
            (QkvFormat::Bshd, &[batch, len, heads, size]) => ([batch, len, 1, len], heads, size),
            (QkvFormat::Thd, &[len, heads, size]) => ([1, len, 1, 0], heads, size),
            _ => {
                let axes =
                    format.to_string().chars().map(String::from).collect::<Vec<_>>().join(", ");
                return Err(Error::Shape(format!(
                    "attention: {name} is {shape:?}; expected [{axes}]"
                )));
            }
        };
        ensure!(
            batch <= MAX_SEQUENCES,
            TooLarge,
            "attention: {batch} sequences; the limit is {MAX_SEQUENCES}"
        );
        let ensure_fits = |count: usize| {
            ensure!(
                count == product(&[batch, len]),
                Shape,
                "attention: the padding mask of {name} has {count} elements; expected [{batch}, {len}]"
            );
            Ok(())
        };
        let mut padding = None;
        let (ranges, holes) = match &self.real {
            Real::All => (vec![0..len; batch], None),
            Real::Within(ranges) => (ranges.clone(), None),
            Real::Unmasked(mask) => {
                let mask = mask.reinterpret(DType::U8)?;
                if mask.device().backend().fused().is_none() {
                    return Self { format, real: Real::Unpadded(mask.to_vec()?) }
                        .locate(name, shape);
                }
                ensure_fits(mask.len())?;
                padding = Some(mask);
                (vec![0..len; batch], None)
            }
            Real::Unpadded(bytes) => {
                ensure_fits(bytes.len())?;
                let ranges =
                    Vec::from_iter((0..batch).map(|item| unpadded(&bytes[item * len..][..len])));
                let real = bytes.iter().filter(|&&byte| byte == 0).count();
                let has_holes = real < ranges.iter().map(Range::len).sum();
                (ranges, has_holes.then(|| bytes.clone()))
            }
        };
        let (is_packed, count) = (format == QkvFormat::Thd, ranges.len());
        ensure!(
            is_packed || count == batch,
            Shape,
            "attention: there are lengths for {count} sequences, and {name} has {batch}"
        );
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        ensure!(
            end <= len,
            Shape,
            "attention: a sequence ends at token {end}, and {name} has {len}"
        );
        let is_renumbered = is_packed && matches!(self.real, Real::Within(_));
        let sequence = |(item, range): (usize, &Range<usize>)| {
            [
                item * spacing + range.start * step,
                range.len(),
                if is_renumbered { 0 } else { range.start },
            ]
        };
        Ok(Located {
            sequences: ranges.iter().enumerate().map(sequence).collect(),
            step,
            len: if is_renumbered { ranges.iter().map(Range::len).max().unwrap_or(0) } else { len },
            holes,
            padding,
            shape: [product(&[batch, len]), heads, size],
        })
    }
}
