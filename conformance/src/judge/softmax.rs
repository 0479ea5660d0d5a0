//! Cross-entropy in f64, as a kernel with some habits computes it, and how far f32 may lie from that.

use samebits_core::{DType, Encoding, two_to_the};
use samebits_engine::Reduction;

use super::habits::Habit::*;
use super::habits::Habits;

/// Beyond e to this power, f32 has no normal values.
const RANGE: f32 = 87.0;

/// A case, and a kernel's answer.
pub(super) struct Batch {
    pub classes: usize,
    pub logits: Vec<f32>,
    pub targets: Vec<i64>,
    /// The losses, and the gradient, each with its type.
    pub found: [(Vec<f32>, DType); 2],
}

/// A value, and how far a result may lie from it.
pub(super) type Allowed = [f64; 2];

#[derive(Debug, Clone, Copy)]
pub(super) struct Loss {
    pub dtype: DType,
    pub smoothing: f64,
    pub reduction: Reduction,
    pub ignored: Option<i64>,
}

impl Loss {
    /// The loss of a row, and its gradient.
    fn row(&self, habits: Habits, x: &[f32], target: i64) -> (Allowed, Vec<Allowed>) {
        if Some(target) == self.ignored {
            let room = if habits.has(IgnoredRowsHaveGradient) { 1.0 } else { 0.0 };
            return ([0.0; 2], vec![[0.0, room]; x.len()]);
        }
        let (x, classes) = (Vec::from_iter(x.iter().map(|&it| f64::from(it))), x.len() as f64);
        let top = x.iter().fold(f64::MIN, |top, &it| top.max(it));
        let summed = &x[..x.len() - usize::from(habits.has(MissesLastClass))];
        let log_total = top + summed.iter().map(|it| (it - top).exp()).sum::<f64>().ln();
        let smoothing = if habits.has(DoesNotSmooth) { 0.0 } else { self.smoothing };
        let share = |class: usize| match (class as i64 == target, habits.has(SmoothsOverOthers)) {
            (true, true) => 1.0 - smoothing,
            (false, true) => smoothing / (classes - 1.0),
            (true, false) => smoothing / classes + 1.0 - smoothing,
            (false, false) => smoothing / classes,
        };
        let of_classes = x.iter().enumerate().filter(|it| share(it.0) > 0.0);
        let loss: f64 = of_classes.map(|(class, it)| share(class) * (log_total - it)).sum();

        // An error in the argument of exp is a relative one in its result. A sum may be taken in any order.
        let unit = two_to_the(if habits.has(HasBf16Precision) { -7 } else { -22 });
        let of_sum = unit * (top.abs() + 8.0) + classes * two_to_the(-24);
        let slope = |(class, it): (usize, &f64)| {
            let (probability, share) =
                ((it - log_total).exp(), if habits.has(OmitsTarget) { 0.0 } else { share(class) });
            let own =
                if probability > 0.0 { probability * (of_sum + unit * (top - it)) } else { 0.0 };
            let sign = if habits.has(NegatesGradient) { -1.0 } else { 1.0 };
            [sign * (probability - share), own + 2.0 * unit * share + 1e-30]
        };
        let of_mean = smoothing * classes * two_to_the(-24) * (loss + top.abs());
        let factor = if habits.has(LogToBase2) { std::f64::consts::LOG2_E } else { 1.0 };
        (
            [loss, of_sum + unit * loss + of_mean].map(|it| it * factor),
            x.iter().enumerate().map(slope).collect(),
        )
    }

    fn allowed(&self, habits: Habits, batch: &Batch, is_gradient: bool) -> Vec<Allowed> {
        let Batch { classes, logits, targets, found } = batch;
        // A kernel whose loss has 16 bits may compute in those.
        let is_narrow = found[..=usize::from(is_gradient)].iter().all(|it| it.1.size() == 2);
        let habits = habits | is_narrow.then_some(HasBf16Precision).into_iter().collect();
        let rows =
            logits.chunks(*classes).zip(targets).map(|(x, &target)| self.row(habits, x, target));
        let (losses, gradients): (Vec<_>, Vec<_>) = rows.unzip();
        let all = match self.reduction {
            _ if is_gradient => gradients.concat(),
            Reduction::None => losses,
            _ => {
                let [total, room] =
                    [0, 1].map(|part| losses.iter().map(|it| it[part]).sum::<f64>());
                vec![[total, room + total * losses.len() as f64 * two_to_the(-24)]]
            }
        };
        let is_summed = habits.has(SumsRows) || (is_gradient && habits.has(SumsGradient));
        let is_mean = (self.reduction == Reduction::Mean && !is_summed) || habits.has(AveragesRows);
        let counted =
            targets.iter().filter(|&&it| Some(it) != self.ignored || habits.has(CountsIgnoredRows));
        let divisor = if is_mean { counted.count() as f64 } else { 1.0 };
        // A kernel for 16-bit logits may round its gradient to their type, whatever it hands over.
        let dtype = found[usize::from(is_gradient)].1;
        let stored = Encoding::of(if is_gradient && dtype.size() > 2 { self.dtype } else { dtype });
        let of_storing = |value: f64| {
            value.abs() * two_to_the(-(stored.fraction_bits as i32)) + stored.decode(1)
        };
        all.into_iter()
            .map(|[value, room]| [value / divisor, room / divisor + of_storing(value / divisor)])
            .collect()
    }

    /// The losses or the gradients that are wrong: each one's index, and what it should be.
    pub fn misses(
        &self,
        habits: Habits,
        batch: &Batch,
        is_gradient: bool,
    ) -> Vec<(usize, Allowed)> {
        let Batch { classes, logits, targets, found } = batch;
        let is_spoiled = found[1].0.iter().any(|it| !it.is_finite());
        let is_extreme = logits.iter().any(|it| it.is_finite() && it.abs() > RANGE / 2.0);
        let is_masked = logits.contains(&f32::NEG_INFINITY);
        if is_spoiled
            && ((habits.has(Overflows) && is_extreme) || (habits.has(TripsOnMasks) && is_masked))
        {
            return Vec::new();
        }
        let rows = logits.chunks(*classes).zip(targets).filter(|it| Some(*it.1) != self.ignored);
        let gaps = rows.flat_map(|(x, &target)| x.iter().map(move |it| it - x[target as usize]));
        let widest_gap = gaps.fold(0.0, f32::max);
        let is_right = |[value, room]: Allowed, found: f64| match value {
            _ if value.is_nan() => is_gradient || found.is_nan() || habits.has(HidesNan),
            _ if (value - room..=value + room).contains(&found) => true,
            _ if habits.has(IsNotFinite) && !found.is_finite() => true,
            _ if is_gradient => false,
            _ if habits.has(LogOfZero) && widest_gap > RANGE => found > 0.99 * value,
            _ => habits.has(ClampsProbability) && widest_gap > 4.0 && (0.0..value).contains(&found),
        };
        let found = &found[usize::from(is_gradient)].0;
        let allowed = self.allowed(habits, batch, is_gradient).into_iter().enumerate();
        allowed.filter(|&(index, allowed)| !is_right(allowed, found[index].into())).collect()
    }
}
