//! Evaluates a formula on a patch of positions. Each input is first laid out flat, in the L1 cache, so
//! that one vector loop serves every stride and type.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use samebits_core::formula::{Instruction, PARAMETERS, Site, Word, layers};
use samebits_core::op::{MAX_EARLIER_PASSES, Terms};
use samebits_core::{DType, Formula, Function, MAX_INPUTS, Result, host, with_functions};

use super::fused::{Interpreter, Registers, STRIP};
use super::loose;
use super::noise::Noise;
use crate::cpu::RUN;
use crate::cpu::convert::Values;
use crate::cpu::prefetch::Streams;

static ZEROS: [f32; RUN] = [0.0; RUN];
/// Room for vectors that run past the last term.
pub(super) const SLACK: usize = 32;

/// A rectangle of positions. One that is evaluated has at most [`RUN`], in rows that differ only on the
/// box's third axis.
pub(super) struct Patch {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

enum Code {
    Compiled(Function),
    Interpreted(Interpreter),
}

pub(super) struct Evaluator<'a> {
    pub level: Level,
    code: Code,
    arity: usize,
    shape: [usize; 4],
    parameters: [u32; PARAMETERS],
    key: Option<&'a [u32]>,
    inputs: [Option<(Values<'a>, [usize; 4])>; MAX_INPUTS],
    /// The input that the caller lays out.
    updated: Option<usize>,
    /// For each input, which of the [`Work::results`] it is, if any, and how many a row has.
    earlier: [Option<[usize; 2]>; MAX_INPUTS],
}

/// A task's own memory, for one formula.
#[repr(C, align(64))]
pub(super) struct Scratch {
    pub terms: [f32; RUN + SLACK],
    pub spare: [f32; RUN + SLACK],
    pub work: Work,
}

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line([f32; 16]);

/// The part that an evaluation takes.
#[repr(C, align(64))]
pub(super) struct Work {
    inputs: [[f32; RUN + SLACK]; MAX_INPUTS],
    /// For each input that was last filled with one value: its bits, and how many copies.
    repeated: [Option<(u32, usize)>; MAX_INPUTS],
    noise: Noise,
    registers: Registers,
    pub upcoming: Streams,
    /// Where later results go, and their size.
    pub next_out: Option<(*const u8, usize)>,
    /// While rows go through several passes: the first of them, and what each pass has given for them.
    first_row: Option<usize>,
    pub results: [Vec<Line>; MAX_EARLIER_PASSES],
}

thread_local! {
    /// Kept between tasks, since clearing a new one costs as much as a short formula.
    static SPARE: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

impl Scratch {
    #[inline(never)]
    fn new() -> Box<Self> {
        let (noise, registers, upcoming) = Default::default();
        let work = Work {
            inputs: [[0.0; _]; _],
            noise,
            registers,
            upcoming,
            next_out: None,
            first_row: None,
            results: Default::default(),
            repeated: [None; _],
        };
        Box::new(Self { terms: [0.0; _], spare: [0.0; _], work })
    }

    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        let mut scratch = SPARE.take().unwrap_or_else(Self::new);
        (scratch.work.first_row, scratch.work.next_out) = (None, None);
        scratch.work.begin_formula();
        let result = work(&mut scratch);
        SPARE.set(Some(scratch));
        result
    }
}

impl Work {
    pub fn begin_formula(&mut self) {
        self.registers.has_constants = false;
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(level: Level, terms: &Terms<'a>) -> Result<Self> {
        let mut inputs = [None; MAX_INPUTS];
        for (slot, input) in inputs.iter_mut().zip(&terms.inputs) {
            if let Some(input) = input {
                *slot = Some((Values::new(level, input.values)?, input.strides));
            }
        }
        Ok(Self {
            level,
            code: match terms.formula {
                Formula::Named(function) => Code::Compiled(function),
                Formula::Fused(program) if program.instructions() == [Instruction::Input(0)] => {
                    Code::Compiled(Function::Identity)
                }
                Formula::Fused(program) => Code::Interpreted(Interpreter::new(program)),
            },
            arity: terms.formula.inputs(),
            shape: terms.shape,
            parameters: terms.parameters,
            key: terms.key.map(host::slice).transpose()?,
            inputs,
            updated: None,
            earlier: [None; MAX_INPUTS],
        })
    }

    pub fn updating(self, updated: Option<usize>) -> Self {
        Self { updated, ..self }
    }

    pub fn reading(self, earlier: [Option<[usize; 2]>; MAX_INPUTS]) -> Self {
        Self { earlier, ..self }
    }

    /// The inputs that run on in memory from row to row, each with its strides.
    fn streams(&self) -> impl Iterator<Item = &(Values<'a>, [usize; 4])> {
        let runs_on = |strides: &[usize; 4]| {
            strides[3] == 1 && (strides[2] == self.shape[3] || self.shape[2] == 1)
        };
        self.inputs.iter().flatten().filter(move |(_, strides)| runs_on(strides))
    }

    /// Makes so many loops over these rows fetch the inputs and the results of the next.
    pub fn begin_passes(
        &self,
        rows: &Range<usize>,
        (out, size): (*const u8, usize),
        loops: usize,
        work: &mut Work,
    ) {
        work.first_row = Some(rows.start);
        work.upcoming.begin(loops);
        work.upcoming.add(out, size);
        for (values, strides) in self.streams() {
            let next = values.lookahead(Self::offset(*strides, self.place(rows.end)));
            work.upcoming.add(next.0, values.element_size());
        }
    }

    /// Where the caller puts the updated input, before each evaluation.
    pub fn updated<'w>(&self, work: &'w mut Work) -> Option<&'w mut [f32]> {
        let index = self.updated?;
        work.repeated[index] = None;
        Some(&mut work.inputs[index])
    }

    /// A row's place on the first three axes.
    pub fn place(&self, row: usize) -> [usize; 3] {
        let [_, second, third, _] = self.shape;
        if row < third {
            [0, 0, row]
        } else {
            [row / third / second, row / third % second, row % third]
        }
    }

    pub fn offset(strides: [usize; 4], place: [usize; 3]) -> usize {
        place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]
    }

