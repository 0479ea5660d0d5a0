//! AdamW and clipping, against f64.

use samebits::nn::{AdamW, Parameter, State};
use samebits::{DType, Device, Tensor, bf16};

use super::{bell, doubles, error, with};
use crate::common::{cpu, every_backend};

#[test]
fn adamw_follows_its_formula_through_a_save_and_a_load() {
    let device = cpu();
    let new = || {
        with(|adam: &mut AdamW| {
            (adam.betas, adam.eps, adam.weight_decay) = ([0.8, 0.95], 1e-3, 0.3)
        })
    };
    let (mut optimizer, mut parameter) =
        (new(), Parameter::new(bell(&device, 0, DType::F32, &[7, 11])).unwrap());
    let (mut weights, mut moments) = (doubles(parameter.value()), vec![[0.0; 2]; 77]);
    for step in 1..=40 {
        let (gradient, rate) =
            (bell(&device, step as u64, DType::F32, &[7, 11]), 0.1 / f64::from(step));
        parameter.set_gradient(Some(gradient.clone())).unwrap();
        optimizer.learning_rate = rate;
        // The second call finds no gradient, and changes nothing.
        (0..2).for_each(|_| optimizer.step(State::default().with("w", &mut parameter)).unwrap());
        for ((weight, [first, second]), g) in
            weights.iter_mut().zip(&mut moments).zip(doubles(&gradient))
        {
            (*first, *second) = (0.8 * *first + 0.2 * g, 0.95 * *second + 0.05 * g * g);
            let direction = *first
                / (1.0 - 0.8f64.powi(step))
                / ((*second / (1.0 - 0.95f64.powi(step))).sqrt() + 1e-3);
            *weight -= rate * (direction + 0.3 * *weight);
        }
        assert!(error(&doubles(parameter.value()), &weights, 0.0) < 1e-6, "step {step}");
        let saved = optimizer.tensors().unwrap();
        optimizer = new();
        optimizer.load(saved).unwrap();
    }
}

#[test]
fn a_bf16_parameter_keeps_steps_that_are_below_its_precision() {
    let device = cpu();
    let mut optimizer =
        with(|adam: &mut AdamW| (adam.learning_rate, adam.weight_decay) = (1e-4, 0.0));
    let mut parameter = Parameter::new(device.tensor(&[bf16::ONE], &[1]).unwrap()).unwrap();
    let mut step = |parameter: &mut Parameter| {
        parameter.set_gradient(Some(device.tensor(&[1f32], &[1]).unwrap())).unwrap();
        optimizer.step(State::default().with("w", parameter)).unwrap();
        parameter.value().to_vec::<bf16>().unwrap()[0]
    };
    assert_eq!(
        (0..200).map(|_| step(&mut parameter)).collect::<Vec<_>>()[199],
        bf16::from_f32(0.98)
    );
    // A value that the user sets is not overruled by the old master copy.
    parameter.set_value(device.tensor(&[bf16::from_f32(4.0)], &[1]).unwrap()).unwrap();
    assert_eq!(step(&mut parameter), bf16::from_f32(4.0));
}

#[test]
fn clipping_scales_all_gradients_by_their_joint_norm() {
    let device = cpu();
    for max_norm in [0.5, 1e4] {
        let gradients =
            [&[300, 41][..], &[5], &[], &[0, 3]].map(|shape| bell(&device, 3, DType::F32, shape));
        let mut parameters = gradients.clone().map(|gradient| Parameter::new(gradient).unwrap());
        parameters.iter_mut().zip(&gradients).for_each(|(parameter, gradient)| {
            parameter.set_gradient(Some(gradient.clone())).unwrap()
        });
        let mut state = parameters
            .iter_mut()
            .fold(State::default(), |state, parameter| state.with("", parameter));
        let (found, all) =
            (state.clip_gradients(max_norm).unwrap(), gradients.iter().flat_map(doubles));
        let norm = all.clone().map(|x| x * x).sum::<f64>().sqrt();
        assert!(error(&doubles(&found), &[norm], 0.0) < 2e-7);
        let clipped: Vec<_> = parameters
            .iter()
            .flat_map(|parameter| doubles(parameter.gradient().unwrap()))
            .collect();
        assert!(
            error(
                &clipped,
                &all.map(|x| x * (f64::from(max_norm) / norm).min(1.0)).collect::<Vec<_>>(),
                0.0
            ) < 2e-7
        );
    }
}

