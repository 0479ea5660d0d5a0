//! Judges cross-entropy against f64, within what any careful f32 kernel reaches.

use samebits_core::{DType, Random, Result};
use samebits_engine::Reduction;
use samebits_engine::file::HostTensor;

use super::habits::{Habits, OF_LOSSES};
use super::settings::Settings;
use super::softmax::{Allowed, Batch, Loss};
use super::verdict::{Cause, Example, Finding, float, number, span};
use super::{Slot, Topic, values_of};
use crate::case::Case;
use crate::data::from_values;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Logits {
    Plain,
    Wide,
    /// Each row lies round another value, most of them far from 0.
    Shifted,
    /// One late class lies far above the others, and so above the target.
    Spiked,
    /// The first half is -Inf, and so is every third class.
    Masked,
    WithNan,
}

use Logits::*;

const SHAPES: [[usize; 2]; 6] = [[1, 2], [2, 3], [5, 8], [8, 33], [33, 128], [4, 4201]];
const OTHERS: [([usize; 2], Logits); 2] = [([2, 70_001], Plain), ([1, 2], WithNan)];

const MOST_LOGITS: usize = 1 << 20;

/// One result that is wrong.
struct Miss {
    case: usize,
    is_gradient: bool,
    index: usize,
    allowed: Allowed,
}

pub(super) struct Losses {
    loss: Loss,
    questions: Vec<([usize; 2], Logits)>,
    heard: Vec<Batch>,
}

impl Losses {
    pub fn new(settings: &Settings) -> Result<Self> {
        let ignored = match settings.options.get("ignore_index").map(String::as_str) {
            Some("none") => None,
            _ => Some(settings.number("ignore_index", i64::MIN, i64::MAX)?.unwrap_or(-100)),
        };
        let loss = Loss {
            dtype: settings.float_type("dtype")?,
            smoothing: settings.number("label_smoothing", 0.0, 1.0)?.unwrap_or(0.0),
            reduction: settings.choice("reduction")?.unwrap_or_default(),
            ignored,
        };
        let all = SHAPES
            .into_iter()
            .flat_map(|shape| [Plain, Wide, Shifted, Spiked, Masked].map(|it| (shape, it)));
        // With smoothing, a mask would make the loss infinite.
        let all = all.chain(OTHERS).filter(|it| it.1 != Masked || loss.smoothing == 0.0);
        // Thousands of rows of a whole vocabulary would take minutes.
        let all = all.map(|([rows, classes], it)| {
            ([rows, classes.min(MOST_LOGITS / settings.side(rows))], it)
        });
        let questions = all.map(|(shape, logits)| (shape.map(|side| settings.side(side)), logits));
        Ok(Self { loss, questions: questions.collect(), heard: Vec::new() })
    }

    fn row(
        &self,
        random: &mut Random,
        kind: Logits,
        row: usize,
        classes: usize,
    ) -> (Vec<f32>, i64) {
        let deviation = if kind == Wide { 12.0 } else { 2.0 };
        let middle = if kind == Shifted { [200.0, -200.0, 0.0, 1000.0][row % 4] } else { 0.0 };
        let mut x = Vec::from_iter((0..classes).map(|_| random.bell() * deviation + middle));
        let mut target =
            [classes - 1, 0].get(row).copied().unwrap_or_else(|| random.below(classes));
        // A mean over no rows is a matter of convention.
        if row == 0 && Some(target as i64) == self.loss.ignored {
            target = (target + 1) % classes;
        }
        // The last class counts, though there are thousands.
        if row % 2 == 1 {
            x[classes - 1] = middle + 5.0 * deviation;
        }
        let masked = (0..classes).filter(|&it| (it < classes / 2 || it % 3 == 1) && it != target);
        match kind {
            Masked => masked.for_each(|it| x[it] = f32::NEG_INFINITY),
            Spiked => x[classes - 1 - random.below(classes.div_ceil(8))] = 150.0,
            WithNan => x[0] = f32::NAN,
            _ => {}
        }
        (x, self.loss.ignored.filter(|_| row % 3 == 2 && kind != Wide).unwrap_or(target as i64))
    }

