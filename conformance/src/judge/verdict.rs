//! What a check has found, as data and as text.

use std::fmt;

use samebits_core::{Encoding, Format};
use samebits_engine::file::Metadata;
use serde::Serialize;

use super::habits::Habits;
use super::settings::{Op, Settings};

/// That of the JSON.
const VERSION: u32 = 1;

/// What a kernel's results amount to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// All are as stated.
    Right,
    /// They differ only as some library's do on purpose.
    Convention,
    /// Known causes explain all that differs, and not all are conventions.
    Bug,
    /// Some differ for no known cause.
    Unexplained,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Cause {
    pub text: String,
    pub is_convention: bool,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Example {
    pub case: usize,
    pub input: String,
    pub expected: String,
    pub found: String,
}

#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct Finding {
    pub checked: u64,
    pub wrong: u64,
    pub causes: Vec<Cause>,
    /// The libraries that give all of the kernel's results.
    pub follows: Vec<&'static str>,
    /// The profile that gives all of them, for a GEMM that was searched for one.
    pub accumulate: Option<String>,
    pub example: Option<Example>,
    /// Where results differ that the causes do not explain.
    pub unexplained: Vec<String>,
}

impl Cause {
    pub fn bug(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_convention: false }
    }

    pub fn all(habits: Habits) -> Vec<Self> {
        habits
            .iter()
            .map(|it| Self { text: it.text().into(), is_convention: it.is_convention() })
            .collect()
    }
}

impl Finding {
    pub fn misfit(example: Example) -> Self {
        let causes = vec![Cause::bug("gives results of another type or shape")];
        Self { checked: 1, wrong: 1, causes, example: Some(example), ..Self::default() }
    }
}

/// The result of a check.
#[derive(Debug, Clone, Serialize)]
pub struct Verdict {
    version: u32,
    op: String,
    options: Metadata,
    /// Whether the kernel is right, or follows the convention that was asked for.
    pub passed: bool,
    /// What its results amount to.
    pub outcome: Outcome,
    #[serde(flatten)]
    finding: Finding,
}

impl Verdict {
    pub(super) fn new(settings: &Settings, finding: Finding) -> Self {
        let outcome = match &finding {
            it if it.wrong == 0 => Outcome::Right,
            it if !it.unexplained.is_empty() || it.causes.is_empty() => Outcome::Unexplained,
            it if it.causes.iter().all(|cause| cause.is_convention) => Outcome::Convention,
            _ => Outcome::Bug,
        };
        let accepted = settings.options.get("convention");
        let is_accepted =
            |name: &&str| accepted.is_some_and(|it| super::libraries::is_named(name, it));
        Self {
            version: VERSION,
            op: settings.op.to_string(),
            options: settings.options.clone(),
            passed: outcome == Outcome::Right || finding.follows.iter().any(is_accepted),
            outcome,
            finding,
        }
    }

    /// The profile or rule by which a GEMM adds, if one was found.
    pub fn accumulate(&self) -> Option<&str> {
        self.finding.accumulate.as_deref()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { checked, wrong, causes, follows, accumulate, example, unexplained } =
            &self.finding;
        let options = Vec::from_iter(self.options.iter().map(|(name, it)| format!("{name}={it}")));
        match options.join(", ").as_str() {
            "" => write!(f, "{}: ", self.op)?,
            options => write!(f, "{}({options}): ", self.op)?,
        }
        match self.outcome {
            Outcome::Right => write!(f, "passed, on {checked} results")?,
            _ if self.op == Op::Probe.to_string() => f.write_str("FAILED")?,
            _ if self.passed => {
                write!(f, "passed by convention; {wrong} of {checked} results differ")?
            }
            _ => write!(f, "FAILED; {wrong} of {checked} results differ")?,
        }
        for Cause { text, is_convention } in causes {
            write!(f, "\n  {}: it {text}", if *is_convention { "convention" } else { "bug" })?;
        }
        if !follows.is_empty() {
            write!(f, "\n  it gives the results of: {}", follows.join("; "))?;
        }
        accumulate.iter().try_for_each(|rule| write!(f, "\n  it adds by: {rule}"))?;
        if !unexplained.is_empty() {
            f.write_str("\n  no known explanation fits these:")?;
            unexplained.iter().try_for_each(|line| write!(f, "\n    {line}"))?;
        }
        let Some(Example { case, input, expected, found }) = example else { return Ok(()) };
        write!(f, "\n  smallest failing input, from case {case}: {input}")?;
        write!(f, "\n    expected {expected}\n    found    {found}")
    }
}

/// In the fewest digits that give it back.
pub(super) fn number(value: f32) -> String {
    format!("{value:?}").trim_end_matches(".0").replace("inf", "Inf")
}

pub(super) fn float(value: f32) -> String {
    format!("{} (0x{:08X})", number(value), value.to_bits())
}

pub(super) fn code(format: Format, code: u8) -> String {
    format!("{} (0x{code:02X})", number(Encoding::of_format(format).decode(code.into()) as f32))
}

/// From the least of these to the greatest, in words.
pub(super) fn span<T: PartialOrd + Copy>(
    all: impl Iterator<Item = T>,
    show: impl Fn(T) -> String,
) -> String {
    let widen = |ends: Option<[T; 2]>, it: T| {
        let [least, most] = ends.unwrap_or([it; 2]);
        Some([if it < least { it } else { least }, if it > most { it } else { most }])
    };
    match all.fold(None, widen).map(|ends| ends.map(&show)) {
        Some([least, most]) if least != most => format!("{least} to {most}"),
        ends => ends.map(|[only, _]| only).unwrap_or_default(),
    }
}
