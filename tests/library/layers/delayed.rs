//! Delayed scaling, beside a plain model of its rules.

use samebits::nn::{AdamW, Linear, Pass};
use samebits::recipe::*;
use samebits::{Block, DType, Error, Format, GemmOptions, Tensor, gemm, quantize_with};

use super::{bell, digests, doubles, error, every_recipe, gradient_of, linear, update, with};
use crate::common::{cpu, every_backend};

fn tensor(layer: &mut Linear, name: &str) -> Vec<f32> {
    layer.state().tensors().unwrap()[name].to_vec().unwrap()
}

fn column(layer: &mut Linear, name: &str, slots: usize, slot: usize) -> Vec<f32> {
    tensor(layer, name).into_iter().skip(slot).step_by(slots).collect()
}

/// Both passes on values whose amax is `amax`, and both updates.
fn step(
    layer: &mut Linear,
    like: &Tensor,
    recipe: &DelayedScaling,
    amax: f32,
) -> samebits::Result<()> {
    let x = like.device().tensor(&[0.25 * amax, -amax, f32::NAN], &[3])?;
    let (_, saved) = layer.forward(&x, &mut Pass::fp8(recipe.clone()))?;
    layer.backward(&saved, &x)?;
    Direction::ALL
        .iter()
        .try_for_each(|&direction| layer.state().update_scales(&recipe.clone().into(), direction))
}

#[test]
fn scales_and_histories_follow_the_rules_on_every_backend() {
    let amaxes = [3.0, 7.0, 0.0, 2.0, f32::INFINITY, 1.0, 0.5, 0.25, 1e-40, 0.0, 0.125, 9.0];
    for device in every_backend() {
        for (length, margin, most_recent) in
            [(4, 0, false), (4, 2, true), (1, 0, false), (2, -1, false)]
        {
            let recipe = with(|recipe: &mut DelayedScaling| {
                (recipe.amax_history_len, recipe.margin) = (length, margin.into());
                recipe.amax_compute_algo =
                    if most_recent { AmaxAlgorithm::MostRecent } else { AmaxAlgorithm::Max };
            });
            let (mut layer, like) = (linear(&device, 3, 3), device.zeros(DType::F32, &[]).unwrap());
            let (mut history, mut scales) = (vec![0.0; length], [1.0f32; 2]);
            for amax in amaxes {
                step(&mut layer, &like, &recipe, amax).unwrap();
                if amax != 0.0 && amax.is_finite() {
                    history[0] = amax;
                    let chosen = if most_recent {
                        amax
                    } else {
                        history.iter().copied().fold(0.0, f32::max)
                    };
                    history.rotate_left(1);
                    history[0] = 0.0;
                    scales = [448.0, 57344.0]
                        .map(|max: f32| (max * 2f32.powi(-margin) / chosen).min(f32::MAX));
                }
                assert_eq!(
                    [tensor(&mut layer, "scale_fwd")[0], tensor(&mut layer, "scale_bwd")[0]],
                    scales,
                    "{recipe:?}, at {amax}"
                );
                assert_eq!(column(&mut layer, "amax_history_fwd", 3, 0), history);
                assert_eq!(column(&mut layer, "amax_history_bwd", 2, 0), history);
            }
        }
    }
}

fn amax_of(tensor: &Tensor) -> f32 {
    doubles(tensor).iter().fold(0.0, |amax, x| x.abs().max(amax)) as f32
}

/// Checks that a pass on `x` multiplies it by `multiplier`, and the weight by `room` over its amax.
#[track_caller]
fn assert_scaled(layer: &mut Linear, x: &Tensor, mut pass: Pass<'_>, [multiplier, room]: [f32; 2]) {
    let weight = layer.state().tensors().unwrap()["weight"].clone();
    let [a, b] = [(x, multiplier), (&weight, room / amax_of(&weight))].map(|(tensor, scale)| {
        let scale = x.device().tensor(&[scale], &[]).unwrap();
        quantize_with(tensor, Format::E4m3, Block::Tensor, &scale, None).unwrap()
    });
    let (y, _) = layer.forward(x, &mut pass).unwrap();
    assert_eq!(y.digest(), gemm(&a, &b, &GemmOptions::default()).unwrap().digest());
}

