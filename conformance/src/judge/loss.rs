//! Judges cross-entropy against f64, within what any careful f32 kernel reaches.

use samebits_core::{DType, Encoding, Random, Result};
use samebits_engine::Reduction;
use samebits_engine::file::HostTensor;

use super::habits::Habit::*;
use super::habits::{Habits, OF_LOSSES};
use super::rounding::two_to_the;
use super::settings::Settings;
use super::verdict::{Cause, Example, Finding, float, number, span};
use super::{Slot, Topic, values_of};
use crate::case::Case;
use crate::data::from_values;

const SHAPES: [[usize; 2]; 7] = [[1, 2], [2, 3], [5, 8], [8, 33], [33, 128], [7, 1001], [3, 8209]];
/// For each shape: the deviation of the logits, and their middle. The last has some at -Inf.
const SPREADS: [[f32; 2]; 5] = [[1.0, 0.0], [20.0, 0.0], [2.0, 200.0], [2.0, -200.0], [3.0, 0.0]];

struct Batch {
    classes: usize,
    logits: Vec<f32>,
    targets: Vec<i64>,
    /// The losses, and the gradient, each with its type.
    found: [(Vec<f32>, DType); 2],
}

/// A value, and how far a result may lie from it. Under a habit that allows any, that is infinite.
type Allowed = [f64; 2];

/// One result that is not allowed.
struct Miss {
    case: usize,
    is_gradient: bool,
    index: usize,
    allowed: Allowed,
}

pub(super) struct Losses {
    dtype: DType,
    smoothing: f64,
    reduction: Reduction,
    ignored: Option<i64>,
    shapes: [[usize; 2]; SHAPES.len()],
    heard: Vec<Batch>,
}

impl Losses {
    pub fn new(settings: &Settings) -> Result<Self> {
        let ignored = match settings.options.get("ignore_index").map(String::as_str) {
            Some("none") => None,
            _ => Some(settings.number("ignore_index", i64::MIN, i64::MAX)?.unwrap_or(-100)),
        };
        Ok(Self {
            dtype: settings.float_type("dtype")?,
            smoothing: settings.number("label_smoothing", 0.0, 1.0)?.unwrap_or(0.0),
            reduction: settings.choice("reduction")?.unwrap_or_default(),
            ignored,
            shapes: SHAPES.map(|shape| shape.map(|side| settings.side(side))),
            heard: Vec::new(),
        })
    }

    /// The loss of a row, and its gradient.
    fn row(&self, habits: Habits, x: &[f32], target: i64) -> (Allowed, Vec<Allowed>) {
        let (x, classes) = (Vec::from_iter(x.iter().map(|&it| f64::from(it))), x.len() as f64);
        let top = x.iter().fold(f64::MIN, |top, &it| top.max(it));
        let overflows = habits.has(Overflows)
            && (top > 80.0 || x.iter().any(|&it| it.is_finite() && it < -80.0));
        if Some(target) == self.ignored {
            let room =
                if overflows || habits.has(IgnoredRowsHaveGradient) { f64::INFINITY } else { 0.0 };
            return ([0.0; 2], vec![[0.0, room]; x.len()]);
        }
        let summed = &x[..x.len() - usize::from(habits.has(MissesLastClass))];
        let log_total = top + summed.iter().map(|it| (it - top).exp()).sum::<f64>().ln();
        let smoothing = if habits.has(DoesNotSmooth) { 0.0 } else { self.smoothing };
        let share = |class: usize| match (class as i64 == target, habits.has(SmoothsOverOthers)) {
            (true, true) => 1.0 - smoothing,
            (false, true) => smoothing / (classes - 1.0),
            (is_target, false) => {
                smoothing / classes + if is_target { 1.0 - smoothing } else { 0.0 }
            }
        };
        let of_classes = x.iter().enumerate().filter(|it| share(it.0) > 0.0);
        let loss: f64 = of_classes.map(|(class, it)| share(class) * (log_total - it)).sum();

        // An error in the argument of exp is a relative one in its result. A sum may be taken in any order.
        let unit = two_to_the(if habits.has(HasBf16Precision) { -7 } else { -22 });
        let of_sum = unit * (top.abs() + 8.0) + classes * two_to_the(-24);
        let is_free = overflows || (habits.has(HidesNan) && loss.is_nan());
        let is_clamped = habits.has(ClampsProbability) && x[target as usize] - log_total < -4.0;
        let room = |is_free: bool, room: f64| if is_free { f64::INFINITY } else { room };
        let slope = |(class, it): (usize, &f64)| {
            let (probability, share) =
                ((it - log_total).exp(), if habits.has(OmitsTarget) { 0.0 } else { share(class) });
            let own =
                if probability > 0.0 { probability * (of_sum + unit * (top - it)) } else { 0.0 };
            let sign = if habits.has(NegatesGradient) { -1.0 } else { 1.0 };
            [
                sign * (probability - share),
                room(is_free || loss.is_nan(), own + 2.0 * unit * share + 1e-30),
            ]
        };
        let of_mean = smoothing * classes * two_to_the(-24) * (loss + top.abs());
        let factor = if habits.has(LogToBase2) { std::f64::consts::LOG2_E } else { 1.0 };
        let loss =
            [loss * factor, room(is_free || is_clamped, (of_sum + unit * loss + of_mean) * factor)];
        (loss, x.iter().enumerate().map(slope).collect())
    }

