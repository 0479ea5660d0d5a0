//! A `Linear` multiplies exactly the codes that its recipe describes.

use samebits::nn::{Generator, LayerOptions, Linear, Pass};
use samebits::recipe::*;
use samebits::{
    Accumulate, Block, DType, Format, GemmOptions, ScaleRule, Scheme, Tensor, gemm, quantize,
};

use super::{bell, doubles, error, every_recipe, gradient_of, linear, update, with};
use crate::common::{NearestCode, block_of, cpu, every_backend, fp8_value, stored};

const ROWS: usize = 150;
const INPUTS: usize = 140;
const OUTPUTS: usize = 133;

/// How one tensor should be quantized along its rows.
#[derive(Clone, Copy)]
struct Rule {
    format: Format,
    block: Block,
    scale: ScaleRule,
    epsilon: f32,
}

impl Rule {
    /// The values that the codes stand for, by a search in f64.
    fn apply(self, x: &[f64], cols: usize, columnwise: bool) -> Vec<f64> {
        let (nearest, block) = (
            NearestCode::new(self.format),
            if columnwise { self.block.transposed() } else { self.block },
        );
        let mut maxima = std::collections::HashMap::new();
        for (index, value) in x.iter().enumerate() {
            let amax =
                maxima.entry(block_of(block, index / cols, index % cols)).or_insert(self.epsilon);
            *amax = amax.max(value.abs() as f32);
        }
        let quantized = x.iter().enumerate().map(|(index, &value)| {
            let ratio = nearest.max() as f32 / maxima[&block_of(block, index / cols, index % cols)];
            let multiplier =
                if self.scale == ScaleRule::F32 { ratio } else { ratio.log2().floor().exp2() };
            fp8_value(self.format, nearest.code((value as f32 * multiplier).into(), true))
                / f64::from(multiplier)
        });
        quantized.collect()
    }
}

/// Σ over k of a(row, k) · b(col, k).
fn product(
    [rows, cols, depth]: [usize; 3],
    a: impl Fn(usize, usize) -> f64,
    b: impl Fn(usize, usize) -> f64,
) -> Vec<f64> {
    (0..rows * cols)
        .map(|index| (0..depth).map(|k| a(index / cols, k) * b(index % cols, k)).sum())
        .collect()
}

fn operands() -> (Linear, [Tensor; 3]) {
    let device = cpu();
    let mut layer = linear(&device, INPUTS, OUTPUTS);
    let weight = layer.state().tensors().unwrap()["weight"].clone();
    (
        layer,
        [
            bell(&device, 1, DType::F32, &[ROWS, INPUTS]),
            weight,
            bell(&device, 2, DType::F32, &[ROWS, OUTPUTS]),
        ],
    )
}

/// The output, and the gradients of the input and the weight.
fn run(layer: &mut Linear, x: &Tensor, dy: &Tensor, mut pass: Pass<'_>) -> [Tensor; 3] {
    let (y, saved) = layer.forward(x, &mut pass).unwrap();
    [y, layer.backward(&saved, dy).unwrap(), gradient_of(layer.state(), "weight")]
}

#[track_caller]
fn assert_quantizes(
    recipe: impl Into<Recipe>,
    rules: [Rule; 3],
    backward: Option<BackwardOverride>,
) {
    let (mut layer, tensors @ [_, _, _]) = operands();
    let found = run(&mut layer, &tensors[0], &tensors[2], Pass::fp8(recipe));
    let plain = tensors.each_ref().map(doubles);
    let copy = |role: usize, columnwise| {
        rules[role].apply(&plain[role], tensors[role].shape()[1], columnwise)
    };
    let [x, w, dy_by_rows, dy] = match backward {
        None => [copy(0, true), copy(1, true), copy(2, false), copy(2, true)],
        Some(BackwardOverride::HighPrecision) => [0, 1, 2, 2].map(|role| plain[role].clone()),
        Some(_) => [copy(0, false), copy(1, false), plain[2].clone(), plain[2].clone()],
    };
    let (x_by_rows, w_by_rows) = (copy(0, false), copy(1, false));
    let expected = [
        product(
            [ROWS, OUTPUTS, INPUTS],
            |row, k| x_by_rows[row * INPUTS + k],
            |col, k| w_by_rows[col * INPUTS + k],
        ),
        product(
            [ROWS, INPUTS, OUTPUTS],
            |row, k| dy_by_rows[row * OUTPUTS + k],
            |col, k| w[k * INPUTS + col],
        ),
        product(
            [OUTPUTS, INPUTS, ROWS],
            |row, k| dy[k * OUTPUTS + row],
            |col, k| x[k * INPUTS + col],
        ),
    ];
    for (name, (found, expected)) in ["y", "dx", "dw"].iter().zip(found.iter().zip(expected)) {
        let error = error(&doubles(found), &expected, 0.0);
        assert!(error < 5e-7, "{name}: {error}");
    }
    // The bias gets the gradient as it came.
    let sums = product([1, OUTPUTS, ROWS], |_, _| 1.0, |col, k| plain[2][k * OUTPUTS + col]);
    assert!(error(&doubles(&gradient_of(layer.state(), "bias")), &sums, 0.0) < 2e-7);
}