fn times(x: &Tensor, factor: f32) -> Tensor {
    let values = Vec::from_iter(x.to_vec::<f32>().unwrap().iter().map(|value| value * factor));
    x.device().tensor(&values, x.shape()).unwrap()
}

#[test]
fn a_pass_takes_its_own_amax_and_then_the_scale_of_the_last_update_on_every_backend() {
    for device in every_backend() {
        for (length, margin, room) in [(1024, 0.0, 448.0), (1, 0.0, 448.0), (2, 3.0, 56.0)] {
            let recipe = Recipe::from(with(|recipe: &mut DelayedScaling| {
                (recipe.amax_history_len, recipe.margin) = (length, margin);
            }));
            let (mut layer, x) = (linear(&device, 40, 9), bell(&device, 1, DType::F32, &[6, 40]));
            let (small, pass) = (times(&x, 0.3), || Pass::fp8(recipe.clone()));
            // Only an update gives it a history.
            for x in [&x, &small] {
                assert_scaled(&mut layer, x, pass(), [room / amax_of(x), room]);
            }
            update(&mut layer, &recipe);
            for pass in [pass(), pass().inference()] {
                assert_scaled(&mut layer, &small, pass, [room / amax_of(&x), room]);
            }
        }
    }
}

#[test]
fn a_first_pass_is_close_to_f32_at_any_size_under_every_recipe() {
    let device = cpu();
    let [x, dy] = [1, 2].map(|seed| bell(&device, seed, DType::F32, &[16, 64]));
    for (input_size, gradient_size) in [(1e-4, 1.0), (3000.0, 1e-6), (1.0, 1e9)] {
        let results = |mut pass: Pass<'_>| {
            let mut layer = linear(&device, 64, 64);
            let (y, saved) = layer.forward(&times(&x, input_size), &mut pass).unwrap();
            let dx = layer.backward(&saved, &times(&dy, gradient_size)).unwrap();
            [y, dx, gradient_of(layer.state(), "weight")].map(|tensor| doubles(&tensor))
        };
        let exact = results(Pass::default());
        for recipe in every_recipe() {
            for (found, exact) in results(Pass::fp8(recipe.clone())).iter().zip(&exact) {
                assert!(error(found, exact, 0.0) < 0.08, "{input_size} under {recipe:?}");
            }
        }
    }
}

#[test]
fn inference_records_nothing_unless_it_calibrates() {
    let (device, recipe) = (cpu(), DelayedScaling::default());
    let (mut layer, x) = (linear(&device, 3, 3), bell(&device, 1, DType::F32, &[6, 3]));
    for _ in 0..2 {
        let before = digests(layer.state());
        layer.forward(&x, &mut Pass::fp8(recipe.clone()).inference()).unwrap();
        update(&mut layer, &recipe.clone().into());
        assert_eq!(digests(layer.state()), before);
        step(&mut layer, &x, &recipe, 0.01).unwrap();
    }
    layer.forward(&x, &mut Pass::calibrating(recipe.clone()).inference()).unwrap();
    update(&mut layer, &recipe.clone().into());
    let pass = Pass::fp8(recipe).inference();
    assert_scaled(&mut layer, &times(&x, 0.3), pass, [448.0 / amax_of(&x), 448.0]);
}

