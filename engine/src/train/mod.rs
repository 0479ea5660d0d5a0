//! A small byte-level transformer, trained on a text. A run depends on its settings and its text alone.

mod config;
mod corpus;
mod model;
mod saved;
mod text;

use pollster::block_on;
use samebits_core::Result;

pub use self::config::{Config, RecipeName};
use self::model::{Model, VOCABULARY};
pub use self::saved::SavedRun;
pub use self::text::Text;
use crate::debug::Session;
use crate::nn::generator::bits;
use crate::nn::{AdamW, Generator, Pass};
use crate::recipe::{Direction, Recipe};
use crate::{DType, Device, LossOptions, Tensor, convert, cross_entropy, math};

/// The learning rate rises for so many steps.
const WARMUP_STEPS: f64 = 20.0;
/// From here it falls as one over the root of the step, so that no schedule needs the run's length.
const DECAY_FROM: f64 = 100.0;
const MAX_GRADIENT_NORM: f32 = 1.0;
const TEMPERATURE: f64 = 0.7;

/// A run, between two steps.
pub struct Trainer {
    config: Config,
    text: Text,
    device: Device,
    recipe: Option<Recipe>,
    model: Model,
    optimizer: AdamW,
    /// Draws the initial weights, and then each step's batch and dropout masks.
    generator: Generator,
    steps: u64,
    session: Option<Session>,
}

impl Trainer {
    /// A run that has taken no step.
    pub fn new(device: &Device, config: Config, text: Text) -> Result<Self> {
        text.ensure_long_enough(config.sequence)?;
        let (mut generator, mut optimizer) = (Generator::new(config.seed), AdamW::default());
        optimizer.betas = [0.9, 0.99];
        let (model, recipe) = (Model::new(device, &config, &mut generator)?, config.recipe());
        Ok(Self {
            config,
            text,
            device: device.clone(),
            recipe,
            model,
            optimizer,
            generator,
            steps: 0,
            session: None,
        })
    }

    /// The steps taken so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// One line that holds all that the run depends on.
    pub fn name_of_run(&self) -> String {
        format!("{} {:?}", self.text.digest, self.config.settings())
    }

    /// Runs all further passes under `session`, and steps it.
    pub fn debug(&mut self, session: Session) {
        self.session = Some(session);
    }

    fn pass<'a>(&self, is_training: bool) -> Pass<'a> {
        let pass =
            self.recipe.clone().map_or(Pass::high_precision(self.config.accumulate), Pass::fp8);
        let pass = if is_training { pass } else { pass.inference() };
        match &self.session {
            Some(session) if is_training => pass.debug(session),
            Some(session) => pass.debug(&session.without_logging()),
            None => pass,
        }
    }

    /// Queues one step, and gives its loss. Nothing is read from the device but what a session logs.
    pub fn step(&mut self) -> Result<Tensor> {
        let loss = self.step_without_logs()?;
        self.write_logs().map(|()| loss)
    }

    /// The end of a step. If it fails, the run is still whole.
    pub fn write_logs(&self) -> Result<()> {
        self.session.iter().try_for_each(Session::step)
    }

    /// All of a step but that.
    pub fn step_without_logs(&mut self) -> Result<Tensor> {
        let Config { sequence, batch, learning_rate, .. } = self.config;
        let windows = self.text.training_batch(self.generator.draw(), [sequence, batch])?;
        let mut pass = self.pass(true).dropout(&mut self.generator);
        let (logits, saved) = self.model.forward(&windows.inputs, [sequence, batch], &mut pass)?;
        let loss = cross_entropy(
            &logits,
            &self.device.tensor(&windows.targets, &[sequence, batch])?,
            &LossOptions::default(),
        )?;
        self.model.backward(saved, &loss.gradient(None)?)?;

        self.steps += 1;
        let (mut state, step) = (self.model.state(), self.steps as f64);
        if let Some(recipe) = &self.recipe {
            Direction::ALL
                .iter()
                .try_for_each(|&direction| state.update_scales(recipe, direction))?;
        }
        state.clip_gradients(MAX_GRADIENT_NORM)?;
        self.optimizer.learning_rate =
            learning_rate * (step / WARMUP_STEPS).min((DECAY_FROM / step).sqrt()).min(1.0);
        self.optimizer.step(state)?;
        Ok(loss.loss().clone())
    }

    /// The mean loss on text that training never sees. The run is left as it is.
    pub fn held_out_loss(&self) -> Result<f32> {
        let (mut model, mut total, mut count) = (self.model.clone(), 0.0, 0);
        for windows in self.text.held_out_batches([self.config.sequence, self.config.batch])? {
            let (logits, _) =
                model.forward(&windows.inputs, windows.shape, &mut self.pass(false))?;
            let loss = cross_entropy(
                &logits,
                &self.device.tensor(&windows.targets, &windows.shape)?,
                &LossOptions::default(),
            )?;
            total +=
                f64::from(block_on(loss.loss().read_as::<f32>())?[0]) * windows.shape[1] as f64;
            count += windows.shape[1];
        }
        Ok((total / count as f64) as f32)
    }

    /// So many bytes that the model writes after the start of the held-out text.
    pub fn sample(&self, len: usize) -> Result<Vec<u8>> {
        let (mut model, key) =
            (self.model.clone(), Generator::resume(self.config.seed, u64::MAX).draw());
        let mut bytes = self.text.prompt(self.config.sequence).to_vec();
        let prompt = bytes.len();
        for index in 0..len {
            let window = &bytes[bytes.len().saturating_sub(self.config.sequence)..];
            let tokens: Vec<u32> = window.iter().copied().map(u32::from).collect();
            let (logits, _) = model.forward(&tokens, [tokens.len(), 1], &mut self.pass(false))?;
            let last = logits.slice((tokens.len() - 1) * VOCABULARY, &[VOCABULARY])?;
            let uniform = (bits(key, index as u64) >> 11) as f64 / (1u64 << 53) as f64;
            bytes.push(choose(&convert(&last, DType::F32)?.to_vec()?, uniform));
        }
        Ok(bytes.split_off(prompt))
    }
}

/// The byte at which the cumulative probability passes `uniform`.
fn choose(logits: &[f32], uniform: f64) -> u8 {
    let largest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let weights = logits.iter().map(|&logit| math::exp((f64::from(logit) - largest) / TEMPERATURE));
    let mut left = uniform * weights.clone().sum::<f64>();
    let passed = weights.take_while(|weight| {
        left -= weight;
        left >= 0.0
    });
    passed.count().min(VOCABULARY - 1) as u8
}