    fn example(&self, &Miss { case, is_gradient, index, allowed }: &Miss) -> Example {
        let Batch { classes, logits, targets, found } = &self.heard[case];
        let what = match is_gradient {
            true => format!("the gradient at [{}, {}]", index / classes, index % classes),
            false if self.loss.reduction == Reduction::None => format!("the loss of row {index}"),
            false => "the loss".into(),
        };
        let given = match logits.len() {
            0..=8 => format!(
                "the logits {:?} and the targets {targets:?}",
                Vec::from_iter(logits.chunks(*classes))
            ),
            _ => format!(
                "{} x {classes} logits from {}",
                targets.len(),
                span(logits.iter().copied(), number)
            ),
        };
        Example {
            case,
            input: format!("{what}, for {given}"),
            expected: format!("{} ± {:.1e}", number(allowed[0] as f32), allowed[1]),
            found: float(found[usize::from(is_gradient)].0[index]),
        }
    }

    /// Of one case's losses, or of its gradients.
    fn range(&self, misses: &[Miss]) -> String {
        let (Miss { case, is_gradient, .. }, count) = (&misses[0], misses.len());
        let ([rows, classes], what) =
            (self.questions[*case].0, if *is_gradient { "gradients" } else { "losses" });
        let places = span(misses.iter().map(|it| it.index), |it| it.to_string());
        format!(
            "in case {case}, of {rows} x {classes} logits: {count} {what}, at the flat indices {places}"
        )
    }
}

impl Topic for Losses {
    fn count(&self) -> usize {
        self.questions.len()
    }

    fn case(&self, index: usize) -> Case {
        let (mut random, (shape @ [rows, classes], kind)) =
            (Random::new(index as u64), self.questions[index]);
        let (logits, targets): (Vec<_>, Vec<_>) =
            (0..rows).map(|row| self.row(&mut random, kind, row, classes)).unzip();
        Case::new("cross_entropy")
            .tensor("logits", from_values(self.loss.dtype, &shape, logits.concat()))
            .tensor("target", HostTensor::new(&targets, &[rows]))
            .option("label_smoothing", self.loss.smoothing)
            .option("reduction", self.loss.reduction)
            .option("ignore_index", self.loss.ignored.unwrap_or(-100))
    }

    fn slots(&self, case: &Case) -> Vec<Slot> {
        let shape = &case.tensors["logits"].shape;
        let losses = &shape[..usize::from(self.loss.reduction == Reduction::None)];
        vec![Slot::new("loss", DType::F32, losses), Slot::new("grad", self.loss.dtype, shape)]
    }

    fn hear(&mut self, _: usize, case: &Case, answer: &[HostTensor]) -> Result<()> {
        let (logits, found) =
            (&case.tensors["logits"], [0, 1].map(|it| (values_of(&answer[it]), answer[it].dtype)));
        let targets = case.tensors["target"].values();
        self.heard.push(Batch {
            classes: logits.shape[1],
            logits: values_of(logits),
            targets,
            found,
        });
        Ok(())
    }

    fn finding(&self) -> Result<Finding> {
        let evidence =
            Vec::from_iter((0..self.heard.len()).flat_map(|case| [(case, false), (case, true)]));
        let misses_in = |habits, &(case, is_gradient): &(usize, bool)| {
            let all = self.loss.misses(habits, &self.heard[case], is_gradient).into_iter();
            all.map(move |(index, allowed)| Miss { case, is_gradient, index, allowed })
        };
        let misses = |habits| Vec::from_iter(evidence.iter().flat_map(|it| misses_in(habits, it)));
        let small = Vec::from_iter(
            evidence.iter().copied().filter(|it| self.heard[it.0].logits.len() < 1 << 19),
        );
        let habits =
            Habits::explaining(OF_LOSSES, &small, |habits, it| misses_in(habits, it).len() == 0);
        // Several allow any result for some rows, so a part of an explanation means nothing.
        let habits = if misses(habits).is_empty() { habits } else { Habits::NONE };
        let (wrong, left) = (misses(Habits::NONE), misses(habits));
        let groups = left.chunk_by(|a, b| (a.case, a.is_gradient) == (b.case, b.is_gradient));
        Ok(Finding {
            checked: self.heard.iter().flat_map(|it| &it.found).map(|it| it.0.len() as u64).sum(),
            wrong: wrong.len() as u64,
            causes: Cause::all(habits),
            example: wrong
                .iter()
                .min_by_key(|it| self.heard[it.case].logits.len())
                .map(|it| self.example(it)),
            unexplained: groups.take(6).map(|it| self.range(it)).collect(),
            ..Finding::default()
        })
    }
}