    /// Cuts a rectangle into patches, in row-major order.
    pub fn patches(
        &self,
        mut rows: Range<usize>,
        cols: Range<usize>,
    ) -> impl Iterator<Item = Patch> {
        let (height, mut left) = ((RUN / cols.len()).max(1), cols.start);
        std::iter::from_fn(move || {
            let (top, start) = (rows.start, left);
            let bottom = rows.end.min(top + height.min(self.shape[2] - self.place(top)[2]));
            left = cols.end.min(start + RUN);
            let patch = Patch { rows: top..bottom, cols: start..left };
            if left == cols.end {
                (rows.start, left) = (bottom, cols.start);
            }
            (top < bottom).then_some(patch)
        })
    }

    #[inline(always)]
    fn lay_out<'s>(
        &self,
        (values, strides): (&Values<'s>, &[usize; 4]),
        first: usize,
        [height, width]: [usize; 2],
        (scratch, repeated): (&'s mut [f32], &mut Option<(u32, usize)>),
    ) -> &'s [f32] {
        let (stored @ (_, dtype), len) = (values.stored_from(first), height * width);
        let is_flat = height == 1 || strides[2] == strides[3] * width;
        if is_flat
            && strides[3] == 1
            && let Some(floats) = values.as_f32()
        {
            return &floats[first..first + len];
        }
        let before = repeated.take();
        if strides[3] > 1 || dtype.is_integer() {
            loose::load(self.level, stored, [strides[2], strides[3]], width, &mut scratch[..len]);
        } else if is_flat && strides[3] == 1 {
            values.widen(first, &mut scratch[..len]);
        } else {
            // One value for the whole patch is one long row, which the next patch may take too.
            *repeated = is_flat.then(|| (values.get(first).to_bits(), len));
            if !is_flat || *repeated != before {
                let shape = if is_flat { [1, len] } else { [height, width] };
                dispatch!(self.level, simd => gather_rows(simd, values, first, [strides[2], strides[3]], shape, scratch));
            }
        }
        scratch
    }

    /// Whether its arithmetic could hide a wait for the results' memory. Otherwise fetching that only costs.
    pub fn is_long(&self) -> bool {
        !matches!(&self.code, Code::Interpreted(program) if program.is_short())
    }

    /// Whether each term is its first input.
    pub fn is_identity(&self) -> bool {
        matches!(self.code, Code::Compiled(Function::Identity | Function::Sum | Function::Max))
    }

