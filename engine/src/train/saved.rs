//! A run as one safetensors file.

use std::collections::BTreeMap;
use std::path::Path;

use pollster::block_on;
use samebits_core::{DType, Error, Result, ensure};

use super::{Config, Text, Trainer};
use crate::digest::Digest;
use crate::file::{self, HostTensor, Metadata, STATE_FORMAT, TensorFile, Tensors};
use crate::nn::Generator;
use crate::recipe::Recipe;
use crate::{ARITHMETIC, Device};

const VERSION: &str = "1";
const ARITHMETIC_KEY: &str = "arithmetic";
const OPTIMIZER: &str = "optimizer.";
/// The keys that are not settings.
const KEYS: [&str; 5] = ["format", "version", "step", "draws", "text"];

/// All of a run's state, on the host.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedRun {
    metadata: Metadata,
    tensors: Tensors,
    /// It is no part of the digest, so a run that a new number leaves as it was keeps its digest.
    arithmetic: u32,
}

impl Trainer {
    /// The most that the state file takes, once steps have added moments, master weights and histories.
    pub fn most_state_bytes(&self) -> u64 {
        const F32: usize = size_of::<f32>();
        /// For the settings, or for all tensors that belong to one parameter.
        const HEADER_BYTES: usize = 2048;
        let history_bytes = match &self.recipe {
            // Three amaxes forward and two backward, and their scales.
            Some(Recipe::Delayed(recipe)) => 5 * (recipe.amax_history_len + 1) * F32,
            _ => 0,
        };
        let mut model = self.model.clone();
        let sizes = model.state().parameters().into_iter().map(|(_, parameter)| {
            let value = parameter.value();
            let narrow_bytes = if value.dtype() == DType::F32 { 0 } else { value.dtype().size() };
            let history_bytes = if value.shape().len() == 2 { history_bytes } else { 0 };
            value.len() as u64 * (3 * F32 + narrow_bytes) as u64
                + (history_bytes + HEADER_BYTES) as u64
        });
        sizes.sum::<u64>() + HEADER_BYTES as u64
    }

    /// Waits for the device, and copies the run from it.
    pub fn snapshot(&self) -> Result<SavedRun> {
        block_on(self.read_snapshot())
    }

    /// The same without blocking, which a browser forbids.
    pub async fn read_snapshot(&self) -> Result<SavedRun> {
        let moments = self
            .optimizer
            .tensors()?
            .into_iter()
            .map(|(name, tensor)| (format!("{OPTIMIZER}{name}"), tensor));
        let mut tensors = Tensors::new();
        let weights = self.model.clone().state().tensors()?;
        for (name, tensor) in weights.into_iter().chain(moments) {
            tensors.insert(name, HostTensor::read(&tensor).await?);
        }
        let values = [
            STATE_FORMAT.into(),
            VERSION.into(),
            self.steps.to_string(),
            self.generator.draws().to_string(),
            self.text.digest.clone(),
        ];
        let mut metadata = self.config.settings();
        metadata.extend(KEYS.map(String::from).into_iter().zip(values));
        Ok(SavedRun { metadata, tensors, arithmetic: ARITHMETIC })
    }
}

impl SavedRun {
    /// SHA-256 over the settings, the counters, and every tensor with its name.
    pub fn digest(&self) -> String {
        let mut digest = Digest::default();
        let texts =
            self.metadata.iter().flat_map(|(key, value)| [key, value]).chain(self.tensors.keys());
        texts.for_each(|text| digest.add(DType::U8, &[text.len()], text.as_bytes()));
        self.tensors
            .values()
            .for_each(|tensor| digest.add(tensor.dtype, &tensor.shape, &tensor.bytes));
        digest.hex()
    }

    /// The [`ARITHMETIC`] of the release that saved it.
    pub fn arithmetic(&self) -> u32 {
        self.arithmetic
    }

    /// The same from a file's metadata, if that is of a state and has a number or none.
    pub fn arithmetic_in(metadata: &Metadata) -> Option<u32> {
        metadata.get("format").filter(|format| *format == STATE_FORMAT)?;
        metadata.get(ARITHMETIC_KEY).map_or(Some(1), |number| number.parse().ok())
    }

    /// What the state in `path` records of itself, going by its header alone.
    pub fn step_and_digest_in(path: &Path) -> Option<[String; 2]> {
        let mut metadata = TensorFile::open(path).ok()?.metadata;
        let is_state = metadata.get("format")? == STATE_FORMAT;
        is_state.then(|| ["step", "digest"].map(|key| metadata.remove(key).unwrap_or_default()))
    }