#[test]
fn a_step_that_leaves_out_an_update_fails_the_next() {
    let x = bell(&cpu(), 1, DType::F32, &[6, 3]);
    for recipe in every_recipe() {
        for (done, left_out) in
            [(Direction::Forward, Direction::Backward), (Direction::Backward, Direction::Forward)]
        {
            let (mut layer, pass) = (linear(x.device(), 3, 3), || Pass::fp8(recipe.clone()));
            // Microbatches need no update between them.
            for _ in 0..2 {
                let (y, saved) = layer.forward(&x, &mut pass()).unwrap();
                layer.backward(&saved, &y).unwrap();
            }
            layer.state().update_scales(&recipe, done).unwrap();
            AdamW::default().step(layer.state()).unwrap();
            layer.forward(&x, &mut pass().inference()).unwrap();
            let refusal = layer.forward(&x, &mut pass()).err().map(|error| error.to_string());
            assert_eq!(refusal.is_some(), matches!(recipe, Recipe::Delayed(_)));
            assert!(refusal.iter().all(|it| it.contains(&format!("update its {left_out} scales"))));
            // It may also follow the optimizer.
            layer.state().update_scales(&recipe, left_out).unwrap();
            layer.forward(&x, &mut pass()).unwrap();
        }
    }
}

#[test]
fn weights_that_are_loaded_without_scales_reset_them() {
    let (device, recipe) = (cpu(), DelayedScaling::default());
    let (mut layer, x) = (linear(&device, 3, 3), bell(&device, 1, DType::F32, &[6, 3]));
    let mut plain = layer.state().tensors().unwrap();
    plain.insert("weight".into(), times(&plain["weight"], 10.0));
    step(&mut layer, &x, &recipe, 0.01).unwrap();
    layer.state().load(plain).unwrap();
    assert_scaled(&mut layer, &x, Pass::fp8(recipe), [448.0 / amax_of(&x), 448.0]);
}

#[test]
fn a_history_in_which_arithmetic_1_left_an_infinity_recovers_on_every_backend() {
    let recipe = with(|recipe: &mut DelayedScaling| recipe.amax_history_len = 4);
    for device in every_backend() {
        let (mut layer, x) = (linear(&device, 3, 3), bell(&device, 1, DType::F32, &[6, 3]));
        let (mut tensors, mut history) = (layer.state().tensors().unwrap(), [0.0; 12]);
        // The scale has stayed at 1, whatever came after the infinity.
        (history[6], history[9]) = (f32::INFINITY, 0.01);
        tensors.insert("amax_history_fwd".into(), device.tensor(&history, &[4, 3]).unwrap());
        tensors.insert("scale_fwd".into(), device.tensor(&[1f32; 3], &[3]).unwrap());
        layer.state().load(tensors).unwrap();
        let amax = amax_of(&x);
        assert_scaled(&mut layer, &x, Pass::fp8(recipe.clone()), [448.0 / amax, 448.0]);
        update(&mut layer, &recipe.clone().into());
        assert_eq!(column(&mut layer, "amax_history_fwd", 3, 0), [0.0, 0.0, 0.01, amax]);
        assert_eq!(tensor(&mut layer, "scale_fwd")[0], 448.0 / amax);
    }
}

#[test]
fn a_reduced_amax_that_is_not_finite_is_left_out() {
    let (device, recipe) = (cpu(), Recipe::from(DelayedScaling::default()));
    let mut layer = linear(&device, 3, 3);
    let reduced = device.tensor(&[f32::INFINITY, 2.0, f32::NAN], &[3]).unwrap();
    layer.state().update_scales_with(&recipe, Direction::Forward, &reduced).unwrap();
    assert_eq!(tensor(&mut layer, "amax_history_fwd").iter().sum::<f32>(), 2.0);
    assert_eq!(tensor(&mut layer, "scale_fwd"), [1.0, 224.0, 1.0]);
}

