//! The elementwise skeleton, and sums of chosen rows.

use std::ops::Range;

use super::elements::{Reader, Writer};
use crate::layer_math::{self, Site};
use crate::op::{Fold, Map, Per, SumRows, Terms};
use crate::{Combine, Function, Result, random_bits, with_functions};

struct Evaluator<'a> {
    terms: Terms<'a>,
    readers: Vec<Option<(Reader<'a>, [usize; 4])>>,
}

fn offset([_, second, third, _]: [usize; 4], strides: [usize; 4], row: usize, col: usize) -> usize {
    let position = [row / third / second, row / third % second, row % third, col];
    position.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

impl<'a> Evaluator<'a> {
    fn new(terms: Terms<'a>) -> Result<Self> {
        let readers = terms.inputs.iter().map(|input| {
            input.map(|input| Ok((Reader::new(input.values)?, input.strides))).transpose()
        });
        Ok(Self { terms, readers: readers.collect::<Result<_>>()? })
    }

    fn term(&self, row: usize, col: usize) -> f32 {
        let Terms { function, constants, .. } = self.terms;
        let random = if function.is_random() {
            random_bits(constants.key, row as u32, col as u32)
        } else {
            0
        };
        let site = Site { constants, random };
        let input = |index: usize| match &self.readers[index] {
            Some((reader, strides)) => reader.get(offset(self.terms.shape, *strides, row, col)),
            None => 0.0,
        };
        macro_rules! evaluate {
            ($($variant:ident: $formula:ident / $inputs:literal, $combine:expr;)+) => {
                match function {
                    $(Function::$variant => layer_math::$formula(&site, std::array::from_fn(input)),)+
                }
            };
        }
        with_functions!(evaluate)
    }
}

pub(super) fn map(op: Map<'_>) -> Result<()> {
    let (evaluator, mut out) = (Evaluator::new(op.terms)?, Writer::new(op.out)?);
    let [rows, cols] = op.terms.matrix();
    for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
        out.set(offset(op.terms.shape, op.out_strides, row, col), evaluator.term(row, col));
    }
    Ok(())
}

fn in_pairs(combine: Combine, indices: Range<usize>, term: impl Fn(usize) -> f32) -> f32 {
    let mut level: Vec<f32> = indices.map(term).collect();
    while level.len() > 1 {
        let joined =
            |pair: &[f32]| pair.get(1).map_or(pair[0], |&right| combine.apply(pair[0], right));
        level = level.chunks(2).map(joined).collect();
    }
    level.pop().unwrap_or(combine.identity())
}

pub(super) fn fold(op: Fold<'_>) -> Result<()> {
    let (evaluator, [rows, cols]) = (Evaluator::new(op.terms)?, op.terms.matrix());
    let combine = op.terms.function.combine().unwrap_or(Combine::Sum);
    let (lines, mut out) = (op.out.len, Writer::new(op.out)?);
    for line in 0..lines {
        let total = match op.per {
            Per::Row => in_pairs(combine, 0..cols, |col| evaluator.term(line, col)),
            Per::Column => in_pairs(combine, 0..rows, |row| evaluator.term(row, line)),
        };
        out.set(line, (0.0 + total) / op.divisor);
    }
    Ok(())
}

pub(super) fn sum_rows(op: SumRows<'_>) -> Result<()> {
    let (zero, x, mut out) = (op.zero(), Reader::new(op.x)?, Writer::new(op.out)?);
    for (row, part) in op.starts.windows(2).enumerate() {
        for col in 0..op.cols {
            let sources = op.sources[part[0] as usize..part[1] as usize].iter();
            let sum =
                sources.fold(zero, |sum, &source| sum + x.get(source as usize * op.cols + col));
            out.set(row * op.cols + col, sum);
        }
    }
    Ok(())
}
