//! Runs a fused formula a step at a time, on strips so short that all its registers stay in the L1 cache.

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};
use samebits_core::formula::{Instruction, MAX_INPUTS, PARAMETERS, Program};

const STRIP: usize = 256;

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

pub(super) struct Interpreter<'a> {
    instructions: &'a [Instruction],
    /// The register of each value. That of a step is used again after the value's last read.
    homes: Vec<usize>,
    registers: usize,
}

impl<'a> Interpreter<'a> {
    pub fn new(program: &'a Program) -> Self {
        let instructions = program.instructions();
        let mut last_use = vec![0; instructions.len()];
        for (index, instruction) in instructions.iter().enumerate() {
            instruction.operands().iter().for_each(|&operand| last_use[operand] = index);
        }
        let is_step = |index: usize| matches!(instructions[index], Instruction::Step(..));
        let (mut homes, mut free, mut registers) = (Vec::new(), Vec::new(), 0);
        for (index, instruction) in instructions.iter().enumerate() {
            homes.push(free.pop_if(|_| is_step(index)).unwrap_or(registers));
            registers = registers.max(homes[index] + 1);
            for &operand in instruction.operands() {
                if is_step(operand) && last_use[operand] == index && !free.contains(&homes[operand])
                {
                    free.push(homes[operand]);
                }
            }
        }
        Self { instructions, homes, registers }
    }

    pub fn run(
        &self,
        level: Level,
        (parameters, random): ([u32; PARAMETERS], &[u16]),
        inputs: &[&[f32]; MAX_INPUTS],
        registers: &mut Registers,
        out: &mut [f32],
    ) {
        if !std::mem::replace(&mut registers.has_constants, true) {
            self.load_constants(parameters, &mut registers.values);
        }
        let (registers, last) = (&mut registers.values[..], self.homes.len() - 1);
        dispatch!(level, _simd => for (strip, out) in cast_slice_mut::<_, u32>(out).chunks_mut(STRIP).enumerate() {
            let (len, start) = (out.len(), strip * STRIP);
            let input = |which: usize| cast_slice::<_, u32>(&inputs[which][start..start + len]);
            // A whole strip is read and written where it lies.
            let is_direct = len == STRIP && !self.instructions[last].operands().is_empty();
            for (index, (&instruction, &home)) in self.instructions.iter().zip(&self.homes).enumerate() {
                let Some((before, [own, after @ ..])) = registers.split_at_mut_checked(home) else { continue };
                match instruction {
                    Instruction::Input(which) if !is_direct => own.0[..len].copy_from_slice(input(which)),
                    Instruction::Random => for (to, &bits) in own.0.iter_mut().zip(&random[start..]) {
                        *to = bits.into();
                    },
                    Instruction::Step(step, from) => {
                        let mut operands = [&[0; STRIP]; 3];
                        for (operand, at) in operands.iter_mut().zip(from) {
                            *operand = match self.instructions[at] {
                                Instruction::Input(which) if is_direct => &input(which).as_chunks().0[0],
                                _ => other(before, after, self.homes[at]),
                            };
                        }
                        let to = if is_direct && index == last { &mut out.as_chunks_mut().0[0] } else { &mut own.0 };
                        step.compute_each(operands, to);
                    }
                    _ => {}
                }
            }
            if !is_direct {
                out.copy_from_slice(&registers[self.homes[last]].0[..len]);
            }
        });
    }

    fn load_constants(&self, parameters: [u32; PARAMETERS], registers: &mut Vec<Register>) {
        registers.resize(registers.len().max(self.registers), Register([0; STRIP]));
        for (instruction, &home) in self.instructions.iter().zip(&self.homes) {
            match *instruction {
                Instruction::Parameter(which) => registers[home].0.fill(parameters[which]),
                Instruction::Constant(bits) => registers[home].0.fill(bits),
                _ => {}
            }
        }
    }
}

/// A register other than the one between `before` and `after`, which is being written.
#[inline(always)]
fn other<'r>(before: &'r [Register], after: &'r [Register], home: usize) -> &'r [u32; STRIP] {
    &before.get(home).unwrap_or_else(|| &after[home - before.len() - 1]).0
}