    /// Writes the patch's terms, row after row. For a caller that `folds` them, terms that already lie in a
    /// row are returned instead. The streams are for that caller's loop to prefetch.
    pub fn evaluate<'s>(
        &'s self,
        patch: &Patch,
        work: &'s mut Work,
        out: &mut [f32],
        folds: bool,
    ) -> (Option<&'s [f32]>, &'s mut Streams) {
        let lends = folds && self.is_identity();
        let (place, shape) = (self.place(patch.rows.start), [patch.rows.len(), patch.cols.len()]);
        let first =
            |strides: &[usize; 4]| Self::offset(*strides, place) + patch.cols.start * strides[3];
        if work.first_row.is_none() {
            work.upcoming.begin(usize::from(folds) + usize::from(!lends));
            work.next_out.into_iter().for_each(|(out, size)| work.upcoming.add(out, size));
            for (values, strides) in self.streams() {
                work.upcoming
                    .add(values.lookahead(first(strides) + values.lead()).0, values.element_size());
            }
        }
        let mut inputs = [&ZEROS[..]; MAX_INPUTS];
        let rooms = work.inputs.iter_mut().map(|it| &mut it[..]).zip(&mut work.repeated);
        for (index, (input, room)) in inputs.iter_mut().zip(rooms).enumerate().take(self.arity) {
            if let Some((values, strides)) = &self.inputs[index] {
                *input = self.lay_out((values, strides), first(strides), shape, room);
            } else if let (Some([pass, width]), Some(top)) = (self.earlier[index], work.first_row) {
                let values = Values::of_bytes(
                    self.level,
                    bytemuck::cast_slice(&work.results[pass]),
                    DType::F32,
                );
                let across = usize::from(width > 1);
                let first = (patch.rows.start - top) * width + patch.cols.start * across;
                *input = self.lay_out((&values, &[0, 0, width, across]), first, shape, room);
            } else if self.updated == Some(index) {
                *input = room.0;
            }
        }
        let (level, parameters, upcoming) = (self.level, self.parameters, &mut work.upcoming);
        if lends {
            return (Some(&inputs[0][..out.len()]), upcoming);
        }
        let random = match self.key {
            Some(key) => work.noise.draw(level, [key[0], key[1]], patch),
            None => bytemuck::cast_slice(&ZEROS),
        };
        macro_rules! evaluate {
            ($($variant:ident: $formula:ident / $inputs:literal, $combine:expr;)+) => {
                match &self.code {
                    $(Code::Compiled(Function::$variant) => dispatch!(level, _simd => {
                        line((parameters, random), &inputs, upcoming, out, #[inline(always)] |site, x| layers::$formula(site, x))
                    }),)+
                    Code::Interpreted(program) => {
                        program.run(level, (parameters, random), &inputs, &mut work.registers, upcoming, out);
                    }
                }
            };
        }
        with_functions!(evaluate);
        (None, upcoming)
    }
}

/// Lays out rows that repeat one value or lie apart. It may write a vector past the last.
#[inline(always)]
fn gather_rows<S: Simd>(
    simd: S,
    values: &Values<'_>,
    first: usize,
    [down, across]: [usize; 2],
    [height, width]: [usize; 2],
    out: &mut [f32],
) {
    let lanes = S::f32s::LEN;
    for row in 0..height {
        let (start, line) =
            (first + row * down, &mut out[row * width..][..width.next_multiple_of(lanes)]);
        match values.as_f32() {
            _ if across == 0 => {
                let value = S::f32s::splat(simd, values.get(start));
                for vector in line.chunks_exact_mut(lanes) {
                    value.store_slice(vector);
                }
            }
            Some(floats) if start + line.len() <= floats.len() => {
                for (to, from) in
                    line.chunks_exact_mut(lanes).zip(floats[start..].chunks_exact(lanes))
                {
                    S::f32s::from_slice(simd, from).store_slice(to);
                }
            }
            _ => values.widen(start, &mut line[..width]),
        }
    }
}

#[inline(always)]
fn line<const N: usize>(
    (parameters, random): ([u32; PARAMETERS], &[u16]),
    inputs: &[&[f32]; MAX_INPUTS],
    upcoming: &mut Streams,
    out: &mut [f32],
    formula: impl Fn(&Site<u32>, [Word<u32>; N]) -> Word<u32>,
) {
    let parameters = parameters.map(Word);
    for (start, out) in (0..).step_by(STRIP).zip(out.chunks_mut(STRIP)) {
        upcoming.fetch(out.len());
        let (mut lines, random) = ([&ZEROS[..0]; N], &random[start..][..out.len()]);
        for (line, input) in lines.iter_mut().zip(inputs) {
            *line = &input[start..][..out.len()];
        }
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
}
