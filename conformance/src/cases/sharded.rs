//! Sharded MXFP8.

use samebits_core::{DType, Random};

use super::Suite;
use super::released::{DATA, FLOATS};
use crate::case::Case;
use crate::data::{Data, floats, scales};

/// Elements, rows, columns and start, as in TransformerEngine's own tests.
const SHARDS: [[usize; 4]; 7] = [
    [3, 32, 64, 31],
    [4094, 64, 64, 1],
    [32_768, 256, 128, 0],
    [131_072, 768, 256, 0],
    [65_536, 768, 256, 131_072],
    [98_304, 128, 768, 0],
    [16_384 * 6144, 16_384, 6144, 0],
];

/// `spare` times the least padding is added to the arrays, which are full of stale values.
fn case(
    random: &mut Random,
    op: &str,
    (data, dtype): (Data, DType),
    shard: [usize; 4],
    spare: usize,
) -> Case {
    let [len, rows, cols, start] = shard;
    let pad = |len: usize, multiple| len.next_multiple_of(multiple) + spare * multiple;
    let shapes = [
        ("row", [pad(rows, 128), pad(cols / 32, 4)]),
        ("col", [pad(rows / 32, 4), pad(cols, 128)]),
    ];
    let case = Case::new(op).tensor("x", floats(random, data, dtype, &[len]));
    shapes.into_iter().fold(
        case.option("rows", rows).option("cols", cols).option("start", start),
        |case, (side, shape)| {
            if op == "partial_amax" {
                case.tensor(&format!("amax_{side}"), floats(random, Data::Bell, dtype, &shape))
            } else {
                case.tensor(&format!("scale_{side}"), scales(random, data, DType::U8, &shape))
            }
        },
    )
}

pub(super) fn add_cases(suite: &mut Suite, full: bool) {
    for &shard @ [len, rows, cols, start] in &SHARDS[..if full { 7 } else { 6 }] {
        for op in ["partial_amax", "partial_cast"] {
            suite.add(format!("{op}-{len}-of-{rows}x{cols}-from-{start}"), move |random| {
                case(random, op, (Data::Wide, DType::Bf16), shard, 0)
            });
        }
    }
}

pub(super) fn random(random: &mut Random) -> Case {
    let (rows, cols) = (32 * random.below(7), 32 * random.below(9));
    let start = random.below(rows * cols + 1);
    let longest = random.pick(&[40, 500, usize::MAX]).min(rows * cols - start);
    let shard = [random.below(longest + 1), rows, cols, start];
    let (op, values) =
        (random.pick(&["partial_amax", "partial_cast"]), (random.pick(DATA), random.pick(FLOATS)));
    let spare = random.below(2);
    case(random, op, values, shard, spare)
}
