//! A formula as a list of steps. GPU backends print it, and host backends run the fused ones.

use std::cell::RefCell;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;

use super::{Combine, MAX_INPUTS, PARAMETERS, Site, Step, Word, exponential};

/// Where one value of a program comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// The element of an input.
    Input(usize),
    /// One of the call's parameters.
    Parameter(usize),
    /// The position's [`crate::random_bits`].
    Random,
    /// These bits.
    Constant(u32),
    /// A step on earlier values, by their index. One with fewer operands repeats its first.
    Step(Step, [usize; 3]),
}

impl Instruction {
    /// The values that it reads.
    #[inline]
    pub fn operands(&self) -> &[usize] {
        if let Self::Step(_, operands) = self { operands } else { &[] }
    }
}

/// What has been recorded so far. No instruction is in it twice.
#[derive(Debug)]
pub struct Tape {
    instructions: RefCell<(Vec<Instruction>, FxHashMap<Instruction, usize>)>,
    exponentials: RefCell<Vec<[usize; 2]>>,
}

impl Tape {
    fn index(&self, instruction: Instruction) -> usize {
        let (list, known) = &mut *self.instructions.borrow_mut();
        *known.entry(instruction).or_insert_with(|| {
            list.push(instruction);
            list.len() - 1
        })
    }

    fn index_of(&self, value: Recorded<'_>) -> usize {
        match value {
            Recorded::Constant(bits) => self.index(Instruction::Constant(bits)),
            Recorded::At(_, index) => index,
        }
    }

    fn word(&self, instruction: Instruction) -> Word<Recorded<'_>> {
        Word(Recorded::At(self, self.index(instruction)))
    }
}

/// A value while its formula is being recorded.
#[derive(Debug, Clone, Copy)]
pub enum Recorded<'a> {
    /// One that is known already.
    Constant(u32),
    /// One with this index on the tape.
    At(&'a Tape, usize),
}

impl Recorded<'_> {
    /// A step on constants is computed here, so that no GPU compiler gets to do that in its own way.
    pub(super) fn after(step: Step, given: &[Self]) -> Self {
        let operands = [0, 1, 2].map(|index| *given.get(index).unwrap_or(&given[0]));
        let mut constants = [0; 3];
        for (constant, operand) in constants.iter_mut().zip(operands) {
            match operand {
                Self::Constant(flag) if step == Step::Select => {
                    return operands[if flag != 0 { 1 } else { 2 }];
                }
                Self::Constant(bits) => *constant = bits,
                Self::At(tape, _) => {
                    let operands = operands.map(|operand| tape.index_of(operand));
                    return tape.word(Instruction::Step(step, operands)).0;
                }
            }
        }
        Self::Constant(step.compute(constants))
    }
}

impl Word<Recorded<'_>> {
    /// The steps of [`exponential::exp`], with a note of where they start and end.
    #[must_use]
    pub fn exp(self) -> Self {
        let result = exponential::exp(self);
        if let (Recorded::At(tape, x), Recorded::At(_, result)) = (self.0, result.0) {
            tape.exponentials.borrow_mut().push([x, result]);
        }
        result
    }
}

/// What a program takes and gives. A float of any type is read as an f32, and rounded when it is stored.
/// An integer of up to four bytes is its bits.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Signature {
    /// For each of at most [`MAX_INPUTS`] tensors, whether it holds integers.
    pub takes_integers: Vec<bool>,
    /// Whether its values are integers.
    pub gives_integers: bool,
    /// How they are combined, unless they are stored.
    pub combine: Option<Combine>,
}

/// Instructions, of which the last gives the result.
#[derive(Clone, PartialEq, Eq)]
pub struct Program {
    fingerprint: u64,
    instructions: Vec<Instruction>,
    exponentials: Vec<[usize; 2]>,
    signature: Signature,
}

impl Program {
    /// What `formula` does, without the steps that its result does not need.
    pub fn record(
        signature: Signature,
        formula: impl for<'a> FnOnce(&Site<Recorded<'a>>, &[Word<Recorded<'a>>]) -> Word<Recorded<'a>>,
    ) -> Self {
        // Room for the inputs, the parameters and a short formula.
        let known = FxHashMap::with_capacity_and_hasher(28, Default::default());
        let instructions = RefCell::new((Vec::with_capacity(28), known));
        let tape = Tape { instructions, exponentials: RefCell::default() };
        let site = Site {
            parameters: std::array::from_fn(|index| tape.word(Instruction::Parameter(index))),
            random: tape.word(Instruction::Random),
        };
        let elements: [_; MAX_INPUTS] =
            std::array::from_fn(|index| tape.word(Instruction::Input(index)));
        let result = tape.index_of(formula(&site, &elements[..signature.takes_integers.len()]).0);
        let (instructions, moved_to) = needed_by_last(&tape.instructions.borrow().0[..=result]);
        let moved =
            |&[x, result]: &[usize; 2]| Some([(*moved_to.get(x)?)?, (*moved_to.get(result)?)?]);
        let exponentials = tape.exponentials.borrow().iter().filter_map(moved).collect();
        let mut hasher = DefaultHasher::new();
        (&instructions, &signature).hash(&mut hasher);
        Self { fingerprint: hasher.finish(), instructions, exponentials, signature }
    }

    /// Its instructions.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// Pairs of values, of which the second is the exp of the first. A backend may skip the steps between.
    pub fn exponentials(&self) -> &[[usize; 2]] {
        &self.exponentials
    }

    /// What it takes and gives.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// How many of its steps are among these.
    pub fn count(&self, steps: &[Step]) -> usize {
        let is_counted =
            |it: &&Instruction| matches!(it, Instruction::Step(step, _) if steps.contains(step));
        self.instructions.iter().filter(is_counted).count()
    }

    /// Its result at one position.
    pub fn compute(&self, parameters: [u32; PARAMETERS], random: u32, inputs: &[u32]) -> u32 {
        let mut values = Vec::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            values.push(match *instruction {
                Instruction::Input(index) => inputs[index],
                Instruction::Parameter(index) => parameters[index],
                Instruction::Random => random,
                Instruction::Constant(bits) => bits,
                Instruction::Step(step, operands) => step.compute(operands.map(|at| values[at])),
            });
        }
        values[values.len() - 1]
    }
}

/// With the new place of each old one.
fn needed_by_last(all: &[Instruction]) -> (Vec<Instruction>, Vec<Option<usize>>) {
    let mut is_needed = vec![false; all.len()];
    is_needed[all.len() - 1] = true;
    for (index, instruction) in all.iter().enumerate().rev() {
        if is_needed[index] {
            instruction.operands().iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    let (mut kept, mut moved_to) = (Vec::new(), vec![None; all.len()]);
    for (index, &instruction) in all.iter().enumerate().filter(|&(index, _)| is_needed[index]) {
        moved_to[index] = Some(kept.len());
        kept.push(match instruction {
            Instruction::Step(step, from) => {
                Instruction::Step(step, from.map(|at| moved_to[at].unwrap_or_default()))
            }
            source => source,
        });
    }
    (kept, moved_to)
}

/// Each launch looks its kernel up, so this does not walk the instructions.
impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fused_{:016x}", self.fingerprint)
    }
}
