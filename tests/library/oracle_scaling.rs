//! The reference's block scaling against a second derivation, in f64 and by search.

use samebits::sharded::{self, Shard};
use samebits::{Block, DType, Format, ScaleLayout, ScaleRule, Scheme, Tensor, bf16, quantize_both};
use samebits_engine::file::HostTensor;

use crate::common::{
    self, NearestCode, assert_same, block_of, cases_of, doubles, fp8_value, option, out_dtype,
    reference, run, stored,
};

/// The multiplier and the stored scale. A product or quotient of two f32 rounds alike through f64.
fn derive(rule: ScaleRule, max: f64, amax: f64) -> (f64, f64) {
    let power = |byte: i32| (2f64.powi(127 - byte), 2f64.powi(byte - 127));
    let binade = |x: f64| (x.to_bits() >> 52) as i32 - 1023;
    match rule {
        ScaleRule::E8m0Ceil | ScaleRule::E8m0Floor if amax.is_nan() => (f64::NAN, f64::NAN),
        ScaleRule::E8m0Ceil | ScaleRule::E8m0Floor if amax.is_infinite() => power(254),
        ScaleRule::E8m0Ceil => {
            let needed = (amax * f64::from((1.0 / max) as f32)) as f32;
            power((0..255).find(|&byte| power(byte).1 >= needed.into()).unwrap())
        }
        ScaleRule::E8m0Floor => power((binade(amax) + 127 - binade(max)).max(0)),
        _ if amax == 0.0 || !amax.is_finite() => (1.0, 1.0),
        _ => {
            let ratio = f64::from(((max / amax) as f32).min(f32::MAX));
            let multiplier = if rule == ScaleRule::Pow2 { 2f64.powi(binade(ratio)) } else { ratio };
            (multiplier, ((1.0 / multiplier) as f32).into())
        }
    }
}

fn assert_values(name: &str, expected: &[f64], found: &HostTensor) {
    let canonical = |values: &[f64]| {
        values.iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>()
    };
    assert!(canonical(expected) == canonical(&doubles(found)), "{name}");
}

/// The grid index of each element of `x`.
fn blocks(x: &HostTensor, block: Block, grid: &HostTensor) -> Vec<usize> {
    let cols = x.shape.last().copied().unwrap_or(1);
    let positions =
        (0..x.shape.iter().product()).map(|i: usize| block_of(block, i / cols, i % cols));
    positions.map(|[row, col]| row * grid.shape[1] + col).collect()
}

fn maxima(x: &HostTensor, block: Block, grid: &HostTensor) -> Vec<f64> {
    let mut maxima = vec![0.0f64; grid.shape.iter().product()];
    for (x, block) in
        doubles(x).into_iter().zip(blocks(x, block, grid)).filter(|(x, _)| !x.is_nan())
    {
        maxima[block] = maxima[block].max(x.abs());
    }
    maxima
}

#[test]
fn amax_scales_and_codes_follow_the_contract() {
    for (name, case) in cases_of(&["amax", "scales", "quantize", "quantize_with"]) {
        let (format, block) =
            (option(&case, "format", Format::E4m3), option(&case, "block", Block::Tensor));
        let (rule, nearest) =
            (option(&case, "scale_rule", ScaleRule::F32), NearestCode::new(format));
        let result = run(&case, &reference());
        let derive_all = |maxima: Vec<f64>| {
            maxima.into_iter().map(|amax| derive(rule, nearest.max(), amax)).unzip()
        };
        let (multipliers, scales): (Vec<f64>, Vec<f64>) = match &*case.op {
            "amax" => {
                assert_values(
                    &name,
                    &maxima(&case.tensors["x"], block, &result["amax"]),
                    &result["amax"],
                );
                continue;
            }
            "scales" => derive_all(doubles(&case.tensors["amax"])),
            "quantize" => derive_all(maxima(&case.tensors["x"], block, &result["scale"])),
            _ => {
                let (given, x) = (&case.tensors["given"], &case.tensors["x"]);
                let seen = maxima(x, block, given)
                    .into_iter()
                    .fold(doubles(&case.tensors["amax"])[0], f64::max);
                assert_values(&name, &[seen], &result["amax"]);
                let pair = |value: f64| (value, f64::from((1.0 / value) as f32));
                let pairs = doubles(given).into_iter().map(pair);
                if given.dtype == DType::U8 {
                    pairs.map(|(a, b)| (b, a)).unzip()
                } else {
                    pairs.unzip()
                }
            }
        };
        assert_values(&name, &scales, &result["scale"]);
        if let Some(x) = case.tensors.get("x") {
            let scaled = doubles(x).into_iter().zip(blocks(x, block, &result["scale"]));
            let codes: Vec<_> = scaled
                .map(|(x, block)| nearest.code(((x * multipliers[block]) as f32).into(), true))
                .collect();
            assert_same(&name, &HostTensor::new(&codes, &x.shape), &result["q"]);
        }
    }
}

