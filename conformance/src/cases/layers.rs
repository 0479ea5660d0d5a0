//! Norms, activations, softmax, dropout, rotary positions, embeddings, the optimizer and delayed scaling.

use samebits_core::{DType, Random};
use samebits_engine::file::HostTensor;
use samebits_engine::nn::{Activation, Normalization};

use super::released::{ACTIVATIONS, DATA, DIRECTIONS, FLOATS, NORMALIZATIONS};
use super::{Suite, random_len};
use crate::case::Case;
use crate::data::{Data, floats, from_bits, from_values};

type Builder = fn(&mut Random, Data, [usize; 2]) -> Case;

const OPS: [(&str, Builder); 11] = [
    ("norm", norm),
    ("activation", activation),
    ("softmax", softmax),
    ("dropout", dropout),
    ("rotary", rotary),
    ("embedding", embedding),
    ("clip", clip),
    ("adamw", adamw),
    ("update_scales", update_scales),
    ("multipliers", multipliers),
    ("combine_amax", combine_amax),
];

/// Empty, tiny and ragged ones, and those whose rows or columns need several passes or bindings.
const SHAPES: [[usize; 2]; 7] =
    [[0, 6], [5, 0], [1, 1], [3, 8300], [1100, 7], [70, 300], [1, 40_000]];

fn any(random: &mut Random, data: Data, shape: &[usize]) -> HostTensor {
    let dtype = random.pick(FLOATS);
    floats(random, data, dtype, shape)
}

/// f32 values that are not negative. A NaN stays one.
fn magnitudes(random: &mut Random, data: Data, shape: &[usize]) -> HostTensor {
    let values = floats(random, data, DType::F32, shape).values::<f32>();
    from_values(DType::F32, shape, values.into_iter().map(f32::abs))
}

fn with_any(case: Case, random: &mut Random, data: Data, names: &[&str], shape: &[usize]) -> Case {
    names.iter().fold(case, |case, name| case.tensor(name, any(random, data, shape)))
}

pub(super) fn norm(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    let normalization = random.pick(NORMALIZATIONS);
    let vectors =
        &["gamma", "beta"][..if normalization == Normalization::LayerNorm { 2 } else { 1 }];
    let case = with_any(Case::new("norm"), random, data, &["x", "dy"], &shape);
    with_any(case, random, Data::Bell, vectors, &shape[1..])
        .option("normalization", normalization)
        .option("zero_centered_gamma", random.below(2) == 0)
        .option("eps", random.pick(&[1e-5, 1e-5, 0.0]))
}

fn activation_of(
    activation: Activation,
    random: &mut Random,
    data: Data,
    [rows, cols]: [usize; 2],
) -> Case {
    let width = cols * (1 + usize::from(activation.is_gated()));
    let case = Case::new("activation")
        .option("activation", activation)
        .tensor("x", any(random, data, &[rows, width]));
    case.tensor("dy", any(random, data, &[rows, cols]))
}

fn activation(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    activation_of(random.pick(ACTIVATIONS), random, data, shape)
}

pub(super) fn softmax(random: &mut Random, data: Data, [rows, cols]: [usize; 2]) -> Case {
    let case = Case::new("softmax")
        .option("scale", random.pick(&[1.0, 0.177, 9.0]))
        .option("out", random.pick(FLOATS));
    with_any(case, random, data, &["x", "dy"], &[1, 1, rows, cols])
}

fn masked_softmax(
    random: &mut Random,
    data: Data,
    positions: usize,
    causal: bool,
    padded: bool,
) -> Case {
    let case = Case::new("softmax").option("scale", 0.3).option("causal", causal);
    let case = with_any(case, random, data, &["x", "dy"], &[3, 2, positions, positions]);
    // The first sequence is all padding.
    let bytes = (0..3 * positions).map(|index| {
        if index < positions { 1 } else { random.pick(&[0, 0, 0, 0, 0, 1, 128, 255]) }
    });
    if padded { case.tensor("padding", from_bits(DType::U8, &[3, positions], bytes)) } else { case }
}

fn dropout(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    let case = Case::new("dropout")
        .option("probability", random.pick(&[0.1, 0.1, 0.5, 0.0, 1.0]))
        .option("seed", random.bits());
    let names = &["x", "residual"][..1 + random.below(2)];
    with_any(case, random, data, names, &shape)
}

