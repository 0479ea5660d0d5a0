//! Cross-entropy against f64, within the room that the contract gives.

use samebits::{DType, Reduction};
use samebits_conformance::case::Case;
use samebits_core::Random;
use samebits_core::loss_math::{exp_of_half_gap, log_of_fixed};
use samebits_engine::file::HostTensor;

use crate::common::{assert_same, cases_of, doubles, option, reference, run, stored};

/// A row's loss and probabilities.
fn exact_row(logits: &[f64], class: usize, alpha: f64) -> (f64, Vec<f64>) {
    let max = logits.iter().fold(f64::NEG_INFINITY, |max, &x| max.max(x));
    let sum: f64 = logits.iter().map(|x| (x - max).exp()).sum();
    let weighted = |weight: f64, gap: f64| if weight == 0.0 { 0.0 } else { weight * gap };
    let mean_gap = logits.iter().map(|x| max - x).sum::<f64>() / logits.len() as f64;
    let loss = sum.ln() + weighted(1.0 - alpha, max - logits[class]) + weighted(alpha, mean_gap);
    (loss, logits.iter().map(|x| (x - max).exp() / sum).collect())
}

#[track_caller]
fn assert_close(what: &dyn Fn() -> String, found: f64, exact: f64, room: f64) {
    let is_same_special = (found.is_nan() && exact.is_nan()) || found == f64::from(exact as f32);
    assert!(
        is_same_special || (found - exact).abs() <= room,
        "{}: {found:e}, not {exact:e}",
        what()
    );
}

fn assert_within_room(name: &str, case: &Case) {
    let (logits, targets) = (&case.tensors["logits"], case.tensors["target"].values::<i64>());
    let (vocabulary, values) = (*logits.shape.last().unwrap(), doubles(logits));
    let (alpha, ignored) =
        (option(case, "label_smoothing", 0.0), option(case, "ignore_index", -100));
    let reduction = option(case, "reduction", Reduction::Mean);
    let counted = targets.iter().filter(|&&target| target != ignored).count().max(1);
    let divisor = if reduction == Reduction::Mean { counted as f64 } else { 1.0 };
    let incoming = case.tensors.get("grad_loss").map_or(vec![1.0], doubles);

    // The same logits in f32 give the gradient before its last rounding.
    let widened: Vec<_> = values.iter().map(|&x| x as f32).collect();
    let result =
        run(&case.clone().tensor("logits", HostTensor::new(&widened, &logits.shape)), &reference());
    let narrow = run(case, &reference());
    assert_same(name, &result["loss"], &narrow["loss"]);
    assert_same(
        name,
        &stored(&result["grad"].values(), logits.dtype, &logits.shape),
        &narrow["grad"],
    );

    let (gradient, mut losses) = (doubles(&result["grad"]), vec![0.0; targets.len()]);
    for (row, &target) in targets.iter().enumerate() {
        let columns = row * vocabulary..(row + 1) * vocabulary;
        if target == ignored {
            assert!(
                gradient[columns].iter().all(|x| x.to_bits() == 0),
                "{name}: row {row} is ignored"
            );
            continue;
        }
        let (loss, probabilities) = exact_row(&values[columns.clone()], target as usize, alpha);
        losses[row] = loss;
        let (weight, share) = (incoming[row % incoming.len()] / divisor, alpha / vocabulary as f64);
        for (class, (&found, p)) in
            gradient[columns].iter().zip(probabilities).enumerate().filter(|_| weight.is_finite())
        {
            let at_target = f64::from(class == target as usize);
            let room = (1e-5 * (p + share) + 1e-30 + 3e-7 * at_target) * weight.abs() + 2e-45;
            assert_close(
                &|| format!("{name} at {row}, {class}"),
                found,
                (p - share - (1.0 - alpha) * at_target) * weight,
                room,
            );
        }
    }
    if reduction != Reduction::None {
        // A row that overflows f32 does so before the mean.
        losses = vec![
            losses
                .iter()
                .map(|&x| if x > f32::MAX.into() { f64::INFINITY } else { x })
                .sum::<f64>()
                / divisor,
        ];
    }
    let rows_summed = if reduction == Reduction::Sum { counted as f64 } else { 1.0 };
    for (found, exact) in doubles(&result["loss"]).into_iter().zip(losses) {
        assert_close(
            &|| format!("{name}: loss"),
            found,
            exact,
            1e-6 * exact.abs() + 3e-7 * rows_summed,
        );
    }
}

