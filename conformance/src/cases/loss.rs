//! Cross-entropy.

use samebits_core::op::Reduction;
use samebits_core::{DType, Random};
use samebits_engine::file::HostTensor;

use super::released::{DATA, FLOATS, REDUCTIONS};
use super::{Suite, random_len};
use crate::case::Case;
use crate::data::{Data, floats, from_values};

/// A fifth of the rows are ignored.
fn targets(random: &mut Random, shape: &[usize], vocabulary: usize) -> HostTensor {
    let target = |_| {
        if vocabulary == 0 || random.below(5) == 0 { -100 } else { random.below(vocabulary) as i64 }
    };
    HostTensor::new(&(0..shape.iter().product()).map(target).collect::<Vec<_>>(), shape)
}

fn with_logits(random: &mut Random, logits: HostTensor) -> Case {
    let (&vocabulary, leading) = logits.shape.split_last().unwrap_or((&0, &[]));
    Case::new("cross_entropy")
        .tensor("target", targets(random, leading, vocabulary))
        .tensor("logits", logits)
}

/// Logits whose spread grows from row to row, until most of a row is below exp's cutoff.
fn spread(random: &mut Random, dtype: DType, shape: &[usize]) -> Case {
    let vocabulary = shape[shape.len() - 1];
    let values = (0..shape.iter().product())
        .map(|i: usize| random.bell() * (1 + 3 * (i / vocabulary % 12)) as f32);
    let logits = from_values(dtype, shape, values);
    with_logits(random, logits)
}

pub(super) fn add_cases(suite: &mut Suite, full: bool) {
    for (&dtype, &reduction) in
        FLOATS.iter().flat_map(|dtype| REDUCTIONS.iter().map(move |r| (dtype, r)))
    {
        for (smoothing, shards) in [(0.0, 1), (0.1, 1), (0.1, 3)] {
            suite.add(
                format!("cross_entropy-{dtype}-{reduction}-{smoothing}-in-{shards}"),
                move |random| {
                    let case = spread(random, dtype, &[3, 7, 211]).option("reduction", reduction);
                    let incoming = floats(
                        random,
                        Data::Bell,
                        DType::F32,
                        if reduction == Reduction::None { &[3, 7] } else { &[] },
                    );
                    case.option("label_smoothing", smoothing)
                        .option("shards", shards)
                        .tensor("grad_loss", incoming)
                },
            );
        }
    }
    for shape in [&[0, 5][..], &[3, 0], &[9], &[5, 1], &[2500, 3], &[2, 70_001], &[1, 300_007]] {
        let name: String = shape.iter().map(|len| format!("-{len}")).collect();
        suite.add(format!("cross_entropy-shape{name}"), move |random| {
            spread(random, DType::F32, shape).option("label_smoothing", 0.2)
        });
    }
    suite.add("cross_entropy-more-shards-than-classes", |random| {
        spread(random, DType::Bf16, &[4, 5]).option("shards", 7)
    });
    for (smoothing, reduction) in [(0.0, "none"), (0.5, "none"), (1.0, "none"), (0.0, "mean")] {
        suite.add(format!("cross_entropy-special-rows-{smoothing}-{reduction}"), move |_| {
            let (mask, max) = (f32::NEG_INFINITY, f32::MAX);
            let rows = [
                [1.0, mask, 2.0],
                [mask, 1.0, 2.0],
                [mask, mask, mask],
                [1.0, f32::NAN, 2.0],
                [1.0, f32::INFINITY, 2.0],
                [0.0, -0.0, 1e-45],
                [max, -max, 0.0],
                [-max, max, 0.0],
                [30.0, 0.0, -45.0],
                [f32::NAN, mask, 1.0],
            ];
            Case::new("cross_entropy")
                .tensor("logits", HostTensor::new(rows.as_flattened(), &[10, 3]))
                .tensor("target", HostTensor::new(&[0i64, 0, 0, 0, 0, 0, 0, 0, 0, 2], &[10]))
                .option("ignore_index", 2)
                .option("label_smoothing", smoothing)
                .option("reduction", reduction)
                .option("shards", 2)
        });
    }
    for bad in [5i64, -1, 1 << 32, i64::MIN] {
        suite.add(format!("cross_entropy-bad-target-{bad}"), move |random| {
            let mut target = vec![0; 20_000];
            (target[9001], target[9002], target[19_999]) = (bad, 6, 7);
            spread(random, DType::F32, &[20_000, 5])
                .tensor("target", HostTensor::new(&target, &[20_000]))
        });
    }
    if full {
        suite.add("cross_entropy-past-one-binding", |random| {
            spread(random, DType::F32, &[270, 128_000]).option("label_smoothing", 0.1)
        });
    }
}

pub(super) fn random(random: &mut Random) -> Case {
    let (data, dtype) = (random.pick(DATA), random.pick(FLOATS));
    let shape @ [rows, _] = [random_len(random, 40), random_len(random, 1200)];
    let logits = floats(random, data, dtype, &shape);
    let reduction = random.pick(REDUCTIONS);
    let incoming_shape =
        &[rows][..usize::from(reduction == Reduction::None && random.below(2) == 0)];
    with_logits(random, logits)
        .tensor("grad_loss", floats(random, data, DType::F32, incoming_shape))
        .option("label_smoothing", random.pick(&[0.0, 0.0, 0.1, 1e-40, 1.0]))
        .option("reduction", reduction)
        .option("shards", random.pick(&[1, 1, 2, 7]))
}
