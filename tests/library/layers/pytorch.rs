//! The PyTorch layers are made of the same steps, in the same order.

use samebits::nn::{AttentionOptions, Generator, LayerOptions, Pass, Rotary, TransformerLayer};
use samebits::recipe::MXFP8BlockScaling;
use samebits::{Accumulate, DType, Tensor, convert};
use sha2::{Digest, Sha256};

use crate::common;

/// The first that PyTorch's generator gives after `manual_seed(0)`.
const SEED: u64 = 900_450_186_894_289_455;

/// python/tests/test_modules.py expects the same digest.
#[test]
fn a_layer_has_the_bits_of_the_pytorch_layer() -> samebits::Result<()> {
    let device = common::cpu();
    let pattern = |shape: &[usize]| {
        let values =
            (0..shape.iter().product()).map(|at: usize| (at * 37 % 61) as f32 / 64.0 - 0.5);
        convert(&device.tensor(&Vec::from_iter(values), shape)?, DType::Bf16)
    };
    let options = LayerOptions::default().num_gqa_groups(2).params_dtype(DType::Bf16);
    let mut layer = TransformerLayer::new(&device, 32, 40, 4, &options, &mut Generator::new(0))?;
    for (_, parameter) in layer.state().parameters() {
        parameter.set_value(pattern(parameter.value().shape())?)?;
    }
    let padding = device.tensor(&Vec::from_iter((0..280).map(|at| u8::from(at < 9))), &[2, 140])?;
    // With this base, PyTorch's f32 angles are exact.
    let rotary = Rotary::new(&device, 4, 140, 16.0)?;
    let options = AttentionOptions::default().window(90).padding(padding).rotary(rotary);
    let (x, mut generator) = (pattern(&[140, 2, 32])?, Generator::new(SEED));
    let pass = Pass::fp8(MXFP8BlockScaling::default().accumulate(Accumulate::Hopper));
    let (y, saved) = layer.forward(&x, &options, &mut pass.dropout(&mut generator))?;
    let results = Tensor::concatenate(&[y, layer.backward(&saved, &x)?], 0)?;
    let digest = Sha256::digest(results.to_bytes()?);
    assert_eq!(
        String::from_iter(digest[..8].iter().map(|byte| format!("{byte:02x}"))),
        "78c21a5bc57dff88"
    );
    Ok(())
}
