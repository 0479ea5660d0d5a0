//! The kernels of layers, and whole steps of `samebits train`.

use samebits_core::{DType, Result};
use samebits_engine::Device;
use samebits_engine::debug::SessionInternals;
use samebits_engine::debug::{Session, SessionOptions};
use samebits_engine::nn::{Activation, LayerOptions, Norm};
use samebits_engine::ops::layers::dropout::{Dropout, Key, dropout};
use samebits_engine::ops::layers::norm::bias_gradient;
use samebits_engine::ops::layers::softmax::softmax;
use samebits_engine::train::{Config, RecipeName, Text, Trainer};

use super::baselines;
use super::workloads::{Group, Job, bell};

pub(super) fn kernels(device: &Device, side: usize) -> Result<Group> {
    let host = bell(5, DType::F32, [side, side]);
    let (x, bytes) = (host.upload(device)?, host.bytes.len());
    let norm = Norm::new(device, side, &LayerOptions::default())?;
    let mask = Some(Dropout { probability: 0.1, key: Key::Host([0; 2]) });
    let [a, b, c, d, e] = [(); 5].map(|()| x.clone());
    let mut jobs = baselines::copy(&x, host.bytes)?;
    jobs.extend([
        Job::new("layernorm", move || norm.forward(&a)).moving(2 * bytes),
        Job::new("gelu", move || Activation::Gelu.apply(&b)).moving(2 * bytes),
        Job::new("softmax", move || softmax(&c, [1, 1, side, side], None, 1.0, DType::F32))
            .moving(2 * bytes),
        Job::new("dropout", move || dropout(&d, mask.as_ref(), None)).moving(2 * bytes),
        Job::new("bias gradient", move || bias_gradient(&e)).moving(bytes),
    ]);
    Ok(Group { shape: format!("{side}x{side} f32"), jobs })
}

fn trainer(device: &Device, size: usize, recipe: RecipeName) -> Result<(Trainer, String)> {
    let (hidden, batch) = ((size / 4).next_multiple_of(8), size.div_ceil(128));
    let settings = [
        ("recipe", recipe.to_string()),
        ("hidden", hidden.to_string()),
        ("batch", batch.to_string()),
    ];
    let config = Config::parse(&settings.map(|(name, value)| (name.into(), value)).into())?;
    Ok((
        Trainer::new(device, config, Text::generated())?,
        format!("hidden {hidden}, batch {batch}"),
    ))
}

/// A step under each recipe, beside one without FP8.
pub(super) fn steps(device: &Device, size: usize) -> Result<Group> {
    let mut group = Group { shape: String::new(), jobs: Vec::new() };
    for &recipe in RecipeName::ALL {
        let (mut trainer, shape) = trainer(device, size, recipe)?;
        group.jobs.push(Job::new(format!("training step, {recipe}"), move || trainer.step()));
        group.shape = shape;
    }
    Ok(group)
}

/// Steps that write real logs, beside one without a session.
pub(super) fn logged_steps(device: &Device, size: usize) -> Result<Group> {
    const PLAIN: &str = "LogTensorStats: {stats: [min, max, mean, std, l1_norm, l2_norm, cur_amax, dynamic_range, max_blockwise_dynamic_range]}";
    const FP8: &str =
        "LogFp8TensorStats: {stats: [underflows%, overflows%, mse, scale_inv_min, scale_inv_max]}";
    let section = |name: &str, pattern: &str, features: &str| {
        format!(
            "{name}: {{enabled: True, layers: {{layer_name_regex_pattern: {pattern}}}, transformer_engine: {{{features}}}}}\n"
        )
    };
    let configs = [
        ("other steps", section("a", ".", "LogTensorStats: {stats: [std], start_step: 1000000}")),
        (
            "all statistics",
            section("a", "layers", &format!("{PLAIN}, {FP8}")) + &section("b", "head", PLAIN),
        ),
    ];
    let (mut plain, shape) = trainer(device, size, RecipeName::Delayed)?;
    let mut jobs = vec![Job::new("training step, delayed", move || plain.step())];
    for (name, config) in configs {
        let (mut trainer, folder) =
            (trainer(device, size, RecipeName::Delayed)?.0, tempfile::tempdir()?);
        trainer.debug(Session::with_config(
            &config,
            &SessionOptions::default().log_dir(folder.path()),
        )?);
        jobs.push(Job::new(format!("logging {name}"), move || {
            let _lives_as_long_as_the_job = &folder;
            trainer.step()
        }));
    }
    Ok(Group { shape, jobs })
}