#[test]
fn calibration_records_what_fp8_would_and_computes_in_high_precision() {
    let (device, recipe) = (cpu(), DelayedScaling::default());
    let [mut calibrated, mut quantized, mut plain] = [(); 3].map(|()| linear(&device, 40, 9));
    for seed in 0..3 {
        let x = bell(&device, seed, DType::F32, &[6, 40]);
        let (y, _) = calibrated.forward(&x, &mut Pass::calibrating(recipe.clone())).unwrap();
        assert_eq!(y.digest(), plain.forward(&x, &mut Pass::default()).unwrap().0.digest());
        quantized.forward(&x, &mut Pass::fp8(recipe.clone())).unwrap();
    }
    assert_eq!(digests(calibrated.state()), digests(quantized.state()));
    assert!(
        tensor(&mut calibrated, "amax_history_fwd")[0] > 2.0
            && tensor(&mut calibrated, "scale_fwd") == [1.0; 3]
    );
    assert_eq!(digests(plain.state()).len(), 2);
}

#[test]
fn custom_functions_decide_and_unused_steps_roll_under_them() {
    let like = cpu().zeros(DType::F32, &[]).unwrap();
    let column_sums = |history: &Tensor| {
        let (values, slots) = (history.to_vec::<f32>()?, history.shape()[1]);
        let sums: Vec<f32> =
            (0..slots).map(|slot| values.iter().skip(slot).step_by(slots).sum()).collect();
        history.device().tensor(&sums, &[slots])
    };
    let mut recipe = with(|recipe: &mut DelayedScaling| {
        (recipe.amax_history_len, recipe.margin, recipe.amax_compute_algo) =
            (4, 1.0, AmaxAlgorithm::custom(column_sums));
    });
    let mut layer = linear(like.device(), 3, 3);
    [3.0, 0.0, 4.0].into_iter().for_each(|amax| step(&mut layer, &like, &recipe, amax).unwrap());
    assert_eq!(column(&mut layer, "amax_history_fwd", 3, 0), [0.0, 3.0, 0.0, 4.0]);
    assert_eq!(tensor(&mut layer, "scale_fwd")[0], 448.0 / 7.0 / 2.0);

    recipe.amax_compute_algo = AmaxAlgorithm::Max;
    recipe.scaling_factor_compute_algo = Some(ScaleFunction::new(|amax, old, max, recipe| {
        let pairs = amax.to_vec::<f32>()?.into_iter().zip(old.to_vec::<f32>()?);
        amax.device().tensor(
            &pairs.map(|(amax, old)| amax + old + max + recipe.margin as f32).collect::<Vec<_>>(),
            old.shape(),
        )
    }));
    step(&mut layer, &like, &recipe, 1.0).unwrap();
    assert_eq!(tensor(&mut layer, "scale_fwd")[0], 4.0 + 32.0 + 448.0 + 1.0);

    let before = digests(layer.state());
    recipe.amax_compute_algo = AmaxAlgorithm::custom(|history| Ok(history.clone()));
    let error = layer.state().update_scales(&recipe.into(), Direction::Forward).unwrap_err();
    assert!(
        matches!(&error, Error::Shape(text) if text.contains("amax function's result is [4, 3]; expected [3]")),
        "{error}"
    );
    assert_eq!(digests(layer.state()), before);
}

#[test]
fn a_history_of_another_length_keeps_its_latest_entries() {
    let like = cpu().zeros(DType::F32, &[]).unwrap();
    let mut layer = linear(like.device(), 3, 3);
    for (length, amax) in [(5, 1.0), (5, 2.0), (5, 3.0), (3, 4.0), (6, 5.0)] {
        step(
            &mut layer,
            &like,
            &with(|recipe: &mut DelayedScaling| recipe.amax_history_len = length),
            amax,
        )
        .unwrap();
    }
    assert_eq!(column(&mut layer, "amax_history_fwd", 3, 0), [0.0, 0.0, 0.0, 3.0, 4.0, 5.0]);
}

#[test]
fn a_margin_need_not_be_whole() {
    let like = cpu().zeros(DType::F32, &[]).unwrap();
    let mut layer = linear(like.device(), 3, 3);
    step(&mut layer, &like, &with(|recipe: &mut DelayedScaling| recipe.margin = -1.5), 448.0)
        .unwrap();
    assert!((tensor(&mut layer, "scale_fwd")[0] - 8f32.sqrt()).abs() < 1e-6);
}
