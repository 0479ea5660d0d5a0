//! A config: sections, each with the layers that it selects and what happens to them.

mod features;
mod layers;
mod selection;
mod yaml;

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use samebits_core::{Error, Result, ensure};

use self::layers::Layers;
use self::yaml::Node;
use super::names::{Gemm, Stat, Subject};
use crate::Scheme;

const MAX_BYTES: u64 = 1 << 20;
/// The names of layers that an error gives.
const EXAMPLES: usize = 6;
/// The sections share this memory for their compiled patterns.
const PATTERN_BYTES: usize = 64 << 20;

/// When a statistic is taken.
#[derive(Debug, Clone)]
pub(super) struct Schedule {
    ranges: Vec<RangeInclusive<u64>>,
    frequency: u64,
}

impl Schedule {
    pub fn is_due(&self, iteration: u64) -> bool {
        iteration.is_multiple_of(self.frequency)
            && self.ranges.iter().any(|range| range.contains(&iteration))
    }

    fn is_ever_due(&self) -> bool {
        let last_due = |range: &RangeInclusive<u64>| range.end() - range.end() % self.frequency;
        self.ranges.iter().any(|range| range.contains(&last_due(range)))
    }
}

/// What happens to one operand of one product.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Change {
    FakeQuant(Scheme),
    PerTensorScaling,
}

#[derive(Debug)]
pub(super) struct Section {
    pub name: String,
    pub line: u64,
    layers: Layers,
    pub logs: Vec<(Subject, Schedule, Vec<Stat>)>,
    /// The products that run in high precision.
    pub disabled: Vec<Gemm>,
    pub changes: Vec<(Gemm, Subject, Change)>,
}

impl Section {
    pub fn matches(&self, layer: &str) -> Result<bool> {
        self.layers.contain(layer).map_err(|error| {
            yaml::at_line(self.line, format!("the pattern cannot be matched: {error}"))
        })
    }

    /// Whether it changes how layers are scaled, which means nothing without FP8.
    pub fn changes_scaling(&self) -> bool {
        self.changes.iter().any(|change| change.2 == Change::PerTensorScaling)
    }

    /// Fails unless it, and each entry of its lists, acts on one of these layers. Each comes with whether
    /// it has run in FP8.
    pub fn ensure_acts_on(&self, layers: &BTreeMap<String, bool>) -> Result<()> {
        let mut selected = Vec::new();
        for layer in layers.keys() {
            selected.extend(self.matches(layer)?.then_some(layer.as_str()));
        }
        let Self { name, line, .. } = self;
        if let Some(entry) = self.layers.idle_entry(&selected) {
            let examples = Vec::from_iter(layers.keys().take(EXAMPLES));
            let known = match examples.len() {
                0 => "no layer of samebits has run".into(),
                _ => format!("layers that have run have names such as {examples:?}"),
            };
            return Err(Error::Option(format!(
                "in the section {name:?} (line {line}), {entry} selects no layer; {known}"
            )));
        }
        selected.retain(|layer| layers[*layer]);
        match self.layers.idle_entry(&selected).filter(|_| self.changes_scaling()) {
            Some(entry) => Err(Error::Option(format!(
                "in the section {name:?} (line {line}), {entry} selects no layer that has run in FP8, as PerTensorScaling needs"
            ))),
            None => Ok(()),
        }
    }
}

/// A section that is switched off is not read any further.
fn section(name: &Node, section: &Node, pattern_bytes: usize) -> Result<Option<Section>> {
    let enabled = section.get("enabled").map(Node::flag).transpose()?;
    if enabled == Some(false) {
        return Ok(None);
    }
    // One feature may also stand in the section itself.
    section.ensure_keys(&["enabled", "layers", "transformer_engine", "LogTensorStats"])?;
    enabled.ok_or_else(|| name.error("this section needs `enabled: True` or `enabled: False`"))?;
    let (layers, (logs, disabled, changes)) =
        (Layers::of_section(name, section, pattern_bytes)?, Default::default());
    let mut result =
        Section { name: name.text()?.into(), line: name.line(), layers, logs, disabled, changes };
    let mut features: Vec<_> =
        section.entries()?.iter().filter(|(key, _)| key.text() == Ok("LogTensorStats")).collect();
    features.extend(section.get("transformer_engine").map_or(Ok(&[][..]), Node::entries)?);
    if features.is_empty() {
        return Err(name.error("this section needs `transformer_engine`, with its features"));
    }
    features::add_all(&features, &mut result)?;
    Ok(Some(result))
}

/// The sections that are switched on. There are none only if the config is empty.
pub(super) fn parse(bytes: &[u8]) -> Result<Vec<Section>> {
    let Some(root) = yaml::parse(bytes)? else { return Ok(Vec::new()) };
    let pattern_bytes = PATTERN_BYTES / root.entries()?.len().max(8);
    let sections = root
        .entries()?
        .iter()
        .filter_map(|(name, body)| section(name, body, pattern_bytes).transpose());
    let sections: Vec<_> = sections.collect::<Result<_>>()?;
    ensure!(
        !sections.is_empty() || root.entries()?.is_empty(),
        Malformed,
        "no section of the config is enabled"
    );
    Ok(sections)
}

pub(super) fn read(path: &Path) -> Result<Vec<Section>> {
    let read = || {
        ensure!(!path.is_dir(), Io, "this is a folder; expected a YAML file");
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            TooLarge,
            "a config may have at most {MAX_BYTES} bytes"
        );
        parse(&bytes)
    };
    read().map_err(|error: Error| error.in_file(path))
}
