//! Learns the rule of a matrix unit: of all rules, it keeps those that give every result.

use samebits_core::{Accumulate, DType, Factor, Result, SumRounding, TensorCore, ensure};
use samebits_engine::file::HostTensor;

use super::bound::Element;
use super::products::{Kind, Matrix, Operands, Question};
use super::settings::Settings;
use super::verdict::Finding;
use super::{Slot, Topic, values_of};
use crate::case::Case;

/// The terms that a GEMM sums in one chain, whether it is `fast` or not.
pub(super) const SPAN: usize = 128;
/// Their scales are 1.
pub(super) const KINDS: [Kind; 9] = [
    Kind::Gaps,
    Kind::Cancelling,
    Kind::Cancelling,
    Kind::Sparse,
    Kind::Extremes,
    Kind::Crowded,
    Kind::Crowded,
    Kind::Growing,
    Kind::Dense,
];

/// A case, and a kernel's answer.
pub(super) struct Product {
    pub matrices: [Matrix; 2],
    pub out: DType,
    pub found: Vec<f32>,
}

impl Product {
    pub fn new(operands: &Operands, case: &Case, answer: &HostTensor) -> Result<Self> {
        let out = if answer.dtype.size() == 2 { answer.dtype } else { DType::F32 };
        Ok(Self { matrices: operands.matrices(case)?, out, found: values_of(answer) })
    }

    pub fn element(&self, index: usize) -> Element<'_> {
        let cols = self.matrices[1].support.len();
        Element {
            matrices: &self.matrices,
            rows: [index / cols, index % cols],
            out: self.out,
            found: self.found[index],
        }
    }
}

pub(super) fn questions(settings: &Settings) -> impl Iterator<Item = Question> {
    let shape = [32, 32, SPAN].map(|side| settings.side(side));
    KINDS.into_iter().map(move |kind| Question { kind, shape })
}

pub(super) fn slots(case: &Case, out: DType) -> Vec<Slot> {
    vec![Slot::new("d", out, &["a", "b"].map(|name| case.tensors[name].shape[0]))]
}

fn gives(profile: Accumulate, types: [DType; 2], span: usize, element: &Element<'_>) -> bool {
    let [a, b] = [0, 1].map(|side| element.matrices[side].row(element.rows[side]));
    let chain = |(a, b): (&[f32], &[f32])| {
        let Some(rule) = TensorCore::of(profile, types) else {
            return a.iter().zip(b).fold(0f32, |sum, (a, b)| sum + a * b);
        };
        a.chunks(rule.block).zip(b.chunks(rule.block)).fold(0.0, |c, (a, b)| {
            let factors = |(&a, &b)| (Factor::new(a, types[0], 1.0), Factor::new(b, types[1], 1.0));
            rule.add_block(c, a.iter().zip(b).map(factors))
        })
    };
    a.chunks(span).zip(b.chunks(span)).map(chain).fold(0.0, |total, sum| total + sum)
        == element.found
}

/// The first profile that gives the answers to [`questions`], and how many results were compared. Those with
/// names come first, and then the widest.
pub(super) fn fitting(
    types: [DType; 2],
    span: usize,
    products: &[Product],
) -> (Option<Accumulate>, u64) {
    const PER_CASE: usize = 1024;
    let sample = products.iter().rev().flat_map(|it| {
        (0..it.found.len()).step_by((it.found.len() / PER_CASE) | 1).map(|index| it.element(index))
    });
    let mut elements = Vec::from_iter(sample);
    let mut rules = Vec::new();
    for block in (0..=TensorCore::MAX_BLOCK.ilog2()).map(|log2| 1 << log2) {
        for (aligned, result) in (1..=TensorCore::MAX_ALIGNED_BITS)
            .rev()
            .flat_map(|it| (1..=23).rev().map(move |result| (it, result)))
        {
            rules.extend(
                SumRounding::ALL.iter().flat_map(|&it| TensorCore::new(block, aligned, result, it)),
            );
        }
    }
    let is_possible =
        |&it: &Accumulate| it == Accumulate::F32 || TensorCore::of(it, types).is_some();
    let mut profiles = Accumulate::ALL
        .iter()
        .copied()
        .chain(rules.into_iter().map(Accumulate::Rule))
        .filter(is_possible);
    let found = profiles.find(|&profile| {
        // A result that has refuted one rule is likely to refute the next.
        let refuting = elements.iter().position(|it| !gives(profile, types, span, it));
        refuting.inspect(|&it| elements[..=it].rotate_right(1)).is_none()
    });
    (found, elements.len() as u64)
}

pub(super) struct Probe {
    operands: Operands,
    questions: Vec<Question>,
    heard: Vec<Product>,
}

impl Probe {
    pub fn new(settings: &Settings) -> Result<Self> {
        let operands = Operands::new(settings, 23)?;
        ensure!(
            TensorCore::of(Accumulate::Hopper, operands.types).is_some(),
            Option,
            "format is {}; a rule is for e4m3, e5m2, bf16 or f16",
            operands.types[0]
        );
        Ok(Self { operands, questions: questions(settings).collect(), heard: Vec::new() })
    }
}

impl Topic for Probe {
    fn count(&self) -> usize {
        self.questions.len()
    }

    fn case(&self, index: usize) -> Case {
        self.operands.case(self.questions[index], index as u64)
    }

    fn slots(&self, case: &Case) -> Vec<Slot> {
        slots(case, DType::F32)
    }

    fn hear(&mut self, _: usize, case: &Case, answer: &[HostTensor]) -> Result<()> {
        let dtype = answer[0].dtype;
        ensure!(
            dtype.size() > 2,
            Type,
            "the kernel gives {dtype}, which hides its sums' last bits; probe needs f32"
        );
        Product::new(&self.operands, case, &answer[0]).map(|product| self.heard.push(product))
    }

    fn finding(&self) -> Result<Finding> {
        Ok(match fitting(self.operands.types, SPAN, &self.heard) {
            (Some(rule), checked) => {
                Finding { checked, accumulate: Some(rule.to_string()), ..Finding::default() }
            }
            (None, checked) => {
                let why = "no rule fits: none gives all of its results, as when terms are added out of order, flushed or rounded";
                Finding {
                    checked,
                    wrong: checked,
                    unexplained: vec![why.into()],
                    ..Finding::default()
                }
            }
        })
    }
}
