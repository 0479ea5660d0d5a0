//! A config, its logs, and the statistics of the current step.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use samebits_core::host::lock;
use samebits_core::{Error, Result, ensure};
use serde_json::{Value, json};

use super::config::{self, Section};
use super::inspect::Inspection;
use super::log::{Entry, Key, Writer};
use super::tally::Tally;
use super::{LayerName, Probe, Subject};
use crate::Tensor;

const PARTIAL_VERSION: u32 = 1;

/// The arguments of [`Session::initialize`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SessionOptions {
    /// The YAML file, which must exist. With an empty path, the default, there is a warning and no feature.
    pub config_file: PathBuf,
    /// Where the logs go. By default, the working folder.
    pub log_dir: PathBuf,
    /// The number of the first iteration. By default, 0. A later one resumes a run, and adds to its logs.
    pub init_training_step: u64,
    /// Goes into the names of the logs. By default, 0.
    pub rank: usize,
    /// Whether earlier logs are added to even from iteration 0. By default, they move to `earlier_logs/N`.
    pub append: bool,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            config_file: PathBuf::new(),
            log_dir: ".".into(),
            init_training_step: 0,
            rank: 0,
            append: false,
        }
    }
}

/// Tallies in the order in which each was first taken.
#[derive(Debug, Default)]
struct Pool {
    tallies: Vec<(Key, Tally)>,
    places: HashMap<Key, usize>,
}

