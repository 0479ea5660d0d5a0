//! The figures that we aim for on a GPU, beside what a device gives.

use samebits_core::{Accumulate, DType, Result};
use samebits_engine::Device;
use samebits_engine::nn::{
    AdamW, AttentionOptions, Generator, LayerOptions, Pass, TransformerLayer,
};
use samebits_engine::recipe::{DelayedScaling, Direction, Recipe};
use samebits_engine::train::{Config, RecipeName, Text, Trainer};
use serde::Serialize;

use super::workloads::{self, Group, bell};
use super::{Timing, family, measure};

#[derive(Serialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
pub(in crate::cli) struct Row {
    what: String,
    value: Option<f64>,
    #[serde(flatten)]
    bound: Bound,
    /// What can give a value that this device has not.
    needs: Option<&'static str>,
}

impl Row {
    fn new(what: impl Into<String>, bound: Bound, value: Result<f64, &'static str>) -> Self {
        Self { what: what.into(), value: value.ok(), bound, needs: value.err() }
    }

    pub fn is_met(&self) -> Option<bool> {
        self.value.map(|value| match self.bound {
            Bound::AtMost(most) => value <= most,
            Bound::AtLeast(least) => value >= least,
        })
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let aim = match self.bound {
            Bound::AtMost(most) => format!("at most {most}"),
            Bound::AtLeast(least) => format!("at least {least}"),
        };
        match self.value {
            Some(value) => write!(
                f,
                "{}: {}, and the aim is {aim}",
                self.what,
                (value * 100.0).round() / 100.0
            ),
            None => write!(
                f,
                "{}: not measured; it needs {}",
                self.what,
                self.needs.unwrap_or_default()
            ),
        }
    }
}

/// Those of a second step, since the first has trials and no history.
fn launches_of(device: &Device, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    step()?;
    let before = device.traffic().launches;
    step()?;
    Ok((device.traffic().launches - before) as f64)
}

fn layer_launches(device: &Device, size: usize) -> Result<f64> {
    let (mut generator, mut optimizer) = (Generator::new(0), AdamW::default());
    let (hidden, options) =
        ((size / 4).next_multiple_of(32), LayerOptions::default().params_dtype(DType::Bf16));
    let mut layer =
        TransformerLayer::new(device, hidden, 4 * hidden, hidden / 32, &options, &mut generator)?;
    let x =
        bell(6, DType::Bf16, [2 * hidden, hidden]).upload(device)?.reshape(&[hidden, 2, hidden])?;
    let profile = device.info().native_profile.unwrap_or(Accumulate::F32);
    let recipe = Recipe::from(DelayedScaling::default()).with_accumulate(profile);
    launches_of(device, || {
        let mut pass = Pass::fp8(recipe.clone()).dropout(&mut generator);
        let (y, saved) = layer.forward(&x, &AttentionOptions::default(), &mut pass)?;
        layer.backward(&saved, &y)?;
        Direction::ALL.iter().try_for_each(|&it| layer.state().update_scales(&recipe, it))?;
        optimizer.step(layer.state())
    })
}

fn training_dispatches(device: &Device) -> Result<f64> {
    let config = Config::parse(&[("recipe".into(), RecipeName::Mxfp8.to_string())].into())?;
    let mut trainer = Trainer::new(device, config, Text::generated())?;
    launches_of(device, || trainer.step().map(drop))
}

/// That of the job whose name contains `job`.
fn timing(mut group: Group, job: &str, device: &Device) -> Result<Option<Timing>> {
    let baseline = group.jobs[0].name.clone();
    group.jobs.retain(|each| each.name == baseline || each.name.contains(job));
    Ok(measure(group, device)?.pop())
}

#[cfg(feature = "cuda")]
fn beside_cublaslt(device: &Device, side: usize) -> Result<Option<f64>> {
    let Some(group) = super::cublaslt::group(device, side, false)? else { return Ok(None) };
    Ok(timing(group, "tensor", device)?.map(|it| it.speed_ratio))
}

#[cfg(not(feature = "cuda"))]
fn beside_cublaslt(_: &Device, _: usize) -> Result<Option<f64>> {
    Ok(None)
}

/// Those of the device's backend, if that is `cuda` or `wgpu`.
pub(in crate::cli) fn rows(device: &Device, size: usize) -> Result<Vec<Row>> {
    use Bound::{AtLeast, AtMost};
    if family(device) == "cuda" {
        let side = 2 * size;
        let quantizing =
            timing(workloads::scaling(device, DType::Bf16, side)?, "quantize 1x32", device)?;
        return Ok(vec![
            Row::new(
                "launches of a TransformerLayer's step",
                AtMost(60.0),
                Ok(layer_launches(device, size)?),
            ),
            Row::new(
                "bytes that a norm and its quantization read, in inputs",
                AtMost(1.1),
                Err("the emulator's log"),
            ),
            Row::new(
                format!("FP8 GEMM of {side}, of cuBLASLt's speed"),
                AtLeast(0.95),
                beside_cublaslt(device, side)?.ok_or("cuBLASLt, and tensor cores for FP8"),
            ),
            Row::new(
                "quantization in one pass, of a copy's bandwidth",
                AtLeast(0.85),
                quantizing.and_then(|it| it.bandwidth_ratio).ok_or("a copy to compare with"),
            ),
        ]);
    }
    let product = timing(workloads::products(device, size)?, "gemm tensor", device)?;
    let mut rows = vec![
        Row::new(
            "dispatches of an mxfp8 step of samebits train",
            AtMost(300.0),
            Ok(training_dispatches(device)?),
        ),
        Row::new(
            "FP8 GEMM, of a plain f32 shader's speed",
            AtLeast(0.9),
            product.map(|it| it.speed_ratio).ok_or("that shader"),
        ),
    ];
    for (kernel, most) in [("FP8", [1.3, 1.5]), ("f32", [1.3, 1.5]), ("hopper", [8.0, 11.0])] {
        rows.extend(["RDNA3", "M1"].into_iter().zip(most).map(|(chip, most)| {
            let what = format!("instructions a multiply-add, {kernel} GEMM on {chip}");
            Row::new(what, AtMost(most), Err("benches/shaders.py"))
        }));
    }
    Ok(rows)
}
