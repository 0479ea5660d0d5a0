//! Runs a fused formula a step at a time, on runs that stay in the L1 cache.

use fearless_simd::{Level, dispatch};
use samebits_core::formula::{Instruction, MAX_INPUTS, PARAMETERS, Program};

pub(super) struct Interpreter<'a> {
    instructions: &'a [Instruction],
    /// The register of each value. One is used again when its value has been read for the last time.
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
        let (mut homes, mut free, mut registers) = (Vec::new(), Vec::new(), 0);
        for (index, instruction) in instructions.iter().enumerate() {
            homes.push(free.pop().unwrap_or(registers));
            registers = registers.max(homes[index] + 1);
            for &operand in instruction.operands() {
                if last_use[operand] == index && !free.contains(&homes[operand]) {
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
        registers: &mut Vec<Vec<u32>>,
        out: &mut [f32],
    ) {
        registers.resize_with(self.registers, Vec::new);
        for (index, instruction) in self.instructions.iter().enumerate() {
            let mut own = std::mem::take(&mut registers[self.homes[index]]);
            own.resize(out.len(), 0);
            let is_last = index + 1 == self.instructions.len();
            let to = if is_last { bytemuck::cast_slice_mut(out) } else { &mut own[..] };
            let value = |index: usize| match self.instructions[index] {
                Instruction::Input(input) => bytemuck::cast_slice(inputs[input]),
                _ => &registers[self.homes[index]][..],
            };
            dispatch!(level, _simd => match *instruction {
                Instruction::Input(_) if is_last => to.copy_from_slice(&value(index)[..to.len()]),
                Instruction::Input(_) => {}
                Instruction::Parameter(which) => to.fill(parameters[which]),
                Instruction::Constant(bits) => to.fill(bits),
                Instruction::Random => for (to, &bits) in to.iter_mut().zip(random) {
                    *to = bits.into();
                },
                Instruction::Step(step, operands) => step.compute_each(operands.map(value), to),
            });
            registers[self.homes[index]] = own;
        }
    }
}
