//! A formula's values, stored or combined.

use std::ops::Range;

use super::elements::{Reader, Writer};
use crate::formula::{Site, Word, layers};
use crate::op::{Fold, Map, Per, Terms};
use crate::{Combine, Formula, Function, MAX_INPUTS, Result, host, random_bits, with_functions};

struct Evaluator<'a> {
    terms: Terms<'a>,
    readers: Vec<Option<(Reader<'a>, [usize; 4])>>,
    key: Option<&'a [u32]>,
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
        let key = terms.key.map(host::slice).transpose()?;
        Ok(Self { terms, readers: readers.collect::<Result<_>>()?, key })
    }

    fn term(&self, row: usize, col: usize) -> u32 {
        let Terms { formula, parameters, shape, .. } = self.terms;
        let draw = |key: &[u32]| random_bits([key[0], key[1]], row as u32, col as u32).into();
        let random = self.key.map_or(0, draw);
        let input = |index: usize| match &self.readers[index] {
            Some((reader, strides)) => reader.word(offset(shape, *strides, row, col)),
            None => 0,
        };
        let site = Site { parameters: parameters.map(Word), random: Word(random) };
        macro_rules! evaluate {
            ($($variant:ident: $formula:ident / $inputs:literal, $combine:expr;)+) => {
                match formula {
                    $(Formula::Named(Function::$variant) => {
                        layers::$formula(&site, std::array::from_fn(|index| Word(input(index)))).0
                    })+
                    Formula::Fused(program) => {
                        let inputs: [u32; MAX_INPUTS] = std::array::from_fn(input);
                        program.compute(parameters, random, &inputs)
                    }
                }
            };
        }
        with_functions!(evaluate)
    }
}

pub(super) fn map(op: Map<'_>) -> Result<()> {
    let is_integer = op.out.dtype.is_integer();
    let (evaluator, mut out) = (Evaluator::new(op.terms)?, Writer::new(op.out)?);
    let [rows, cols] = op.terms.matrix();
    for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
        let (index, bits) =
            (offset(op.terms.shape, op.out_strides, row, col), evaluator.term(row, col));
        if is_integer { out.set_bits(index, bits) } else { out.set(index, f32::from_bits(bits)) }
    }
    Ok(())
}

pub(super) fn in_pairs(
    combine: Combine,
    indices: Range<usize>,
    term: impl Fn(usize) -> u32,
) -> f32 {
    let mut level: Vec<f32> = indices.map(term).map(f32::from_bits).collect();
    while level.len() > 1 {
        let joined =
            |pair: &[f32]| pair.get(1).map_or(pair[0], |&right| combine.apply(pair[0], right));
        level = level.chunks(2).map(joined).collect();
    }
    level.pop().unwrap_or(combine.identity())
}

pub(super) fn fold(op: Fold<'_>) -> Result<()> {
    let (evaluator, [rows, cols]) = (Evaluator::new(op.terms)?, op.terms.matrix());
    let combine = op.terms.formula.combine().unwrap_or(Combine::Sum);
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
