//! What work on a device can do wrong.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GlobalOverrun,
    SharedOverrun,
    LocalOverrun,
    ParameterOverrun,
    UseAfterFree,
    Misaligned,
    Race,
    MissingWait,
    MissingFence,
    MissingDependency,
    TooFewLanes,
    Deadlock,
    IllegalOperand,
    Trap,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::GlobalOverrun => "global overrun",
            Self::SharedOverrun => "shared overrun",
            Self::LocalOverrun => "local overrun",
            Self::ParameterOverrun => "parameter overrun",
            Self::UseAfterFree => "use after free",
            Self::Misaligned => "misaligned access",
            Self::Race => "shared-memory race",
            Self::MissingWait => "missing wait",
            Self::MissingFence => "missing fence",
            Self::MissingDependency => "missing dependency",
            Self::TooFewLanes => "too few lanes",
            Self::Deadlock => "deadlock",
            Self::IllegalOperand => "illegal operand",
            Self::Trap => "trap",
        }
    }

    #[cold]
    pub fn at(self, lane: usize, detail: impl Into<String>) -> Box<Fault> {
        Box::new(Fault { kind: self, lane, detail: detail.into() })
    }
}

/// A fault as an instruction sees it. The scheduler adds the place.
#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    pub lane: usize,
    pub detail: String,
}

pub type Checked<T = ()> = Result<T, Box<Fault>>;
