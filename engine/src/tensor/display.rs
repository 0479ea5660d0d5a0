//! Prints a tensor's values.

use std::fmt;

use samebits_core::{DType, Result};

use super::Tensor;
use crate::convert;

/// A tensor with more elements shows only the ends of its long axes.
const MOST_IN_FULL: usize = 1000;
/// The places at each end.
const EDGE: usize = 3;
/// One with many short axes is still too large, and shows only its type and shape.
const MOST_SHOWN: usize = 50_000;

/// Nested lists, as PyTorch prints them. A float has the fewest digits that give its f32, or as many as
/// `{:.3}` asks for. This waits for the device, and prints the error if that fails. The
/// next read returns that error too, so printing never hides one.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let longest = if self.len() > MOST_IN_FULL { 2 * EDGE } else { usize::MAX };
        let shown = Vec::from_iter(self.shape().iter().map(|&len| len.min(longest)));
        if self.is_empty() || samebits_core::op::product(&shown) > MOST_SHOWN {
            return write!(f, "{self:?}");
        }
        match self.ends(longest).texts(f.precision()) {
            Ok(texts) => {
                let width = texts.iter().map(String::len).max().unwrap_or(0);
                Lists { whole: self.shape(), shown: &shown, width }.write(f, 0, &texts)
            }
            Err(error) => {
                self.device.postpone(error.clone());
                write!(f, "<{error}>")
            }
        }
    }
}

impl Tensor {
    fn ends(&self, longest: usize) -> Self {
        let long = (0..self.shape().len()).rev().filter(|&axis| self.shape()[axis] > longest);
        long.fold(self.clone(), |kept, axis| kept.both_ends(axis, EDGE))
    }

    fn texts(&self, precision: Option<usize>) -> Result<Vec<String>> {
        fn each<T: fmt::Debug>(values: Vec<T>, precision: Option<usize>) -> Vec<String> {
            let text = |value| match precision {
                Some(digits) => format!("{value:.digits$?}"),
                None => format!("{value:?}"),
            };
            values.iter().map(text).collect()
        }
        Ok(match self.dtype {
            DType::Bool => each(self.to_vec::<bool>()?, None),
            DType::U8 => each(self.to_vec::<u8>()?, None),
            DType::I8 => each(self.to_vec::<i8>()?, None),
            DType::I16 => each(self.to_vec::<i16>()?, None),
            DType::I32 => each(self.to_vec::<i32>()?, None),
            DType::I64 => each(self.to_vec::<i64>()?, None),
            DType::F64 => each(self.to_vec::<f64>()?, precision),
            _ => each(convert(self, DType::F32)?.to_vec::<f32>()?, precision),
        })
    }
}

struct Lists<'a> {
    whole: &'a [usize],
    shown: &'a [usize],
    width: usize,
}

impl Lists<'_> {
    fn write(&self, f: &mut fmt::Formatter<'_>, axis: usize, texts: &[String]) -> fmt::Result {
        let Some(&len) = self.shown.get(axis) else {
            return write!(f, "{:>1$}", texts[0], self.width);
        };
        let separator = match self.shown.len() - axis - 1 {
            0 => ", ".into(),
            inner => format!(",{}{}", "\n".repeat(inner.min(2)), " ".repeat(axis + 1)),
        };
        for (index, part) in texts.chunks(texts.len() / len).enumerate() {
            f.write_str(if index == 0 { "[" } else { &separator })?;
            if index == EDGE && len < self.whole[axis] {
                write!(f, "...{separator}")?;
            }
            self.write(f, axis + 1, part)?;
        }
        f.write_str("]")
    }
}
