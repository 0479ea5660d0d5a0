//! Runs a fused formula a step at a time, on strips so short that all its registers stay in the L1 cache.

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};
use samebits_core::formula::{Instruction, MAX_INPUTS, PARAMETERS, Program, Word, exponential};

use crate::cpu::convert::MAGNITUDE;
use crate::cpu::prefetch::Streams;

pub(super) const STRIP: usize = 256;
/// The next patch is prefetched in so many parts of each strip, between its steps.
const FETCHES: usize = 4;

/// Aligned, so that no vector lies across two cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Register([u32; STRIP]);

/// A task's memory for one formula. Its constants are written once.
#[derive(Default)]
pub(super) struct Registers {
    values: Vec<Register>,
    pub has_constants: bool,
}

/// One value of the program.
#[derive(Clone, Copy)]
struct Line {
    instruction: Instruction,
    /// If it is the exp of a value. That is common enough to be compiled, which keeps it in registers.
    exp_of: Option<usize>,
    /// The last value that reads it, unless none that is needed does.
    last_use: Option<usize>,
    /// Its register. That of a step is used again after the value's last read.
    home: usize,
}

impl Line {
    fn operands(&self) -> &[usize] {
        if self.exp_of.is_some() { self.exp_of.as_slice() } else { self.instruction.operands() }
    }
}

pub(super) struct Interpreter {
    lines: Vec<Line>,
    /// Those that a strip goes through.
    order: Vec<usize>,
    registers: usize,
}

impl Interpreter {
    pub fn new(program: &Program) -> Self {
        let line = |&instruction| Line { instruction, exp_of: None, last_use: None, home: 0 };
        let mut lines = Vec::from_iter(program.instructions().iter().map(line));
        program.exponentials().iter().for_each(|&[x, result]| lines[result].exp_of = Some(x));
        let last = lines.len() - 1;
        lines[last].last_use = Some(last);
        for index in (0..=last).rev() {
            let line = lines[index];
            for &operand in line.operands().iter().filter(|_| line.last_use.is_some()) {
                lines[operand].last_use.get_or_insert(index);
            }
        }
        let (mut order, mut free, mut registers) = (Vec::with_capacity(last + 1), Vec::new(), 0);
        for index in 0..=last {
            let line = lines[index];
            if line.last_use.is_none() {
                continue;
            }
            lines[index].home = free.pop_if(|_| !line.operands().is_empty()).unwrap_or(registers);
            registers = registers.max(lines[index].home + 1);
            for operand in line.operands().iter().map(|&operand| &lines[operand]) {
                let is_free = !operand.operands().is_empty() && operand.last_use == Some(index);
                free.extend((is_free && !free.contains(&operand.home)).then_some(operand.home));
            }
            if !matches!(line.instruction, Instruction::Parameter(_) | Instruction::Constant(_)) {
                order.push(index);
            }
        }
        Self { lines, order, registers }
    }

    pub fn is_short(&self) -> bool {
        self.lines.len() <= 8
    }

    pub fn run(
        &self,
        level: Level,
        (parameters, random): ([u32; PARAMETERS], &[u16]),
        inputs: &[&[f32]; MAX_INPUTS],
        registers: &mut Registers,
        upcoming: &mut Streams,
        out: &mut [f32],
    ) {
        if !std::mem::replace(&mut registers.has_constants, true) {
            dispatch!(level, _simd => self.load_constants(parameters, &mut registers.values));
        }
        let (registers, last) = (&mut registers.values[..], self.lines.len() - 1);
        dispatch!(level, _simd => for (strip, out) in cast_slice_mut::<_, u32>(out).chunks_mut(STRIP).enumerate() {
            let (len, start, mut fetches) = (out.len(), strip * STRIP, 0..FETCHES);
            let input = |which: usize| cast_slice::<_, u32>(&inputs[which][start..start + len]);
            // A whole strip is read and written where it lies.
            let is_direct = len == STRIP && !self.lines[last].operands().is_empty();
            for &index in &self.order {
                let Line { instruction, exp_of, home, .. } = self.lines[index];
                let Some((before, [own, after @ ..])) = registers.split_at_mut_checked(home) else { continue };
                match instruction {
                    Instruction::Input(which) if !is_direct => own.0[..len].copy_from_slice(input(which)),
                    Instruction::Random => for (to, &bits) in own.0.iter_mut().zip(&random[start..]) {
                        *to = bits.into();
                    },
                    Instruction::Step(step, from) => {
                        let mut operands = [&[0; STRIP]; 3];
                        for (operand, at) in operands.iter_mut().zip(exp_of.map_or(from, |x| [x; 3])) {
                            *operand = match self.lines[at].instruction {
                                Instruction::Input(which) if is_direct => &input(which).as_chunks().0[0],
                                _ => other(before, after, self.lines[at].home),
                            };
                        }
                        let to = if is_direct && index == last { &mut out.as_chunks_mut().0[0] } else { &mut own.0 };
                        if fetches.next().is_some() {
                            upcoming.fetch(STRIP / FETCHES);
                        }
                        match exp_of {
                            Some(_) => exp_of_each(operands[0], to),
                            None => step.compute_each(operands, to),
                        }
                    }
                    _ => {}
                }
            }
            upcoming.fetch(fetches.len() * STRIP / FETCHES);
            if !is_direct {
                out.copy_from_slice(&registers[self.lines[last].home].0[..len]);
            }
        });
    }

    #[inline(always)]
    fn load_constants(&self, parameters: [u32; PARAMETERS], registers: &mut Vec<Register>) {
        registers.resize(registers.len().max(self.registers), Register([0; STRIP]));
        for line in self.lines.iter().filter(|line| line.last_use.is_some()) {
            match line.instruction {
                Instruction::Parameter(which) => registers[line.home].0.fill(parameters[which]),
                Instruction::Constant(bits) => registers[line.home].0.fill(bits),
                _ => {}
            }
        }
    }
}

#[inline(always)]
fn exp_of_each(x: &[u32; STRIP], out: &mut [u32; STRIP]) {
    // One exp is a long chain, so those of four parts of the strip go side by side.
    macro_rules! of_each {
        ($exp:path) => {{
            const PART: usize = STRIP / 4;
            for at in 0..PART {
                let results = $exp(Word([x[at], x[at + PART], x[at + 2 * PART], x[at + 3 * PART]]));
                [out[at], out[at + PART], out[at + 2 * PART], out[at + 3 * PART]] = results.0;
            }
        }};
    }
    match x.iter().fold(0, |most, bits| most.max(bits & MAGNITUDE))
        <= exponential::MODERATE.to_bits()
    {
        true => of_each!(exponential::exp_of_moderate),
        false => of_each!(exponential::exp),
    }
}

/// A register other than the one between `before` and `after`, which is being written.
#[inline(always)]
fn other<'r>(before: &'r [Register], after: &'r [Register], home: usize) -> &'r [u32; STRIP] {
    &before.get(home).unwrap_or_else(|| &after[home - before.len() - 1]).0
}