    /// Writes the file, which appears whole or not at all. A run that has diverged replaces nothing.
    pub fn save(&self, path: &Path) -> Result<()> {
        // A 16-bit weight has an f32 master, and an amax of arithmetic 1 may be infinite.
        let floats = self
            .tensors
            .iter()
            .filter(|(name, tensor)| tensor.dtype == DType::F32 && !name.contains("amax_history"));
        for (name, tensor) in floats {
            let is_finite = tensor
                .bytes
                .as_chunks()
                .0
                .iter()
                .all(|&bytes| f32::from_le_bytes(bytes).is_finite());
            ensure!(
                is_finite,
                Option,
                "the run has diverged, so it is not saved: {name} is not finite"
            );
        }
        let mut metadata = self.metadata.clone();
        metadata.insert("digest".into(), self.digest());
        metadata.insert(ARITHMETIC_KEY.into(), self.arithmetic.to_string());
        file::save(path, &self.tensors, &metadata)
    }

    /// Reads a file, and checks it against its digest.
    pub fn load(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let load = || {
            let mut metadata = file.metadata.clone();
            let value = |key: &str| file.metadata.get(key).map_or("", String::as_str);
            ensure!(
                value("format") == STATE_FORMAT,
                Malformed,
                "this is not a training state: `samebits train --save` writes those"
            );
            ensure!(
                value("version") == VERSION,
                Malformed,
                "the state has version {:?}, and this samebits reads version {VERSION}",
                value("version")
            );
            let known = |number: &u32| (1..=ARITHMETIC).contains(number);
            let arithmetic = Self::arithmetic_in(&metadata).filter(known).ok_or_else(|| {
                Error::Malformed(format!(
                    "the state has arithmetic {:?}, and this samebits knows 1 to {ARITHMETIC}",
                    value(ARITHMETIC_KEY)
                ))
            })?;
            metadata.retain(|key, _| key != "digest" && key != ARITHMETIC_KEY);
            let tensors = file
                .entries
                .keys()
                .map(|name| Ok((name.clone(), file.tensor(name)?)))
                .collect::<Result<_>>()?;
            let run = Self { metadata, tensors, arithmetic };
            ensure!(
                run.digest() == value("digest"),
                Malformed,
                "the file is damaged: its contents do not have the digest that it records"
            );
            Ok(run)
        };
        load().map_err(|error: Error| error.in_file(path))
    }

    fn count(&self, key: &str) -> Result<u64> {
        let count = self.metadata.get(key).and_then(|text| text.parse().ok());
        count.ok_or_else(|| Error::Malformed(format!("the state has no count of {key}")))
    }

    /// The run, on any device. The `given` settings and the text must be those that it had.
    pub fn resume(self, device: &Device, given: &Metadata, text: Text) -> Result<Trainer> {
        let mut settings = self.metadata.clone();
        settings.retain(|key, _| !KEYS.contains(&key.as_str()));
        let config = Config::parse(&settings)?;
        let (saved, mut wanted) = (config.settings(), config.settings());
        wanted.extend(given.clone());
        // Parsed if possible, so that 1e-3 equals 0.001.
        let wanted = Config::parse(&wanted).map_or(wanted, |config| config.settings());
        if let Some((name, wanted)) =
            wanted.iter().find(|(name, wanted)| saved.get(*name) != Some(wanted))
        {
            let saved = saved.get(name).map_or("unset", String::as_str);
            return Err(Error::Option(format!("this run has --{name} {saved}, not {wanted}")));
        }
        ensure!(
            self.metadata.get("text") == Some(&text.digest),
            Option,
            "this run was not trained on {}; give --text as it was",
            text.name
        );

        let mut trainer = Trainer::new(device, config, text)?;
        (trainer.steps, trainer.generator) =
            (self.count("step")?, Generator::resume(trainer.config.seed, self.count("draws")?));
        let (mut model, mut moments) = (BTreeMap::new(), BTreeMap::new());
        for (name, tensor) in self.tensors {
            match name.strip_prefix(OPTIMIZER) {
                Some(name) => moments.insert(name.into(), tensor.upload(device)?),
                None => model.insert(name, tensor.upload(device)?),
            };
        }
        trainer.model.state().load(model)?;
        trainer.optimizer.load(moments)?;
        Ok(trainer)
    }
}