fn valid_cases() -> impl Iterator<Item = (String, Case)> {
    cases_of(&["cross_entropy"]).into_iter().filter(|(name, _)| !name.contains("bad-target"))
}

#[test]
fn the_suites_cases_are_within_the_room() {
    valid_cases().for_each(|(name, case)| assert_within_room(&name, &case));
}

#[test]
fn real_vocabularies_are_within_the_room() {
    let mut random = Random::new(3);
    for (vocabulary, alpha) in [(64_000, 0.0), (128_000, 0.1), (128_000, 0.999)] {
        // Flat, ordinary, peaked and far from zero; then confident, and with a mask as people write it.
        let shapes = [(0.01, 0.0), (2.0, 0.0), (12.0, 0.0), (3.0, 1e4), (1.0, 0.0), (1.0, 0.0)];
        let mut logits = Vec::new();
        for (spread, center) in shapes {
            logits.extend((0..vocabulary).map(|_| center + spread * random.bell()));
        }
        (logits[4 * vocabulary + 17], logits[5 * vocabulary + 3]) = (26.0, -1e9);
        let case = Case::new("cross_entropy")
            .tensor("logits", HostTensor::new(&logits, &[6, vocabulary]))
            .tensor("target", HostTensor::new(&[17i64; 6], &[6]))
            .option("label_smoothing", alpha);
        for reduction in ["none", "mean"] {
            assert_within_room(
                &format!("{vocabulary} classes, {alpha}"),
                &case.clone().option("reduction", reduction),
            );
        }
    }
}

#[test]
fn a_mean_of_huge_or_many_rows_is_within_the_room() {
    for (rows, gap) in [(8, 2e38f32), (1_000_003, 0.1)] {
        let case = Case::new("cross_entropy")
            .tensor("logits", HostTensor::new(&[0.0, gap].repeat(rows), &[rows, 2]))
            .tensor("target", HostTensor::new(&vec![0i64; rows], &[rows]));
        assert_within_room("mean", &case);
    }
}

#[test]
fn the_number_of_shards_changes_no_bit() {
    for (name, case) in valid_cases() {
        let whole = run(&case.clone().option("shards", 1), &reference());
        for shards in [2, 3, 7] {
            assert!(
                run(&case.clone().option("shards", shards), &reference()) == whole,
                "{name} in {shards}"
            );
        }
        assert_eq!(whole["loss"].dtype, DType::F32);
    }
}

#[test]
fn exp_and_log_are_as_accurate_as_the_docs_say() {
    for half_gap in (0..=35f32.to_bits()).step_by(997).map(f32::from_bits) {
        let (found, exact) =
            (f64::from(exp_of_half_gap(half_gap)), (-2.0 * f64::from(half_gap)).exp());
        assert!(found <= 1.0 && (found / exact - 1.0).abs() < 2.5e-7, "exp of {half_gap}");
    }
    let mut random = Random::new(5);
    for _ in 0..1_000_000 {
        let excess = (random.bits() >> (1 + random.below(63))).max(1);
        let exact = (excess as f64 / 2f64.powi(40)).ln_1p();
        assert!(
            (f64::from(log_of_fixed((1 << 40) + excess)) / exact - 1.0).abs() < 2.5e-7,
            "log of {excess}"
        );
    }
}