/// Every tensor after each of four steps, in which some parameters miss a step, get a new value, or are loaded.
fn mixed_run(device: &Device) -> Vec<String> {
    use DType::{Bf16, F32};
    let kinds: [(DType, &[usize]); 11] = [
        (F32, &[5, 8]),
        (F32, &[16]),
        (Bf16, &[3, 16]),
        (F32, &[7]),
        (F32, &[5, 8]),
        (F32, &[0, 8]),
        (F32, &[1, 16]),
        (Bf16, &[8]),
        (F32, &[70, 40]),
        (Bf16, &[3, 16]),
        (F32, &[5, 1, 8]),
    ];
    let mut parameters =
        kinds.map(|(dtype, shape)| Parameter::new(bell(device, 1, dtype, shape)).unwrap());
    let (mut optimizer, mut digests) = (AdamW::default(), Vec::new());
    for step in 0..4 {
        for (index, parameter) in parameters.iter_mut().enumerate() {
            let drawn = bell(device, (20 * step + index) as u64, F32, kinds[index].1);
            if (step, index) == (2, 9) {
                parameter.set_value(drawn.clone()).unwrap();
            }
            let is_missed = [(0, 4), (1, 1)].contains(&(step, index));
            parameter.set_gradient((!is_missed).then_some(drawn)).unwrap();
        }
        let mut state = state_of(&mut parameters);
        let mut tensors = vec![state.clip_gradients(1.0).unwrap()];
        optimizer.step(state).unwrap();
        tensors.extend(state_of(&mut parameters).tensors().unwrap().into_values());
        let saved = optimizer.tensors().unwrap();
        tensors.extend(saved.values().cloned());
        digests.extend(tensors.iter().map(|tensor| tensor.digest().unwrap()));
        if step == 1 {
            let copy = |(name, tensor): (_, Tensor)| (name, tensor.to_device(device).unwrap());
            optimizer.load(saved.into_iter().map(copy).collect()).unwrap();
        }
    }
    digests
}

fn state_of(parameters: &mut [Parameter]) -> State<'_> {
    let numbered = parameters.iter_mut().enumerate();
    numbered.fold(State::default(), |state, (index, it)| state.with(&index.to_string(), it))
}

#[test]
fn parameters_that_a_gpu_steps_together_get_the_bits_that_each_gets_alone() {
    let expected = mixed_run(&cpu());
    for device in every_backend() {
        assert_eq!(mixed_run(&device), expected, "{device:?}");
    }
}

#[test]
fn small_parameters_that_overflow_a_bucket_and_a_large_one_are_all_stepped() {
    let run = |device: &Device| {
        let rows = [512, 512, 512, 513, 512, 512, 512, 512, 512, 1, 512];
        let values = bell(device, 0, DType::F32, &[600, 512]);
        let mut parameters = Vec::from_iter(rows.into_iter().enumerate().map(|(index, rows)| {
            let mut parameter = Parameter::new(values.narrow(0, 0, rows).unwrap()).unwrap();
            parameter.set_gradient(values.narrow(0, index, rows).ok()).unwrap();
            parameter
        }));
        let mut state = state_of(&mut parameters);
        let norm = state.clip_gradients(1.0).unwrap();
        AdamW::default().step(state).unwrap();
        let tensors = parameters.iter().map(Parameter::value).chain([&norm]);
        Vec::from_iter(tensors.map(|tensor| tensor.to_bytes().unwrap()))
    };
    let expected = run(&cpu());
    for device in &every_backend()[2..] {
        assert!(run(device) == expected, "{device:?}");
    }
}
