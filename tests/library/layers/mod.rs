//! Layers, recipes and the optimizer, through their public interface.

mod bad_input;
mod delayed;
mod distributed;
mod dropout;
mod gradients;
mod model;
mod optimizer;
mod pytorch;
mod recipes;
mod tape;
mod zeros;

use std::collections::BTreeMap;

use samebits::nn::{Generator, LayerOptions, Linear, State};
use samebits::recipe::{
    DelayedScaling, Direction, Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe,
};
use samebits::{DType, Device, Tensor};
use samebits_conformance::data::{Data, floats};
use samebits_core::Random;
use samebits_engine::file::HostTensor;

use crate::common;

fn bell(device: &Device, seed: u64, dtype: DType, shape: &[usize]) -> Tensor {
    floats(&mut Random::new(seed), Data::Bell, dtype, shape).upload(device).unwrap()
}

fn doubles(tensor: &Tensor) -> Vec<f64> {
    common::doubles(&pollster::block_on(HostTensor::read(tensor)).unwrap())
}

fn with<T: Default>(change: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    change(&mut value);
    value
}

fn every_recipe() -> [Recipe; 4] {
    [
        DelayedScaling::default().into(),
        Float8CurrentScaling::default().into(),
        MXFP8BlockScaling::default().into(),
        Float8BlockScaling::default().into(),
    ]
}

fn linear(device: &Device, inputs: usize, outputs: usize) -> Linear {
    Linear::new(device, inputs, outputs, &LayerOptions::default(), &mut Generator::new(7)).unwrap()
}

fn update(layer: &mut Linear, recipe: &Recipe) {
    for &direction in Direction::ALL {
        layer.state().update_scales(recipe, direction).unwrap();
    }
}

fn digests(state: State<'_>) -> BTreeMap<String, String> {
    state
        .tensors()
        .unwrap()
        .into_iter()
        .map(|(name, tensor)| (name, tensor.digest().unwrap()))
        .collect()
}

fn gradient_of(state: State<'_>, name: &str) -> Tensor {
    state
        .parameters()
        .into_iter()
        .find(|(found, _)| found == name)
        .unwrap()
        .1
        .gradient()
        .unwrap()
        .clone()
}

/// The distance in the 2-norm, over that of `expected` or else over `least`.
fn error(found: &[f64], expected: &[f64], least: f64) -> f64 {
    assert_eq!(found.len(), expected.len());
    let distance: f64 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    distance.sqrt() / expected.iter().map(|x| x * x).sum::<f64>().sqrt().max(least)
}
