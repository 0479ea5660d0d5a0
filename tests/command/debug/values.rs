//! Logged values against f64 arithmetic.

use samebits::Format;
use samebits::recipe::{
    DelayedScaling, Direction, Float8CurrentScaling, MXFP8BlockScaling, Recipe,
};

use super::*;
use crate::common::{NearestCode, every_backend, fp8_value};

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, f64::max)
}

fn dynamic_range(x: &[f64]) -> f64 {
    let magnitudes = || x.iter().map(|x| x.abs()).filter(|&x| x > 0.0);
    largest(magnitudes()).log2() - magnitudes().fold(f64::INFINITY, f64::min).log2()
}

/// Each statistic, with the size that its error is measured against.
fn plain(x: &[f64]) -> [(&'static str, f64, f64); 8] {
    let (count, sum) =
        (x.len() as f64, |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>());
    let (mean, l1, l2) = (sum(&|x| x) / count, sum(&f64::abs), sum(&|x| x * x).sqrt());
    let std = (sum(&|x| (x - mean).powi(2)) / (count - 1.0)).sqrt();
    [
        ("min", -largest(x.iter().map(|x| -x)), 0.0),
        ("max", largest(x.iter().copied()), 0.0),
        ("cur_amax", largest(x.iter().map(|x| x.abs())), 0.0),
        ("mean", mean, l1 / count),
        ("std", std, std),
        ("l1_norm", l1, l1),
        ("l2_norm", l2, l2),
        ("dynamic_range", dynamic_range(x), 1e-6),
    ]
}

#[track_caller]
fn assert_near(logs: &Logging, tensor: &str, stat: &str, expected: f64, size: f64) {
    let found = logs.value(tensor, stat);
    assert!((found - expected).abs() <= 2e-6 * size, "{tensor} {stat}: {found} against {expected}");
}

#[track_caller]
fn assert_plain(logs: &Logging, tensor: &str, x: &[f64]) {
    plain(x)
        .into_iter()
        .for_each(|(stat, expected, size)| assert_near(logs, tensor, stat, expected, size));
}

fn logging_plain() -> Logging {
    Logging::of(&format!("LogTensorStats: {{stats: [{PLAIN_STATS}]}}"))
}

/// One step in which each tensor is an input.
fn log_inputs(logs: &Logging, inputs: &[&Tensor], recipe: Option<Recipe>) {
    let mut layer = linear(inputs[0].device(), "layer", inputs[0].shape()[1], 2);
    for x in inputs {
        layer
            .forward(
                x,
                &mut recipe.clone().map_or_else(Pass::default, Pass::fp8).debug(&logs.session),
            )
            .unwrap();
    }
    logs.session.step().unwrap();
}

#[test]
fn every_statistic_of_all_six_tensors() {
    for (data, dtype) in [
        (Data::Bell, DType::F32),
        (Data::Wide, DType::F32),
        (Data::Wide, DType::Bf16),
        (Data::Bell, DType::F16),
    ] {
        let (x, dy) = (
            random(&cpu(), 1, data, dtype, &[301, 130]),
            random(&cpu(), 2, data, dtype, &[301, 45]),
        );
        for pass in [Pass::default(), Pass::fp8(MXFP8BlockScaling::default())] {
            let logs = logging_plain();
            let tensors = six_tensors(&x, &dy, pass.debug(&logs.session));
            logs.session.step().unwrap();
            assert_eq!(logs.lines().len(), 6 * 8);
            TENSORS
                .iter()
                .zip(&tensors)
                .for_each(|(name, tensor)| assert_plain(&logs, name, &doubles(tensor)));
        }
    }
}

#[test]
fn squares_neither_overflow_nor_vanish_nor_cancel() {
    let noise = bell(&cpu(), 3, &[100_000]).to_vec::<f32>().unwrap();
    for (size, offset) in [(1e30, 0.0), (1e-30, 0.0), (1e-41, 0.0), (0.01, 1000.0)] {
        let values: Vec<_> = noise.iter().map(|x| x * size + offset).collect();
        let (logs, x) = (logging_plain(), cpu().tensor(&values, &[1000, 100]).unwrap());
        log_inputs(&logs, &[&x], None);
        assert_plain(&logs, "activation", &doubles(&x));
    }
}

#[test]
fn zeros_infinities_and_nans_show() {
    let logged = |values: &[f32]| {
        let logs = logging_plain();
        log_inputs(&logs, &[&cpu().tensor(values, &[values.len() / 2, 2]).unwrap()], None);
        let lines = logs.listed(&["tensor", "value"]);
        lines
            .iter()
            .filter_map(|line| line.strip_prefix("activation "))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(logged(&[0.0, -0.0]), "0.0 0.0 0.0 0.0 0.0 0.0 0.0 inf");
    assert_eq!(logged(&[1.0, f32::INFINITY]), "1.0 inf inf nan inf inf inf inf");
    assert_eq!(logged(&[1.0, f32::NAN]), ["nan"; 8].join(" "));
    assert_eq!(logged(&[]), "");
}

#[test]
fn calls_within_a_step_are_pooled_but_for_the_weight() {
    let (logs, near_zero) = (logging_plain(), bell(&cpu(), 4, &[50, 8]));
    let far = cpu()
        .tensor(&(0..24).map(|index| 100.0 + index as f32).collect::<Vec<_>>(), &[3, 8])
        .unwrap();
    log_inputs(&logs, &[&near_zero, &far], None);
    assert_plain(&logs, "activation", &[doubles(&near_zero), doubles(&far)].concat());
    assert_plain(
        &logs,
        "weight",
        &doubles(linear(&cpu(), "layer", 8, 2).state().parameters()[0].1.value()),
    );
}

#[test]
fn ranks_merge_into_the_statistics_of_all_their_data() {
    let inputs = [
        bell(&cpu(), 5, &[9, 8]),
        bell(&cpu(), 6, &[0, 8]),
        random(&cpu(), 7, Data::Wide, DType::F32, &[70, 8]),
    ];
    let ranks = [(); 3].map(|()| logging_plain());
    let partial = |(logs, x): (&Logging, &Tensor)| {
        linear(&cpu(), "layer", 8, 2)
            .forward(x, &mut Pass::default().debug(&logs.session))
            .unwrap();
        logs.session.partial().unwrap()
    };
    let partials: Vec<_> = ranks.iter().zip(&inputs).map(partial).collect();
    ranks.iter().for_each(|logs| logs.session.step_merged(&partials).unwrap());
    assert_plain(&ranks[0], "activation", &inputs.iter().flat_map(doubles).collect::<Vec<_>>());

    let one_process = logging_plain();
    log_inputs(&one_process, &inputs.each_ref(), None);
    assert_eq!(ranks[0].lines(), one_process.lines());
    assert_eq!(ranks[1].lines(), one_process.lines());

    let error =
        |partials: &[Vec<u8>]| ranks[0].session.step_merged(partials).unwrap_err().to_string();
    assert!(error(&partials).contains("rank 0 is at iteration 0, and this one at 1"));
    assert!(error(&[b"{".to_vec()]).contains("the statistics of rank 0"));
}

/// The indices of each block of a matrix.
fn blocks([rows, cols]: [usize; 2], [height, width]: [usize; 2]) -> Vec<Vec<usize>> {
    let corners = (0..rows)
        .step_by(height)
        .flat_map(|top| (0..cols).step_by(width).map(move |left| (top, left)));
    let block = |(top, left): (usize, usize)| {
        (top..rows.min(top + height))
            .flat_map(|row| (left..cols.min(left + width)).map(move |col| row * cols + col))
            .collect()
    };
    corners.map(block).collect()
}

#[test]
fn the_widest_range_of_any_block() {
    let logs = Logging::of(
        "LogTensorStats: {stats: [max_blockwise_dynamic_range, {max_blockwise_dynamic_range: {block_size: 4, dims: 2}}]}",
    );
    let [x, dy] = [8, 9].map(|seed| random(&cpu(), seed, Data::Wide, DType::F32, &[70, 75]));
    six_tensors(&x, &dy, Pass::default().debug(&logs.session));
    logs.session.step().unwrap();
    let widest = |x: &Tensor, shapes: &[[usize; 2]]| {
        let (x, blocks) = (doubles(x), shapes.iter().flat_map(|&shape| blocks([70, 75], shape)));
        largest(
            blocks.map(|block| {
                dynamic_range(&block.iter().map(|&index| x[index]).collect::<Vec<_>>())
            }),
        )
    };
    for (tensor, suffix, expected) in [
        ("gradient", "32_dims_1", widest(&dy, &[[1, 32]])),
        ("gradient", "4_dims_2", widest(&dy, &[[4, 4]])),
        ("activation", "32_dims_1_max_over_orientations", widest(&x, &[[1, 32], [32, 1]])),
    ] {
        assert_near(
            &logs,
            tensor,
            &format!("max_blockwise_dynamic_range_block_size_{suffix}"),
            expected,
            1.0,
        );
    }
}

/// Checks the statistics of `x` when each block is multiplied by what `multiplier` gives for its amax.
#[track_caller]
fn assert_fp8(
    logs: &Logging,
    (tensor, x): (&str, &Tensor),
    pattern: &str,
    format: Format,
    block: [usize; 2],
    multiplier: impl Fn(f64) -> f64,
) {
    let (nearest, blocks, x) =
        (NearestCode::new(format), blocks([x.shape()[0], x.shape()[1]], block), doubles(x));
    let (mut lost, mut squares, mut scales) = (0.0, 0.0, Vec::new());
    for block in blocks {
        let multiplier = multiplier(largest(block.iter().map(|&index| x[index].abs())));
        let scale = f64::from(1.0 / multiplier as f32);
        for x in block.iter().map(|&index| x[index]) {
            let rounded = fp8_value(format, nearest.code(f64::from((x * multiplier) as f32), true));
            lost += f64::from(x != 0.0 && rounded == 0.0);
            squares += (x - f64::from((rounded * scale) as f32)).powi(2);
        }
        scales.push(if pattern.contains("mxfp8") { scale.log2() + 127.0 } else { scale });
    }
    let count = x.len() as f64;
    let smallest = -largest(scales.iter().filter(|&&scale| scale > 0.0).map(|scale| -scale));
    for (stat, expected) in [
        ("underflows%", 100.0 * lost / count),
        ("mse", squares / count),
        ("scale_inv_min", smallest),
        ("scale_inv_max", largest(scales)),
    ] {
        assert!(expected > 0.0, "the data has no {stat}");
        assert_near(logs, tensor, &pattern.replace('*', stat), expected, expected);
    }
}

fn logging_fp8(patterns: &[&str]) -> Logging {
    let stats = patterns.iter().flat_map(|pattern| {
        ["underflows%", "mse", "scale_inv_min", "scale_inv_max"]
            .map(|stat| pattern.replace('*', stat))
    });
    Logging::of(&format!(
        "LogFp8TensorStats: {{stats: [overflows%, {}]}}",
        stats.collect::<Vec<_>>().join(", ")
    ))
}

#[test]
fn fp8_statistics_of_the_recipe_and_of_what_ifs() {
    let logs = logging_fp8(&["*", "mxfp8_*", "mxfp8_*_columnwise", "fp8_block_scaling_*"]);
    let [x, dy] = [10, 11].map(|seed| random(&cpu(), seed, Data::Wide, DType::F32, &[70, 300]));
    six_tensors(&x, &dy, Pass::fp8(Float8CurrentScaling::default()).debug(&logs.session));
    logs.session.step().unwrap();
    for (tensor, format, max) in
        [(("activation", &x), Format::E4m3, 448.0), (("gradient", &dy), Format::E5m2, 57344.0)]
    {
        let power_of_two = |if_zero: f64| {
            move |amax: f64| if amax == 0.0 { if_zero } else { (max / amax).log2().floor().exp2() }
        };
        assert_fp8(&logs, tensor, "*", format, [70, 300], |amax| f64::from((max / amax) as f32));
        assert_fp8(&logs, tensor, "mxfp8_*", format, [1, 32], power_of_two(2f64.powi(127)));
        assert_fp8(
            &logs,
            tensor,
            "mxfp8_*_columnwise",
            format,
            [32, 1],
            power_of_two(2f64.powi(127)),
        );
        assert_fp8(&logs, tensor, "fp8_block_scaling_*", format, [1, 128], power_of_two(1.0));
    }
    assert!(logs.messages().contains("overflows% is skipped under fp8_current_scaling"));
}

#[test]
fn delayed_scaling_overflows_when_a_tensor_outgrows_its_history() {
    let (logs, recipe) = (logging_fp8(&["*"]), Recipe::from(DelayedScaling::default()));
    let (mut layer, x) =
        (linear(&cpu(), "layer", 64, 2), random(&cpu(), 12, Data::Wide, DType::F32, &[90, 64]));
    for x in [&cpu().tensor(&[7f32; 64], &[1, 64]).unwrap(), &x] {
        layer.forward(x, &mut Pass::fp8(recipe.clone()).debug(&logs.session)).unwrap();
        layer.state().update_scales(&recipe, Direction::Forward).unwrap();
        logs.session.step().unwrap();
    }
    assert_fp8(&logs, ("activation", &x), "*", Format::E4m3, [90, 64], |_| 64.0);
    let clipped = doubles(&x).iter().filter(|x| x.abs() > 7.0).count() as f64;
    assert!(clipped > 0.0);
    assert_near(&logs, "activation", "overflows%", 100.0 * clipped / (90.0 * 64.0), 1e-6);
}

#[test]
fn every_backend_with_wgpu_logs_the_same_bits() {
    let features = format!(
        "LogTensorStats: {{stats: [{PLAIN_STATS}, max_blockwise_dynamic_range]}}, LogTensorDigest: {{}}, \
         LogFp8TensorStats: {{stats: [underflows%, overflows%, mse, scale_inv_min, mxfp8_scale_inv_max, mxfp8_mse_columnwise]}}"
    );
    let on = |device: &Device| {
        let logs = Logging::of(&features);
        let (x, dy) = (
            random(device, 13, Data::Wide, DType::Bf16, &[70, 75]),
            random(device, 14, Data::Wide, DType::Bf16, &[70, 33]),
        );
        six_tensors(&x, &dy, Pass::fp8(DelayedScaling::default()).debug(&logs.session));
        logs.session.step().unwrap();
        logs.lines()
    };
    let logs: Vec<_> = every_backend().iter().map(on).collect();
    assert_eq!(logs[0].len(), 6 * 10 + 3 * 6);
    logs.iter().for_each(|log| assert_eq!(*log, logs[0]));
}
