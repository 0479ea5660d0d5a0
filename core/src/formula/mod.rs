//! Elementwise arithmetic, written once. A formula is a Rust function over [`Word`]s, generic in what
//! takes its [`Steps`]. On `u32` it computes, in loops that the compiler vectorises. On [`Recorded`] it
//! leaves a [`Program`], which is printed as WGSL and CUDA.

pub mod exponential;
mod function;
pub mod layers;
mod program;
mod step;
mod word;

use std::fmt;

pub use function::Function;
pub use program::{Instruction, Program, Recorded, Signature};
pub use step::{Step, Steps};
pub use word::{SIGN, Word};

/// The most tensors that a formula reads. With the result, that fills WebGPU's eight bindings.
pub const MAX_INPUTS: usize = 7;
/// The words that a call gives its formula. They are no part of the kernel, so they can change freely.
pub const PARAMETERS: usize = 8;

/// What a formula knows besides its inputs.
#[derive(Debug, Clone, Copy)]
pub struct Site<S> {
    /// Each formula says what they mean.
    pub parameters: [Word<S>; PARAMETERS],
    /// The [`crate::random_bits`] of its row and column. Leading axes flatten into rows.
    pub random: Word<S>,
}

/// How the terms along an axis are combined: neighbours in pairs, level by level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Their sum.
    Sum,
    /// The largest, or NaN if there is one.
    Max,
}

impl Combine {
    /// The term that changes no total.
    pub const fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
        }
    }

    /// Two neighbours as one.
    #[inline(always)]
    pub fn apply(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Sum => left + right,
            Self::Max if left > right || left.is_nan() => left,
            Self::Max => right,
        }
    }
}

/// What a kernel computes at each position.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Formula<'a> {
    /// One that `cpu` has a compiled loop for. It takes and gives f32, bf16 or f16.
    Named(Function),
    /// A chain of ops on tensors.
    Fused(&'a Program),
}

impl<'a> Formula<'a> {
    /// Its steps.
    pub fn program(self) -> &'a Program {
        match self {
            Self::Named(function) => function.program(),
            Self::Fused(program) => program,
        }
    }

    /// How many tensors it reads.
    pub fn inputs(self) -> usize {
        match self {
            Self::Named(function) => function.inputs(),
            Self::Fused(program) => program.signature().takes_integers.len(),
        }
    }

    /// Whether this input holds integers.
    pub fn takes_integers(self, input: usize) -> bool {
        matches!(self, Self::Fused(program) if program.signature().takes_integers.get(input) == Some(&true))
    }

    /// Whether its values are integers.
    pub fn gives_integers(self) -> bool {
        matches!(self, Self::Fused(program) if program.signature().gives_integers)
    }

    /// How its values are combined, unless they are stored.
    pub fn combine(self) -> Option<Combine> {
        match self {
            Self::Named(function) => function.combine(),
            Self::Fused(program) => program.signature().combine,
        }
    }

    /// Whether it reads random bits, and so needs a key.
    pub fn is_random(self) -> bool {
        match self {
            Self::Named(function) => function.is_random(),
            Self::Fused(program) => program.instructions().contains(&Instruction::Random),
        }
    }

    /// The function that combines its partial totals.
    pub fn of_partial_totals(self) -> Formula<'static> {
        Formula::Named(match self.combine() {
            Some(Combine::Max) => Function::Max,
            _ => Function::Sum,
        })
    }
}

impl Formula<'static> {
    /// The formulas whose kernels are checked ahead of use: the named ones, and a fused one that takes
    /// every step.
    pub fn checked_ahead() -> impl Iterator<Item = Self> {
        static EVERY_STEP: std::sync::LazyLock<Program> = std::sync::LazyLock::new(|| {
            let signature =
                Signature { takes_integers: vec![true; 3], gives_integers: true, combine: None };
            Program::record(signature, |site, x| {
                let result = |&step| Word(Recorded::after(step, &[x[0].0, x[1].0, x[2].0]));
                // Which NaN a step gives is not fixed, so none may reach the mix.
                let results = Step::ALL.iter().map(result).map(|y| y.is_nan().select(0u32, y));
                results.fold(site.parameters[0], |mix, y| mix.times(31u32) ^ y)
            })
        });
        Function::ALL.iter().copied().map(Self::Named).chain([Self::Fused(&EVERY_STEP)])
    }
}

impl From<Function> for Formula<'_> {
    fn from(function: Function) -> Self {
        Self::Named(function)
    }
}

impl fmt::Debug for Formula<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(function) => function.fmt(f),
            Self::Fused(program) => program.fmt(f),
        }
    }
}