const TENSOR: Rule =
    Rule { format: Format::E4m3, block: Block::Tensor, scale: ScaleRule::F32, epsilon: 0.0 };
const MX: Rule = Rule { block: Block::Tile(1, 32), scale: ScaleRule::E8m0Ceil, ..TENSOR };
const LINE: Rule = Rule { block: Block::Tile(1, 128), scale: ScaleRule::Pow2, ..TENSOR };
const SQUARE: Rule = Rule { block: Block::Tile(128, 128), ..LINE };

fn hybrid([input, weight, gradient]: [Rule; 3]) -> [Rule; 3] {
    [input, weight, Rule { format: Format::E5m2, ..gradient }]
}

#[test]
fn current_scaling() {
    assert_quantizes(Float8CurrentScaling::default(), hybrid([TENSOR; 3]), None);
    let recipe = with(|recipe: &mut Float8CurrentScaling| {
        (recipe.fp8_format, recipe.use_power_2_scales) = (Fp8Format::E4m3, true)
    });
    assert_quantizes(recipe, [Rule { scale: ScaleRule::Pow2, ..TENSOR }; 3], None);
    let recipe = with(|recipe: &mut Float8CurrentScaling| {
        (recipe.amax_epsilon.weight, recipe.amax_epsilon.gradient) = (77.0, 1e-3)
    });
    assert_quantizes(recipe, hybrid([TENSOR, Rule { epsilon: 77.0, ..TENSOR }, TENSOR]), None);
}

#[test]
fn the_default_is_current_scaling() {
    assert_quantizes(Recipe::default(), hybrid([TENSOR; 3]), None);
}

#[test]
fn delayed_scaling_without_a_history() {
    assert_quantizes(DelayedScaling::default(), hybrid([TENSOR; 3]), None);
}

#[test]
fn a_gradient_that_is_not_finite_stays_so_on_every_backend() {
    let recipes = every_recipe().into_iter().flat_map(|recipe| {
        [Accumulate::F32, Accumulate::Hopper].map(|it| recipe.clone().with_accumulate(it))
    });
    for recipe in recipes {
        for (device, bad) in every_backend()
            .iter()
            .flat_map(|it| [f32::INFINITY, f32::NEG_INFINITY, f32::NAN].map(|bad| (it, bad)))
        {
            let (mut layer, x) = (linear(device, 4, 3), bell(device, 1, DType::F32, &[2, 4]));
            let dy = device.tensor(&[1.0, bad, 2.0, 3.0, 4.0, 5.0], &[2, 3]).unwrap();
            // The second pass has a history.
            for _ in 0..2 {
                layer.state().parameters()[0].1.set_gradient(None).unwrap();
                let [_, dx, dw] = run(&mut layer, &x, &dy, Pass::fp8(recipe.clone()));
                let [dx, dw] = [dx, dw].map(|tensor| doubles(&tensor));
                // All that has the element as a factor: a row of each.
                assert!(
                    dx[..4].iter().chain(&dw[4..8]).all(|value| !value.is_finite()),
                    "{bad} under {recipe:?} on {device:?}"
                );
                run(
                    &mut layer,
                    &x,
                    &bell(device, 2, DType::F32, &[2, 3]),
                    Pass::fp8(recipe.clone()),
                );
                update(&mut layer, &recipe);
            }
        }
    }
}

#[test]
fn mxfp8() {
    assert_quantizes(MXFP8BlockScaling::default(), [MX; 3], None);
    let recipe = with(|recipe: &mut MXFP8BlockScaling| {
        (recipe.fp8_format, recipe.enable_2d_quantization) = (Fp8Format::Hybrid, true)
    });
    assert_quantizes(recipe, hybrid([MX, Rule { block: Block::Tile(32, 32), ..MX }, MX]), None);
}

#[test]
fn blocks_of_128() {
    assert_quantizes(Float8BlockScaling::default(), [LINE, SQUARE, LINE], None);
    let recipe = with(|recipe: &mut Float8BlockScaling| {
        (recipe.use_f32_scales, recipe.amax_epsilon.input) = (true, 2.5);
        (recipe.block_scaling_dim.weight, recipe.block_scaling_dim.gradient) =
            (BlockDim::One, BlockDim::Two);
    });
    assert_quantizes(
        recipe,
        [Rule { epsilon: 2.5, ..LINE }, LINE, SQUARE]
            .map(|rule| Rule { scale: ScaleRule::F32, ..rule }),
        None,
    );
}

#[test]
fn backward_overrides() {
    for &backward in BackwardOverride::ALL {
        assert_quantizes(
            with(|recipe: &mut MXFP8BlockScaling| recipe.backward_override = Some(backward)),
            [MX; 3],
            Some(backward),
        );
    }
}

