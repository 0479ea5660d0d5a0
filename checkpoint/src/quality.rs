//! What each scheme would cost each tensor.

use samebits_core::{DType, Result, Tiling};
use samebits_engine::{Device, Scheme, convert, dequantize, math};

use super::layout::stored_scale_dtype;
use super::recode::BandQuantizer;
use super::work::{Watcher, report};
use super::{Kind, Source, Weight};

/// E4M3's largest magnitude.
const LARGEST_CODE: u8 = 0x7E;
/// A block's largest value misses its own code by the rounding of its scale, which is not clipping.
const ROUNDING: f32 = 1.0 + 4.0 * f32::EPSILON;

/// One scheme's effect on some tensors.
#[derive(Debug, Clone, Copy, Default)]
pub struct Loss {
    elements: usize,
    signal: f64,
    noise: f64,
    lost: usize,
    clipped: usize,
    /// The size of their codes and scales.
    pub bytes: usize,
}

impl Loss {
    /// Signal over noise in decibels, for the finite elements. It is infinite where nothing is lost.
    pub fn snr(&self) -> f64 {
        match self.noise {
            0.0 => f64::INFINITY,
            f64::INFINITY => f64::NEG_INFINITY,
            noise => 10.0 * math::ln(self.signal / noise) / std::f64::consts::LN_10,
        }
    }

    /// The share of all elements that become zero.
    pub fn underflow(&self) -> f64 {
        self.lost as f64 / self.elements as f64
    }

    /// The share that lie beyond the largest code.
    pub fn clip(&self) -> f64 {
        self.clipped as f64 / self.elements as f64
    }

    /// Its effect on both sets of tensors.
    pub fn and(self, other: Self) -> Self {
        Self {
            elements: self.elements + other.elements,
            signal: self.signal + other.signal,
            noise: self.noise + other.noise,
            lost: self.lost + other.lost,
            clipped: self.clipped + other.clipped,
            bytes: self.bytes + other.bytes,
        }
    }
}

/// A tensor under each scheme.
#[derive(Debug, Clone)]
pub struct Quality<'a> {
    /// The tensor.
    pub weight: &'a Weight,
    /// Its NaNs.
    pub nans: usize,
    /// Its infinities.
    pub infinities: usize,
    /// In the order of the schemes.
    pub losses: Vec<Loss>,
}

/// Over the finite terms, in a fixed order.
fn sum_of_squares(x: &[f32], less: impl Fn(usize) -> f32) -> f64 {
    let mut lanes = [0.0; 8];
    for (chunk, values) in x.chunks(lanes.len()).enumerate() {
        for (lane, (sum, &x)) in lanes.iter_mut().zip(values).enumerate() {
            let term = f64::from(x) - f64::from(less(8 * chunk + lane));
            *sum += if x.is_finite() { term * term } else { 0.0 };
        }
    }
    lanes.iter().sum()
}

fn measure_one<'a>(
    source: &Source,
    weight: &'a Weight,
    schemes: &[Scheme],
    device: &Device,
    watcher: Watcher<'_>,
) -> Result<Quality<'a>> {
    let _open = source.keep_open(weight)?;
    let quantizers = schemes
        .iter()
        .map(|&scheme| BandQuantizer::new(source, weight, scheme, device))
        .collect::<Result<Vec<_>>>()?;
    let losses = vec![Loss::default(); schemes.len()];
    let mut quality = Quality { weight, nans: 0, infinities: 0, losses };
    for rows in weight.bands() {
        let band = source.values(weight, rows.clone(), DType::F32, device)?;
        let x = convert(&band, DType::F32)?.to_vec::<f32>()?;
        quality.nans += x.iter().filter(|x| x.is_nan()).count();
        quality.infinities += x.iter().filter(|x| x.is_infinite()).count();
        let signal = sum_of_squares(&x, |_| 0.0);
        for (quantizer, loss) in quantizers.iter().zip(&mut quality.losses) {
            let quantized = quantizer.quantize(&band)?;
            let (y, codes) = (
                dequantize(&quantized, DType::F32)?.to_vec::<f32>()?,
                quantized.codes().to_bytes()?,
            );
            let noise = sum_of_squares(&x, |index| y[index]);
            let lost = x.iter().zip(&y).filter(|&(&x, &y)| (x != 0.0) & (y == 0.0)).count();
            let is_clipped = |((x, y), code): &((&f32, &f32), u8)| {
                (code & 0x7F == LARGEST_CODE) & (x.is_infinite() | (x.abs() > y.abs() * ROUNDING))
            };
            let clipped = x.iter().zip(&y).zip(codes).filter(is_clipped).count();
            *loss =
                loss.and(Loss { elements: x.len(), signal, noise, lost, clipped, bytes: x.len() });
        }
        report(watcher, weight.bytes_in(&rows))?;
    }
    let [rows, cols] = weight.matrix();
    for (scheme, loss) in schemes.iter().zip(&mut quality.losses) {
        let [down, across] = Tiling::new(scheme.block, rows, cols)?.grid();
        loss.bytes += down * across * stored_scale_dtype(scheme).size();
    }
    Ok(quality)
}

/// Every tensor of floats: those with a NaN or an infinity first, then the linear weights, and each
/// of those by its worst scheme.
pub fn measure<'a>(
    source: &'a Source,
    schemes: &[Scheme],
    device: &Device,
    watcher: Watcher<'_>,
) -> Result<Vec<Quality<'a>>> {
    let weights: Vec<_> =
        source.weights.iter().filter(|weight| weight.has_values() && weight.bytes() > 0).collect();
    let mut all = source
        .for_each(&weights, |weight| measure_one(source, weight, schemes, device, watcher))?;
    let worst =
        |quality: &Quality<'_>| quality.losses.iter().map(Loss::snr).fold(f64::INFINITY, f64::min);
    let rank = |quality: &Quality<'_>| {
        (quality.nans + quality.infinities == 0, quality.weight.kind != Kind::Linear)
    };
    all.sort_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| worst(a).total_cmp(&worst(b))));
    Ok(all)
}