    fn misses(&self, habits: Habits, case: usize, is_gradient: bool) -> Vec<Miss> {
        let Batch { classes, logits, targets, found } = &self.heard[case];
        // A kernel whose loss has 16 bits may compute in those.
        let habits =
            habits | (found[0].1.size() == 2).then_some(HasBf16Precision).into_iter().collect();
        let rows =
            logits.chunks(*classes).zip(targets).map(|(x, &target)| self.row(habits, x, target));
        let (losses, gradients): (Vec<_>, Vec<_>) = rows.unzip();
        let counted = targets
            .iter()
            .filter(|&&it| Some(it) != self.ignored || habits.has(CountsIgnoredRows))
            .count();
        let is_summed = habits.has(SumsRows) || (is_gradient && habits.has(SumsGradient));
        let is_mean = (self.reduction == Reduction::Mean && !is_summed) || habits.has(AveragesRows);
        let allowed = match self.reduction {
            _ if is_gradient => gradients.concat(),
            Reduction::None => losses,
            _ => {
                let [total, room] =
                    [0, 1].map(|part| losses.iter().map(|it| it[part]).sum::<f64>());
                vec![[
                    total,
                    if room.is_nan() && habits.has(HidesNan) {
                        f64::INFINITY
                    } else {
                        room + total * losses.len() as f64 * two_to_the(-24)
                    },
                ]]
            }
        };
        // A kernel for 16-bit logits may round its gradient to their type, whatever it hands over.
        let (found, dtype) = &found[usize::from(is_gradient)];
        let stored =
            Encoding::of(if is_gradient && dtype.size() > 2 { self.dtype } else { *dtype });
        let miss =
            |(index, (allowed, &found)): (usize, (Allowed, &f32))| {
                let [value, room] =
                    allowed.map(|it| it / if is_mean { counted as f64 } else { 1.0 });
                let room = room
                    + value.abs() * two_to_the(-(stored.fraction_bits as i32))
                    + stored.decode(1);
                let is_free = allowed[1] == f64::INFINITY || (value.is_nan() && found.is_nan());
                (!is_free && !(value - room..=value + room).contains(&found.into()))
                    .then_some(Miss { case, is_gradient, index, allowed: [value, room] })
            };
        allowed.into_iter().zip(found).enumerate().filter_map(miss).collect()
    }

    fn example(&self, &Miss { case, is_gradient, index, allowed }: &Miss) -> Example {
        let Batch { classes, logits, targets, found } = &self.heard[case];
        let what = match is_gradient {
            true => format!("the gradient at [{}, {}]", index / classes, index % classes),
            false if self.reduction == Reduction::None => format!("the loss of row {index}"),
            false => "the loss".into(),
        };
        let input = match logits.len() {
            0..=8 => format!(
                "{what}, for the logits {:?} and the targets {targets:?}",
                Vec::from_iter(logits.chunks(*classes))
            ),
            _ => format!(
                "{what}, for {} x {classes} logits from {}",
                targets.len(),
                span(logits.iter().copied(), number)
            ),
        };
        let expected = format!("{} ± {:.1e}", number(allowed[0] as f32), allowed[1]);
        Example { case, input, expected, found: float(found[usize::from(is_gradient)].0[index]) }
    }
}