fn rotary(random: &mut Random, data: Data, [rows, cols]: [usize; 2]) -> Case {
    let shape = [rows, 2, 1 + random.below(3), cols / 8 * 2 + usize::from(cols > 0) * 2];
    with_any(
        Case::new("rotary").option("base", random.pick(&[10_000, 500_000])),
        random,
        data,
        &["x", "dy"],
        &shape,
    )
}

fn embedding_of(
    random: &mut Random,
    data: Data,
    [count, width]: [usize; 2],
    vocabulary: usize,
) -> Case {
    // One token stands in half of all places.
    let tokens = (0..count).map(
        |_| if random.below(2) == 0 { vocabulary / 2 } else { random.below(vocabulary) } as u64,
    );
    Case::new("embedding")
        .tensor("tokens", from_bits(DType::I64, &[count], tokens))
        .tensor("table", any(random, data, &[vocabulary, width]))
        .tensor("dy", any(random, data, &[count, width]))
}

pub(super) fn embedding(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    let vocabulary = 2 + random.below(shape[0] + 1);
    embedding_of(random, data, shape, vocabulary)
}

fn clip(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    Case::new("clip")
        .tensor("gradient", any(random, data, &shape))
        .option("max_norm", random.pick(&[1.0, 1.0, 1e9]))
}

fn adamw(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    with_any(Case::new("adamw"), random, data, &["weight", "gradient", "exp_avg"], &shape)
        .tensor("exp_avg_sq", magnitudes(random, data, &shape))
        .option("steps", random.pick(&[0, 1, 17, 100_000]))
        .option("weight_decay", random.pick(&[0.0, 0.1]))
}

fn update_scales(random: &mut Random, data: Data, [rows, cols]: [usize; 2]) -> Case {
    let (length, slots) = (rows.max(2), cols.min(500));
    Case::new("update_scales")
        .tensor("scale", magnitudes(random, Data::Bell, &[slots]))
        .tensor("amax_history", magnitudes(random, data, &[length, slots]))
        .option("margin", random.pick(&[0, 0, 3, -2]))
        .option("most_recent", random.below(2) == 0)
        .option("direction", random.pick(DIRECTIONS))
}

fn multipliers(random: &mut Random, data: Data, shape: [usize; 2]) -> Case {
    Case::new("multipliers")
        .tensor("amax", magnitudes(random, data, &shape))
        .option("amax_epsilon", random.pick(&[0.0, 1e-4]))
        .option("power_of_two", random.below(2) == 0)
}

fn combine_amax(random: &mut Random, data: Data, [_, len]: [usize; 2]) -> Case {
    ["a", "b"].into_iter().fold(Case::new("combine_amax"), |case, name| {
        case.tensor(name, floats(random, data, DType::F32, &[len]))
    })
}

pub(super) fn add_cases(suite: &mut Suite) {
    for (op, build) in OPS {
        for &data in DATA {
            suite.add(format!("{op}-{data}"), move |random| build(random, data, [37, 72]));
        }
        for shape @ [rows, cols] in SHAPES {
            suite.add(format!("{op}-shape-{rows}-{cols}"), move |random| {
                build(random, Data::Bell, shape)
            });
        }
    }
    for (&activation, data) in ACTIVATIONS
        .iter()
        .flat_map(|activation| [Data::Bell, Data::Hostile].map(|data| (activation, data)))
    {
        suite.add(format!("activation-{activation}-{data}"), move |random| {
            activation_of(activation, random, data, [9, 130])
        });
    }
    for (name, causal, padded) in
        [("causal", true, false), ("padding", false, true), ("causal-padding", true, true)]
    {
        for (positions, data) in [(1, Data::Bell), (37, Data::Bell), (20, Data::Hostile)] {
            suite.add(format!("softmax-{name}-{positions}"), move |random| {
                masked_softmax(random, data, positions, causal, padded)
            });
        }
    }
    // More rows in one sum, and in the table, than a shader's loop may have.
    suite.add("embedding-long-sums", |random| {
        embedding_of(random, Data::Bell, [150_000, 1], 40_000)
    });
}

pub(super) fn random(random: &mut Random) -> Case {
    let (build, data) = (random.pick(&OPS).1, random.pick(DATA));
    let shape = [random_len(random, 70), random_len(random, 300)];
    build(random, data, shape)
}
