//! Delayed scaling by hand: quantize with the last step's scale while recording this step's amax.
//!
//! `cargo run --release --example delayed_scaling`

use samebits::{Block, DType, Device, Format, Result, dequantize, quantize_with};

fn main() -> Result<()> {
    let (device, format) = (Device::from_env()?, Format::E4m3);
    let sizes = [0.01f32, 0.01, 0.04, 0.04];
    // The first step has no earlier one, so it takes its own amax.
    let mut multiplier = format.max_value() / sizes[0];
    for size in sizes {
        let x = device.tensor(&[size, -size / 3.0, size / 7.0], &[3])?;
        let mut amax = device.zeros(DType::F32, &[])?;
        let given = device.tensor(&[multiplier], &[])?;
        let quantized = quantize_with(&x, format, Block::Tensor, &given, Some(&mut amax))?;

        // The third step clips: its scale was chosen before the values grew.
        let restored = dequantize(&quantized, DType::F32)?.to_vec::<f32>()?;
        println!("multiplier {multiplier:7.0}: {:.5?} became {restored:.5?}", x.to_vec::<f32>()?);
        multiplier = format.max_value() / amax.to_vec::<f32>()?[0];
    }
    Ok(())
}