impl Pool {
    fn add(&mut self, key: Key, tally: Tally) -> Result<()> {
        match self.places.get(&key) {
            // Each call, and each rank, has the same weight.
            Some(_) if key.tensor == Subject::Weight.to_string() => {}
            Some(&place) => self.tallies[place].1 = self.tallies[place].1.pooled(&tally)?,
            None => {
                self.places.insert(key.clone(), self.tallies.len());
                self.tallies.push((key, tally));
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Running {
    /// Each with whether its fate has been told: it has matched a layer, or has been warned of.
    sections: Vec<(Arc<Section>, bool)>,
    layers: HashMap<Arc<str>, Option<Arc<Section>>>,
    unnamed_modules: usize,
    iteration: u64,
    pending: Vec<(Arc<str>, Subject, Inspection)>,
    seen_weights: HashSet<Arc<str>>,
    pool: Pool,
    warnings: HashSet<String>,
    /// A rehearsal has none.
    writer: Option<Writer>,
}

/// Debugging, from [`initialize`](Self::initialize) to [`end`](Self::end). Clones are handles to the same
/// session.
#[derive(Debug, Clone)]
pub struct Session {
    running: Arc<Mutex<Option<Running>>>,
    /// The tensors that this handle's passes may log.
    logs: &'static [Subject],
}

impl Running {
    fn warn_once(&mut self, warning: String) {
        if let Some(writer) = self.writer.as_mut().filter(|_| !self.warnings.contains(&warning)) {
            log::warn!("{warning}");
            writer.message("WARNING", &warning);
            self.warnings.insert(warning);
        }
    }

    fn section_of(&mut self, layer: &str) -> Result<Option<Arc<Section>>> {
        let mut found: Option<Arc<Section>> = None;
        for (section, is_told) in &mut self.sections {
            if !section.matches(layer)? {
                continue;
            }
            if let Some(first) = found {
                let [first, second] = [&first, &*section]
                    .map(|section| format!("{:?} (line {})", section.name, section.line));
                return Err(Error::Option(format!(
                    "the layer {layer:?} is selected by two sections of the config, {first} and {second}"
                )));
            }
            (found, *is_told) = (Some(Arc::clone(section)), true);
        }
        let fate = found
            .as_ref()
            .map_or("no section".into(), |section| format!("the section {:?}", section.name));
        if let Some(writer) = &mut self.writer {
            writer.message("INFO", &format!("the layer {layer:?} is selected by {fate}"));
        }
        Ok(found)
    }

    /// Reads what is pending, with one read for each run of inspections on one device.
    fn collect(&mut self) -> Result<()> {
        let pending = std::mem::take(&mut self.pending);
        let results: Vec<_> =
            pending.iter().flat_map(|(.., inspection)| inspection.results()).collect();
        let mut values = Vec::new();
        for results in results.chunk_by(|a, b| a.is_on(b.device())) {
            let len = results.iter().map(|result| result.len()).sum();
            values.extend(Tensor::join_flat(results.iter().copied(), &[len])?.to_vec::<f32>()?);
        }
        let mut values = values.into_iter();
        for (layer, subject, inspection) in &pending {
            for (stat, tally) in inspection.tallies(&mut values) {
                self.pool.add(
                    Key {
                        layer: layer.to_string(),
                        tensor: subject.to_string(),
                        stat: stat.to_string(),
                    },
                    tally,
                )?;
            }
        }
        Ok(())
    }

    fn write_and_advance(&mut self, pool: &Pool) -> Result<()> {
        let has_layers = !self.layers.is_empty();
        let untold = self.sections.iter_mut().filter(|(_, is_told)| has_layers && !*is_told);
        let unmatched: Vec<_> =
            untold.map(|(section, is_told)| (*is_told = true, Arc::clone(section)).1).collect();
        for section in unmatched {
            let mut names: Vec<_> = self.layers.keys().map(|name| format!("{name:?}")).collect();
            names.sort();
            let (Section { name, line, .. }, examples) =
                (&*section, names[..names.len().min(4)].join(", "));
            self.warn_once(format!("the section {name:?} (line {line}) matches no layer; layers have names such as {examples}"));
        }
        let step = self.iteration;
        (self.iteration, self.pool) = (step.saturating_add(1), Pool::default());
        self.seen_weights.clear();
        let Some(writer) = &mut self.writer else { return Ok(()) };
        writer.write(pool.tallies.iter().map(|(key, tally)| Entry {
            step,
            key: key.clone(),
            value: tally.value(),
        }))
    }
}

impl Session {
    /// Reads the config and opens the logs. No other session may have them open.
    pub fn initialize(options: &SessionOptions) -> Result<Self> {
        Self::rehearsal(&options.config_file)?.with_logs(options, "")
    }

    /// With a config that is no file.
    #[cfg(feature = "cli")]
    pub(crate) fn with_config(config: &str, options: &SessionOptions) -> Result<Self> {
        Self::start(config::parse(config.as_bytes())?, 0, None).with_logs(options, "")
    }

    /// Reads the config, for a session that writes nothing and warns of nothing.
    pub(crate) fn rehearsal(config_file: &Path) -> Result<Self> {
        let is_given = !config_file.as_os_str().is_empty();
        Ok(Self::start(if is_given { config::read(config_file)? } else { Vec::new() }, 0, None))
    }

    /// A new session that has logs. It takes this one's config, since a pipe can be read only once.
    /// A `run` that has a name never adds to the logs of one that had another.
    pub(crate) fn with_logs(&self, options: &SessionOptions, run: &str) -> Result<Self> {
        let SessionOptions { config_file, log_dir, init_training_step: step, rank, append } =
            options;
        let sections = self.while_running(|running| Ok(running.sections.clone()))?;
        let writer = Writer::open(log_dir, *rank, (*append || *step > 0).then_some(*step), run)?;
        let session =
            Self::start(sections.iter().map(|(it, _)| Arc::clone(it)), *step, Some(writer));
        if config_file.as_os_str().is_empty() && sections.is_empty() {
            session.warn_once("the debug config is missing, so no feature runs".into());
        } else if sections.is_empty() {
            session.warn_once(format!(
                "the debug config {config_file:?} is empty, so no feature runs"
            ));
        }
        Ok(session)
    }

    fn start(
        sections: impl IntoIterator<Item = impl Into<Arc<Section>>>,
        iteration: u64,
        writer: Option<Writer>,
    ) -> Self {
        let running = Running {
            sections: sections.into_iter().map(|section| (section.into(), false)).collect(),
            layers: HashMap::new(),
            unnamed_modules: 0,
            iteration,
            pending: Vec::new(),
            seen_weights: HashSet::new(),
            pool: Pool::default(),
            warnings: HashSet::new(),
            writer,
        };
        Self { running: Arc::new(Mutex::new(Some(running))), logs: Subject::ALL }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Running) -> T) -> Option<T> {
        lock(&self.running).as_mut().map(work)
    }

    fn while_running<T>(&self, work: impl FnOnce(&mut Running) -> Result<T>) -> Result<T> {
        self.with(work).unwrap_or_else(|| Err(Error::Option("this debug session has ended".into())))
    }

    /// A handle whose passes are changed as the config says, but log nothing. That suits evaluation.
    #[must_use]
    pub fn without_logging(&self) -> Self {
        Self { logs: &[], ..self.clone() }
    }

    /// A handle for a forward pass that is repeated for its backward pass, and has been logged once.
    #[doc(hidden)]
    #[must_use]
    pub fn for_recomputation(&self) -> Self {
        Self { logs: &[Subject::Gradient, Subject::Dgrad, Subject::Wgrad], ..self.clone() }
    }

    /// Writes the statistics of this iteration, and starts the next. It waits for the device only if
    /// something was logged.
    pub fn step(&self) -> Result<()> {
        self.while_running(|running| {
            running.collect()?;
            let pool = std::mem::take(&mut running.pool);
            running.write_and_advance(&pool)
        })
    }

    /// This rank's statistics of this iteration, as bytes for the ranks to gather.
    pub fn partial(&self) -> Result<Vec<u8>> {
        self.while_running(|running| {
            running.collect()?;
            let tallies = running.pool.tallies.iter().map(|(Key { layer, tensor, stat }, tally)| json!([layer, tensor, stat, tally.to_json()]));
            Ok(json!({ "version": PARTIAL_VERSION, "iteration": running.iteration, "tallies": tallies.collect::<Vec<_>>() }).to_string().into())
        })
    }

    /// [`Session::step`], with every rank's [`Session::partial`], in rank order, in place of its own
    /// statistics. Weights count as copies of each other, and all other tensors are pooled.
    pub fn step_merged(&self, partials: &[impl AsRef<[u8]>]) -> Result<()> {
        self.while_running(|running| {
            let mut pool = Pool::default();
            for (rank, bytes) in partials.iter().enumerate() {
                let unreadable = || {
                    Error::Malformed(format!(
                        "the statistics of rank {rank} are not what Session::partial gives"
                    ))
                };
                let partial = serde_json::from_slice::<Value>(bytes.as_ref())
                    .ok()
                    .filter(|partial| partial["version"] == PARTIAL_VERSION)
                    .ok_or_else(unreadable)?;
                let (theirs, ours) = (&partial["iteration"], running.iteration);
                ensure!(
                    *theirs == ours,
                    Option,
                    "rank {rank} is at iteration {theirs}, and this one at {ours}"
                );
                for row in partial["tallies"].as_array().ok_or_else(unreadable)? {
                    let text =
                        |index: usize| row[index].as_str().map(String::from).ok_or_else(unreadable);
                    pool.add(
                        Key { layer: text(0)?, tensor: text(1)?, stat: text(2)? },
                        Tally::from_json(&row[3]).ok_or_else(unreadable)?,
                    )?;
                }
            }
            running.pending.clear();
            running.write_and_advance(&pool)
        })
    }

    /// Closes the logs, and drops what no step has written. Passes then ignore the session. It may be
    /// repeated, and happens anyway when the last handle is dropped.
    pub fn end(&self) {
        *lock(&self.running) = None;
    }

    /// The layer's probe, if a section selects it.
    pub(crate) fn probe(&self, name: &LayerName) -> Result<Option<Probe>> {
        let probe = self.with(|running| {
            let module = name.module.get_or_init(|| {
                running.unnamed_modules += 1;
                format!("Layer_{}", running.unnamed_modules)
            });
            let layer: Arc<str> = format!("{module}{}", name.path).into();
            let section = match running.layers.get(&layer) {
                Some(section) => section.clone(),
                None => running.section_of(&layer)?,
            };
            running.layers.insert(Arc::clone(&layer), section.clone());
            Ok(section.map(|section| Probe { session: self.clone(), section, layer }))
        });
        probe.unwrap_or(Ok(None))
    }

    /// The current iteration, unless this tensor is not to be logged now whatever its schedule.
    pub(super) fn logging_iteration(&self, layer: &str, subject: Subject) -> Option<u64> {
        let is_repeated =
            |running: &Running| subject == Subject::Weight && running.seen_weights.contains(layer);
        self.with(|running| {
            (self.logs.contains(&subject) && !is_repeated(running)).then_some(running.iteration)
        })
        .flatten()
    }

    pub(super) fn add(&self, layer: &Arc<str>, subject: Subject, inspection: Inspection) {
        self.with(|running| {
            running.seen_weights.extend((subject == Subject::Weight).then(|| Arc::clone(layer)));
            running.pending.push((Arc::clone(layer), subject, inspection));
        });
    }

    pub(super) fn warn_once(&self, warning: String) {
        self.with(|running| running.warn_once(warning));
    }
}