impl Topic for Losses {
    /// The last has a NaN.
    fn count(&self) -> usize {
        SHAPES.len() * SPREADS.len() + 1
    }

    fn case(&self, index: usize) -> Case {
        let (mut random, spread) = (Random::new(index as u64), index % SPREADS.len());
        let ([rows, classes], [deviation, middle]) =
            (self.shapes[index / SPREADS.len() % SHAPES.len()], SPREADS[spread]);
        let mut logits =
            Vec::from_iter((0..rows * classes).map(|_| random.bell() * deviation + middle));
        let mut targets = Vec::new();
        for (row, x) in logits.chunks_mut(classes).enumerate() {
            let mut target =
                [classes - 1, 0].get(row).copied().unwrap_or_else(|| random.below(classes));
            // A mean over no rows is a matter of convention.
            if row == 0 && Some(target as i64) == self.ignored {
                target = (target + 1) % classes;
            }
            // With smoothing, they would make the loss infinite.
            if spread + 1 == SPREADS.len() && self.smoothing == 0.0 {
                (0..classes)
                    .filter(|it| it % 3 == 1 && *it != target)
                    .for_each(|it| x[it] = f32::NEG_INFINITY);
            }
            // The last class counts, though there are thousands.
            if row % 2 == 1 {
                x[classes - 1] = middle + 3.0 * deviation;
            }
            targets.push(
                self.ignored.filter(|_| row % 3 == 2 && spread % 2 == 0).unwrap_or(target as i64),
            );
        }
        if index + 1 == self.count() {
            logits[0] = f32::NAN;
        }
        Case::new("cross_entropy")
            .tensor("logits", from_values(self.dtype, &[rows, classes], logits))
            .tensor("target", HostTensor::new(&targets, &[rows]))
            .option("label_smoothing", self.smoothing)
            .option("reduction", self.reduction)
            .option("ignore_index", self.ignored.unwrap_or(-100))
    }

    fn slots(&self, case: &Case) -> Vec<Slot> {
        let shape = &case.tensors["logits"].shape;
        let losses = &shape[..usize::from(self.reduction == Reduction::None)];
        vec![Slot::new("loss", DType::F32, losses), Slot::new("grad", self.dtype, shape)]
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
        let misses =
            |habits| Vec::from_iter(evidence.iter().flat_map(|it| self.misses(habits, it.0, it.1)));
        let habits = Habits::explaining(OF_LOSSES, &evidence, |habits, it| {
            self.misses(habits, it.0, it.1).is_empty()
        });
        // Several allow any result for some rows, so a part of an explanation means nothing.
        let habits = if misses(habits).is_empty() { habits } else { Habits::NONE };
        let (wrong, left) = (misses(Habits::NONE), misses(habits));
        let line = |misses: &[Miss]| {
            let (Batch { classes, targets, .. }, first) = (&self.heard[misses[0].case], &misses[0]);
            let what = if first.is_gradient { "gradients" } else { "losses" };
            let places = span(misses.iter().map(|it| it.index), |it| it.to_string());
            format!(
                "in case {}, of {} x {classes} logits: {} {what}, at the flat indices {places}",
                first.case,
                targets.len(),
                misses.len()
            )
        };
        Ok(Finding {
            checked: self.heard.iter().flat_map(|it| &it.found).map(|it| it.0.len() as u64).sum(),
            wrong: wrong.len() as u64,
            causes: Cause::all(habits),
            example: wrong
                .iter()
                .min_by_key(|it| self.heard[it.case].logits.len())
                .map(|it| self.example(it)),
            unexplained: left
                .chunk_by(|a, b| (a.case, a.is_gradient) == (b.case, b.is_gradient))
                .take(6)
                .map(line)
                .collect(),
            ..Finding::default()
        })
    }
}