#[test]
fn dequantizing_is_code_times_scale() {
    for (name, case) in cases_of(&["dequantize"]) {
        let (q, scale, format) =
            (&case.tensors["q"], &case.tensors["scale"], option(&case, "format", Format::E4m3));
        let (scales, blocks) =
            (doubles(scale), blocks(q, option(&case, "block", Block::Tensor), scale));
        let values: Vec<_> = q
            .bytes
            .iter()
            .zip(blocks)
            .map(|(&code, at)| (fp8_value(format, code) * scales[at]) as f32)
            .collect();
        assert_same(
            &name,
            &stored(&values, out_dtype(&case), &q.shape),
            &run(&case, &reference())["y"],
        );
    }
}

#[test]
fn the_columnwise_copy_is_the_rowwise_copy_of_the_transpose() {
    for (name, case) in cases_of(&["quantize_both"]) {
        let x = &case.tensors["x"];
        let (&[rows, cols], size) = (&x.shape[..], x.dtype.size()) else { panic!("{name}") };
        let bytes =
            (0..rows * cols).flat_map(|i| &x.bytes[(i % rows * cols + i / rows) * size..][..size]);
        let transposed =
            HostTensor { dtype: x.dtype, shape: vec![cols, rows], bytes: bytes.copied().collect() };
        let result = run(&case.clone().option("transpose", true), &reference());
        let expected = run(&case.tensor("x", transposed), &reference());
        assert_same(&name, &expected["q_row"], &result["q_col"]);
        assert_same(&name, &expected["scale_row"], &result["scale_col"]);
    }
}

#[test]
fn scale_layouts_put_each_scale_where_nvidias_libraries_look() {
    let swizzle = |i: usize, j: usize, width: usize| {
        (i / 128 * (width / 4) + j / 4) * 512 + i % 32 * 16 + i % 128 / 32 * 4 + j % 4
    };
    type Position<'a> = &'a dyn Fn(usize, usize) -> usize;
    // The grids of a 290 x 710 matrix.
    let layouts: [(_, _, [usize; 2], [usize; 2], Position); 7] = [
        ("1x32", ScaleLayout::Padded, [290, 23], [384, 24], &|r, c| r * 24 + c),
        ("32x1", ScaleLayout::Padded, [10, 710], [12, 768], &|r, c| r * 768 + c),
        ("1x128", ScaleLayout::Padded, [290, 6], [6, 292], &|r, c| c * 292 + r),
        ("128x1", ScaleLayout::Padded, [3, 710], [3, 712], &|r, c| r * 712 + c),
        ("128x128", ScaleLayout::Padded, [3, 6], [3, 8], &|r, c| r * 8 + c),
        ("1x32", ScaleLayout::Swizzled, [290, 23], [384, 24], &|r, c| swizzle(r, c, 24)),
        ("32x1", ScaleLayout::Swizzled, [10, 710], [12, 768], &|r, c| swizzle(c, r, 12)),
    ];
    for (block, layout, grid, shape, position) in layouts {
        let scales: Vec<f32> = (1..=grid[0] * grid[1]).map(|i| i as f32).collect();
        let mut expected = vec![0.0; shape[0] * shape[1]];
        scales
            .iter()
            .enumerate()
            .for_each(|(i, &scale)| expected[position(i / grid[1], i % grid[1])] = scale);
        let block = block.parse().unwrap();
        let arranged = layout.arrange(&reference().tensor(&scales, &grid).unwrap(), block).unwrap();
        assert_eq!(arranged.shape(), shape);
        assert!(arranged.to_vec::<f32>().unwrap() == expected, "{layout} {block}");
        assert!(layout.compact(&arranged, block, grid).unwrap().to_vec::<f32>().unwrap() == scales);
    }
}

