//! Seeded randomness that is the same on every machine.

use samebits_core::op::product;
use samebits_core::{DType, Result, host, threefry};

use crate::{Device, Tensor, convert, math};

/// A seed and a count of draws. Each draw is a key of its own, for a whole tensor or mask, so what one
/// draw gives does not depend on the sizes of those before it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Generator {
    seed: u64,
    draws: u64,
}

fn words(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// 64 uniform bits for each index under a key.
pub(crate) fn bits(key: [u32; 2], index: u64) -> u64 {
    let [low, high] = threefry(key, words(index));
    u64::from(high) << 32 | u64::from(low)
}

impl Generator {
    /// One that has not drawn yet.
    pub const fn new(seed: u64) -> Self {
        Self::resume(seed, 0)
    }

    /// One that goes on after so many draws.
    pub const fn resume(seed: u64, draws: u64) -> Self {
        Self { seed, draws }
    }

    /// Its seed.
    pub const fn seed(&self) -> u64 {
        self.seed
    }

    /// How often it has drawn.
    pub const fn draws(&self) -> u64 {
        self.draws
    }

    pub(crate) fn draw(&mut self) -> [u32; 2] {
        let key = threefry(words(self.seed), words(self.draws));
        self.draws = self.draws.wrapping_add(1);
        key
    }

    /// Normally distributed f32, bf16 or f16 values with mean 0. They are made on the host.
    pub fn normal(
        &mut self,
        device: &Device,
        dtype: DType,
        shape: &[usize],
        deviation: f64,
    ) -> Result<Tensor> {
        let (mut values, key) = (host::zeroed::<f32>(product(shape))?, self.draw());
        // Box and Muller's method, on one counter for each pair.
        for (index, pair) in values.chunks_mut(2).enumerate() {
            let [radial, angular] = threefry(key, words(index as u64))
                .map(|word| (f64::from(word) + 0.5) / (1u64 << 32) as f64);
            let radius = (-2.0 * math::ln(radial)).sqrt() * deviation;
            let (sin, cos) = math::sin_cos(angular * std::f64::consts::TAU);
            pair.iter_mut()
                .zip([cos, sin])
                .for_each(|(value, turn)| *value = (radius * turn) as f32);
        }
        convert(&device.tensor(&values, shape)?, dtype)
    }
}
