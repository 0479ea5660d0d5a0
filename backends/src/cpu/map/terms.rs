//! Evaluates a formula on a patch of positions. Each input is first laid out flat, in the L1 cache, so
//! that one vector loop serves every stride and type.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::{Level, dispatch};
use samebits_core::formula::{PARAMETERS, Site, Word, layers};
use samebits_core::op::Terms;
use samebits_core::{Formula, Function, MAX_INPUTS, Result, host, with_functions};

use super::fused::{Interpreter, Registers};
use super::loose;
use super::noise::Noise;
use crate::cpu::RUN;
use crate::cpu::convert::Values;

static ZEROS: [f32; RUN] = [0.0; RUN];

/// At most [`RUN`] positions, whose rows differ only on the box's third axis.
pub(super) struct Patch {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

enum Code<'a> {
    Compiled(Function),
    Interpreted(Interpreter<'a>),
}

pub(super) struct Evaluator<'a> {
    pub level: Level,
    code: Code<'a>,
    shape: [usize; 4],
    parameters: [u32; PARAMETERS],
    key: Option<&'a [u32]>,
    inputs: [Option<(Values<'a>, [usize; 4])>; MAX_INPUTS],
}

/// A task's own memory, for one formula.
#[repr(C, align(64))]
pub(super) struct Scratch {
    inputs: [[f32; RUN]; MAX_INPUTS],
    pub terms: [f32; RUN],
    noise: Noise,
    registers: Registers,
}

thread_local! {
    /// Kept between tasks, since clearing a new one costs as much as a short formula.
    static SPARE: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

impl Scratch {
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        let mut scratch = SPARE.take().unwrap_or_else(|| {
            let (noise, registers) = Default::default();
            Box::new(Self { inputs: [[0.0; RUN]; MAX_INPUTS], terms: [0.0; RUN], noise, registers })
        });
        scratch.registers.has_constants = false;
        let result = work(&mut scratch);
        SPARE.set(Some(scratch));
        result
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(level: Level, terms: &Terms<'a>) -> Result<Self> {
        let mut inputs = [None; MAX_INPUTS];
        for (slot, input) in inputs.iter_mut().zip(terms.inputs) {
            *slot = input
                .map(|input| Values::new(level, input.values).map(|values| (values, input.strides)))
                .transpose()?;
        }
        Ok(Self {
            level,
            code: match terms.formula {
                Formula::Named(function) => Code::Compiled(function),
                Formula::Fused(program) => Code::Interpreted(Interpreter::new(program)),
            },
            shape: terms.shape,
            parameters: terms.parameters,
            key: terms.key.map(host::slice).transpose()?,
            inputs,
        })
    }

    /// Where a row starts under these strides.
    pub fn offset(&self, strides: [usize; 4], row: usize) -> usize {
        let (plane, [_, second, third, _]) = (row / self.shape[2], self.shape);
        plane / second * strides[0] + plane % second * strides[1] + row % third * strides[2]
    }

    /// Cuts rows into patches, where `cols` is at most [`RUN`] wide.
    pub fn patches(
        &self,
        mut rows: Range<usize>,
        cols: Range<usize>,
    ) -> impl Iterator<Item = Patch> {
        let (height, plane) = (RUN / cols.len(), self.shape[2]);
        std::iter::from_fn(move || {
            let start = rows.start;
            rows.start = rows.end.min(start + height).min((start / plane + 1) * plane);
            (start < rows.start).then(|| Patch { rows: start..rows.start, cols: cols.clone() })
        })
    }

    fn lay_out<'s>(
        &'s self,
        index: usize,
        patch: &Patch,
        scratch: &'s mut [f32; RUN],
    ) -> &'s [f32] {
        let (height, width) = (patch.rows.len(), patch.cols.len());
        let Some((values, strides)) = &self.inputs[index] else { return &ZEROS };
        let first = self.offset(*strides, patch.rows.start) + patch.cols.start * strides[3];
        let stored @ (_, dtype) = values.stored_from(first);
        if strides[3] > 1 || dtype.is_integer() {
            let flat = &mut scratch[..height * width];
            loose::load(self.level, stored, [strides[2], strides[3]], width, flat);
            return scratch;
        }
        if strides[3] == 1 && (height == 1 || strides[2] == width) {
            return values.run(first..first + height * width, scratch);
        }
        // One value for the whole patch is one long row.
        let (height, width) =
            if strides[2..] == [0; 2] { (1, height * width) } else { (height, width) };
        let mut short = [0.0];
        dispatch!(self.level, _simd => for (row, line) in scratch[..height * width].chunks_exact_mut(width).enumerate() {
            let start = first + row * strides[2];
            match (strides[3], values.as_f32()) {
                (0, _) => line.fill(values.run(start..start + 1, &mut short)[0]),
                (_, Some(floats)) => line.copy_from_slice(&floats[start..start + width]),
                (_, None) => values.widen(start, line),
            }
        });
        scratch
    }

    /// The patch's terms, row after row.
    pub fn evaluate<'s>(&self, patch: &Patch, scratch: &'s mut Scratch) -> &'s mut [f32] {
        let out = &mut scratch.terms[..patch.rows.len() * patch.cols.len()];
        let mut inputs = [&ZEROS[..]; MAX_INPUTS];
        for (index, (input, scratch)) in inputs.iter_mut().zip(&mut scratch.inputs).enumerate() {
            *input = self.lay_out(index, patch, scratch);
        }
        let (level, parameters) = (self.level, self.parameters);
        let random = match self.key {
            Some(key) => scratch.noise.draw(level, [key[0], key[1]], patch),
            None => bytemuck::cast_slice(&ZEROS),
        };
        macro_rules! evaluate {
            ($($variant:ident: $formula:ident / $inputs:literal, $combine:expr;)+) => {
                match &self.code {
                    $(Code::Compiled(Function::$variant) => dispatch!(level, _simd => {
                        line(parameters, random, &inputs, out, #[inline(always)] |site, x| layers::$formula(site, x))
                    }),)+
                    Code::Interpreted(program) => {
                        program.run(level, (parameters, random), &inputs, &mut scratch.registers, out);
                    }
                }
            };
        }
        with_functions!(evaluate);
        out
    }
}

#[inline(always)]
fn line<const N: usize>(
    parameters: [u32; PARAMETERS],
    random: &[u16],
    inputs: &[&[f32]; MAX_INPUTS],
    out: &mut [f32],
    formula: impl Fn(&Site<u32>, [Word<u32>; N]) -> Word<u32>,
) {
    let (mut lines, random) = ([&ZEROS[..0]; N], &random[..out.len()]);
    for (line, input) in lines.iter_mut().zip(inputs) {
        *line = &input[..out.len()];
    }
    let parameters = parameters.map(Word);
    for (col, (out, &random)) in out.iter_mut().zip(random).enumerate() {
        let mut x = [Word(0); N];
        for (x, line) in x.iter_mut().zip(&lines) {
            // SAFETY: each line was cut to the length of `out`. A checked index would keep the last
            // vector of every line on a scalar path.
            *x = Word(unsafe { line.get_unchecked(col) }.to_bits());
        }
        *out = f32::from_bits(formula(&Site { parameters, random: Word(random.into()) }, x).0);
    }
}