#[test]
fn partial_amax_writes_real_blocks_and_the_least_padding_and_nothing_else() {
    for (name, case) in cases_of(&["partial_amax"]) {
        let [rows, cols, start] = ["rows", "cols", "start"].map(|name| option(&case, name, 0usize));
        let (result, x) = (run(&case, &reference()), doubles(&case.tensors["x"]));
        for (side, block, written) in [
            ("amax_row", Block::Tile(1, 32), [rows, (cols / 32).next_multiple_of(4)]),
            ("amax_col", Block::Tile(32, 1), [rows / 32, cols.next_multiple_of(128)]),
        ] {
            let (mut expected, width) = (doubles(&case.tensors[side]), case.tensors[side].shape[1]);
            (0..written[0]).for_each(|row| expected[row * width..][..written[1]].fill(0.0));
            for (position, x) in (start..).zip(&x).filter(|(_, x)| !x.is_nan()) {
                let [row, col] = block_of(block, position / cols, position % cols);
                expected[row * width + col] = expected[row * width + col].max(x.abs());
            }
            assert_values(&name, &expected, &result[side]);
        }
    }
}

/// Three ranks hold what lies before, in and after the listed shard.
#[test]
fn ranks_that_share_a_matrix_get_the_codes_of_the_whole() {
    let listed = [
        [3, 32, 64, 31],
        [4094, 64, 64, 1],
        [32_768, 256, 128, 0],
        [131_072, 768, 256, 0],
        [65_536, 768, 256, 131_072],
        [98_304, 128, 768, 0],
        [16_384 * 6144, 16_384, 6144, 0],
    ];
    let devices = common::every_backend();
    for &[len, rows, cols, start] in &listed[..if common::full() { 7 } else { 6 }] {
        let mut random = samebits_core::Random::new(len as u64);
        let values: Vec<_> =
            (0..rows * cols).map(|_| bf16::from_f32(random.in_binades(-12, 4))).collect();
        let (rowwise, columnwise) =
            quantize_both(&devices[0].tensor(&values, &[rows, cols]).unwrap(), Scheme::MXFP8)
                .unwrap();
        for device in &devices {
            let ranges = [0..start, start..start + len, start + len..rows * cols];
            let held = ranges
                .clone()
                .map(|range| device.tensor(&values[range.clone()], &[range.len()]).unwrap());
            let shards = [0, 1, 2]
                .map(|rank| Shard::new(&held[rank], [rows, cols], ranges[rank].start).unwrap());
            let shapes = shards[0].padded_shapes();

            let mut reduced = shapes.map(|[rows, cols]| vec![bf16::ZERO; rows * cols]);
            for shard in &shards {
                let [mut by_row, mut by_col] =
                    shapes.map(|shape| device.zeros(DType::Bf16, &shape).unwrap());
                sharded::partial_amax(shard, &mut by_row, &mut by_col).unwrap();
                for (all, own) in reduced.iter_mut().zip([by_row, by_col]) {
                    all.iter_mut()
                        .zip(own.to_vec::<bf16>().unwrap())
                        .for_each(|(all, own)| *all = (*all).max(own));
                }
            }
            let amaxes = [0, 1].map(|side| device.tensor(&reduced[side], &shapes[side]).unwrap());
            let scales = sharded::e8m0_scales(&amaxes.each_ref()).unwrap();
            let codes = shards.map(|shard| {
                <[Tensor; 2]>::from(sharded::partial_cast(&shard, &scales[0], &scales[1]).unwrap())
            });

            for (side, whole) in [&rowwise, &columnwise].into_iter().enumerate() {
                let gathered: Vec<u8> =
                    codes.iter().flat_map(|rank| rank[side].to_bytes().unwrap()).collect();
                assert!(
                    gathered == whole.codes().to_bytes().unwrap(),
                    "{device:?}, {len} from {start}"
                );
                let padded = ScaleLayout::Padded.arrange(whole.scale(), whole.block()).unwrap();
                assert_eq!(scales[side].digest().unwrap(), padded.digest().unwrap());
            }
        }
    }
}
