//! Quantizes a tensor band by band, to the bits that quantizing it whole gives.

use samebits_core::{Block, DType, Result};
use samebits_engine::recipe::quantizer::factors;
use samebits_engine::{Device, Quantized, Scheme, Tensor, amax, quantize, quantize_with};

use super::{Source, Weight};

pub(super) struct BandQuantizer {
    scheme: Scheme,
    /// What one scale for the whole tensor is given as.
    factor: Option<Tensor>,
}

impl BandQuantizer {
    /// For one scale, it reads the tensor once.
    pub fn new(source: &Source, weight: &Weight, scheme: Scheme, device: &Device) -> Result<Self> {
        if scheme.block != Block::Tensor {
            return Ok(Self { scheme, factor: None });
        }
        let mut largest = 0f32;
        for rows in weight.bands() {
            largest = largest.max(
                amax(&source.values(weight, rows, DType::F32, device)?, Block::Tensor)?.to_vec()?
                    [0],
            );
        }
        Ok(Self {
            scheme,
            factor: Some(factors(&device.tensor(&[largest], &[1, 1])?, scheme, 0.0)?),
        })
    }

    pub fn quantize(&self, band: &Tensor) -> Result<Quantized> {
        match &self.factor {
            Some(factor) => quantize_with(band, self.scheme.format, Block::Tensor, factor, None),
            None => quantize(band, self.scheme),
        }
    }
}
