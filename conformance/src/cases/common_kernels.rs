//! The schemes that most kernels have, in shapes that those can take, and with the values that they get wrong.

use samebits_core::{Accumulate, Block, DType, Format, ScaleRule, Tiling};
use samebits_engine::Scheme;

use super::Suite;
use super::gemm::{BLOCK128, MXFP8, Side, TENSOR, gemm};
use super::quantize::quantize;
use crate::case::Case;
use crate::data::{Data, floats, hard_blocks};

const ROW: Side = Side::scaled(Format::E4m3, Block::Row, DType::F32);

pub(super) fn add_cases(suite: &mut Suite) {
    use ScaleRule::{E8m0Ceil, E8m0Floor, F32, Pow2};
    suite.add("cast-ragged", |random| {
        Case::new("cast").tensor("x", floats(random, Data::Bell, DType::F32, &[1031]))
    });
    for (block, rule, shape) in [
        (Block::Tile(1, 32), E8m0Ceil, [32, 128]),
        (Block::Tile(1, 32), E8m0Floor, [32, 128]),
        (Block::Tile(32, 1), E8m0Ceil, [128, 32]),
        (Block::Tile(1, 128), Pow2, [32, 256]),
        (Block::Tile(128, 128), F32, [128, 256]),
        (Block::Row, F32, [64, 64]),
        (Block::Tensor, F32, [32, 64]),
    ] {
        for (format, dtype) in [(Format::E4m3, DType::F32), (Format::E5m2, DType::Bf16)] {
            let Ok(tiling) = Tiling::new(block, shape[0], shape[1]) else { continue };
            suite.add(format!("quantize-{block}-{rule}-{format}-ties"), move |random| {
                let x = hard_blocks(random, dtype, Scheme::new(format, block, rule), &tiling, 0);
                quantize("quantize", x, format, block, rule)
            });
        }
    }
    for (scheme, sides) in
        [("tensor", [TENSOR; 2]), ("row", [ROW; 2]), ("mxfp8", [MXFP8; 2]), ("block128", BLOCK128)]
    {
        for (profile, data) in [
            (Accumulate::F32, Data::Wide),
            (Accumulate::F32, Data::Hostile),
            (Accumulate::Hopper, Data::Wide),
        ] {
            suite.add(format!("gemm-{scheme}-aligned-{profile}-{data}"), move |random| {
                gemm(random, data, sides, &[16, 32, 256]).option("accumulate", profile)
            });
        }
    }
}
