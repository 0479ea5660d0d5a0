//! Cross-entropy with planted faults.

use samebits_conformance::case::Case;
use samebits_engine::file::{HostTensor, Tensors};

use self::Fault::*;
use super::{Mutant, assert_caught, bf16, change, floats, ours};
use crate::common::option;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    NoMean,
    MeanOverAll,
    NoMaximum,
    LogOfSoftmax,
    Base2,
    Negated,
    NoSmoothing,
    Bf16Gradient,
    Epsilon,
    NextTarget,
}

fn kernel(fault: Option<Fault>, case: &Case) -> Tensors {
    let (logits, target) = (&case.tensors["logits"], &case.tensors["target"]);
    let (classes, targets) = (*logits.shape.last().unwrap(), target.values::<i64>());
    let shifted = Vec::from_iter(
        targets.iter().map(|&it| if it < 0 { it } else { (it + 1) % classes as i64 }),
    );
    let mut results = ours(&match fault {
        Some(NoMean) => case.clone().option("reduction", "sum"),
        Some(NoSmoothing) => case.clone().option("label_smoothing", 0),
        Some(NextTarget) => case.clone().tensor("target", HostTensor::new(&shifted, &target.shape)),
        _ => case.clone(),
    });
    let share = targets.iter().filter(|&&it| it >= 0).count() as f32 / targets.len() as f32;
    let x = floats(logits);
    let overflows =
        x.chunks(classes.max(1)).any(|row| !row.iter().map(|it| it.exp()).sum::<f32>().is_normal());
    for name in ["loss", "grad"] {
        let how = |it: f32| match (fault, name) {
            (Some(MeanOverAll), _) => it * share,
            (Some(NoMaximum), _) if overflows => f32::NAN,
            (Some(LogOfSoftmax), "loss") if it > 104.0 => f32::INFINITY,
            (Some(Base2), "loss") => it * std::f32::consts::LOG2_E,
            (Some(Epsilon), "loss") if it > 16.0 => 16.0,
            (Some(Negated), "grad") => -it,
            (Some(Bf16Gradient), "grad") => bf16(it),
            _ => it,
        };
        change(&mut results, name, |all| all.iter_mut().for_each(|it| *it = how(*it)));
    }
    results
}

#[test]
fn planted_faults_are_caught_and_named() {
    const MEAN: &str = "cross_entropy reduction=mean max_size=1100";
    let mutants = [
        Mutant(NoMean, MEAN, "takes no mean"),
        Mutant(MeanOverAll, MEAN, "counts the ignored rows"),
        Mutant(NoMaximum, MEAN, "does not subtract each row's maximum"),
        Mutant(Base2, MEAN, "base 2"),
        Mutant(Negated, MEAN, "negates the gradient"),
        Mutant(Bf16Gradient, MEAN, "as precise as bf16"),
        Mutant(NextTarget, MEAN, ""),
        Mutant(
            NoSmoothing,
            "cross_entropy reduction=mean label_smoothing=0.1 max_size=1100",
            "ignores label_smoothing",
        ),
        Mutant(LogOfSoftmax, "cross_entropy reduction=none max_size=1100", "has underflowed"),
        Mutant(Epsilon, "cross_entropy reduction=none max_size=1100", "above an epsilon"),
    ];
    assert_caught(&mutants, kernel, |stated, case| {
        stated.contains(&format!("reduction={}", option(case, "reduction", "mean".to_string())))
            && case.tensors["target"].dtype == samebits::DType::I64
    });
}
