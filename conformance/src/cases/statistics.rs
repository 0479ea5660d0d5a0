//! The reductions behind logged statistics.

use samebits_core::{Block, DType, Random};

use super::released::{DATA, FLOATS, FORMATS};
use super::{Suite, random_len};
use crate::case::Case;
use crate::data::{Data, floats, scales};

const BLOCKS: [Block; 6] = [
    Block::Tile(1, 32),
    Block::Tile(32, 1),
    Block::Tile(16, 16),
    Block::Tile(1, 1),
    Block::Tile(3, 50),
    Block::Tile(1, 1024),
];

/// Empty, tiny and ragged ones, a whole run, and more runs than one pass folds.
const SHAPES: [[usize; 2]; 7] =
    [[0, 6], [5, 0], [1, 1], [64, 64], [3, 8300], [1100, 7], [300, 500]];

pub(super) fn case(random: &mut Random, data: Data, dtype: DType, shape: [usize; 2]) -> Case {
    Case::new("statistics")
        .tensor("x", floats(random, data, dtype, &shape))
        .option("block", random.pick(&BLOCKS))
        .option("format", random.pick(FORMATS))
        .option("multiplier", random.pick(&[1.0, 200.0, 0.003, 3e4]))
}

pub(super) fn add_cases(suite: &mut Suite) {
    for &data in DATA {
        for &dtype in FLOATS {
            suite.add(format!("statistics-{dtype}-{data}"), move |random| {
                case(random, data, dtype, [70, 130])
            });
        }
        suite.add(format!("statistics-e8m0-{data}"), move |random| {
            Case::new("statistics").tensor("x", scales(random, data, DType::U8, &[70, 71]))
        });
    }
    for shape @ [rows, cols] in SHAPES {
        suite.add(format!("statistics-shape-{rows}-{cols}"), move |random| {
            case(random, Data::Wide, DType::F32, shape)
        });
    }
    for seed in 0..16 {
        suite.add(format!("statistics-random-{seed}"), |random| {
            let (data, dtype) = (random.pick(DATA), random.pick(FLOATS));
            let shape = [random_len(random, 70), random_len(random, 300)];
            case(random, data, dtype, shape)
        });
    }
}