#[test]
fn in_fp8_only_the_forward_product_is_fast_and_only_with_tensor_scales() {
    let digests = |tensors: [Tensor; 3]| tensors.map(|tensor| tensor.digest().unwrap());
    let (layer, [x, w, dy]) = operands();
    let on_hopper = |recipe: Recipe| {
        digests(run(
            &mut layer.clone(),
            &x,
            &dy,
            Pass::fp8(recipe.with_accumulate(Accumulate::Hopper)),
        ))
    };
    let hopper = GemmOptions::default().accumulate(Accumulate::Hopper);
    let per_tensor = |tensor, format| {
        quantize(tensor, Scheme::new(format, Block::Tensor, ScaleRule::F32)).unwrap()
    };
    let (qx, qw, qdy) =
        (per_tensor(&x, Format::E4m3), per_tensor(&w, Format::E4m3), per_tensor(&dy, Format::E5m2));
    let expected = [
        gemm(&qx, &qw, &hopper.clone().fast(true)),
        gemm(&qdy, qw.t(), &hopper),
        gemm(qdy.t(), qx.t(), &hopper),
    ];
    assert_eq!(
        on_hopper(Float8CurrentScaling::default().into()),
        digests(expected.map(Result::unwrap))
    );
    let [qx, qw] = [&x, &w].map(|tensor| quantize(tensor, Scheme::MXFP8).unwrap());
    assert_eq!(
        on_hopper(MXFP8BlockScaling::default().into())[0],
        gemm(&qx, &qw, &hopper).unwrap().digest().unwrap()
    );
}

/// The products are 2^30, 128 ones and -2^30, each kind in a span of its own. Beside 2^30, a chip drops
/// every 1. So one chain gives 0, where spans give 128.
#[test]
fn on_every_backend_each_16_bit_product_is_one_chain_under_a_chips_profile() {
    const K: usize = 257;
    let factors = |last| [&[32768.0][..], &[0.0; 127], &[1.0; 128], &[last]].concat();
    let (a, b, ones) = (factors(32768.0), factors(-32768.0), vec![1.0; K]);
    // The rows, inputs and outputs that make each product sum over K, with x, the weight and dy.
    let products =
        [([1, K, 1], [&a, &b, &ones]), ([1, 1, K], [&ones, &a, &b]), ([K, 1, 1], [&a, &ones, &b])];
    for device in every_backend() {
        for (dtype, accumulate, expected) in [
            (DType::Bf16, Accumulate::Hopper, 0.0),
            (DType::F16, Accumulate::Ada, 0.0),
            (DType::Bf16, Accumulate::Blackwell, 0.0),
            (DType::Bf16, Accumulate::F32, 128.0),
            (DType::F32, Accumulate::Hopper, 128.0),
        ] {
            let tensor = |values: &[f32], shape: [usize; 2]| {
                stored(&values[..shape[0] * shape[1]], dtype, &shape).upload(&device).unwrap()
            };
            let options = with(|options: &mut LayerOptions| options.params_dtype = dtype);
            for (index, ([rows, inputs, outputs], [x, weight, dy])) in
                products.into_iter().enumerate()
            {
                let mut layer =
                    Linear::new(&device, inputs, outputs, &options, &mut Generator::new(0))
                        .unwrap();
                layer.state().parameters()[0]
                    .1
                    .set_value(tensor(weight, [outputs, inputs]))
                    .unwrap();
                let (x, dy) = (tensor(x, [rows, inputs]), tensor(dy, [rows, outputs]));
                let results = run(&mut layer, &x, &dy, Pass::high_precision(accumulate));
                assert_eq!(
                    doubles(&results[index]),
                    [expected],
                    "product {index}, {dtype}, {accumulate}"
                );
            }
        }
    }
}

#[test]
fn a_later_microbatch_reuses_the_quantized_weight() {
    for recipe in every_recipe() {
        let (mut layer, [x, _, dy]) = operands();
        let step =
            |layer: &mut Linear, pass| run(layer, &x, &dy, pass).map(|tensor| doubles(&tensor));
        let microbatch = |is_first| Pass::fp8(recipe.clone()).is_first_microbatch(is_first);
        let [y, dx, dw] = step(&mut layer, microbatch(true));
        update(&mut layer, &recipe);
        layer.state().parameters()[0]
            .1
            .set_value(bell(x.device(), 9, DType::F32, &[OUTPUTS, INPUTS]))
            .unwrap();
        let doubled: Vec<_> = dw.iter().map(|x| 2.0 * x).collect();
        assert!(
            step(&mut layer.clone(), microbatch(false)) == [y.clone(), dx, doubled],
            "{recipe:?}"
        );
        assert_ne!(step(&mut layer.clone(), microbatch(true))[0], y);
        assert_ne!(step(&mut layer.clone(), Pass::fp8(recipe.clone()))[0], y);
        // What another recipe has kept is not taken for this one's.
        let other = with(|recipe: &mut MXFP8BlockScaling| recipe.enable_2d_quantization = true);
        assert_eq!(
            step(&mut layer.clone(), Pass::fp8(other).is_first_microbatch(false))[0],
            step(&mut layer, Pass::fp8(other))[0]
        );
    }
}
