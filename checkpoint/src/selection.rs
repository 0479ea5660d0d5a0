//! Which tensors are quantized.

use fancy_regex::Regex;
use samebits_core::{Error, Result, ensure};

use super::quirks::Quirk;
use super::{Kind, Loader, Source, Weight};

/// Changes to the default, which is the linear weights.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Patterns of further matrices.
    pub include: Vec<String>,
    /// Patterns of tensors to leave, whatever else matches.
    pub exclude: Vec<String>,
}

/// The tensors of a source, by what becomes of them.
#[derive(Debug)]
pub struct Split<'a> {
    /// Those that get codes.
    pub quantized: Vec<&'a Weight>,
    /// The others.
    pub left: Vec<&'a Weight>,
}

impl<'a> Split<'a> {
    pub(super) fn new(source: &'a Source, chosen: &[bool]) -> Self {
        let those = |wanted| {
            let all = source.weights.iter().zip(chosen);
            all.filter(|(_, is_chosen)| **is_chosen == wanted).map(|(weight, _)| weight).collect()
        };
        Self { quantized: those(true), left: those(false) }
    }
}

/// For each tensor, whether the pattern matches whole parts of its name. If it does so for none, it may
/// match anywhere.
fn matches(source: &Source, flag: &str, pattern: &str) -> Result<Vec<bool>> {
    let glob = pattern.split('*').map(fancy_regex::escape).collect::<Vec<_>>().join(".*");
    let expressions = pattern.strip_prefix("re:").map_or_else(
        || vec![format!(r"(?:^|\.){glob}(?:\.|$)"), glob.clone()],
        |expression| vec![expression.into()],
    );
    let invalid =
        |error| Error::Option(format!("{flag} {pattern:?} is not a valid pattern: {error}"));
    for expression in expressions.iter().filter(|_| !pattern.is_empty()) {
        let expression = Regex::new(expression).map_err(invalid)?;
        // An expression may end at the module, as in compressed-tensors.
        let names = source.weights.iter().map(|weight| {
            Ok(expression.is_match(&weight.name)?
                || expression.is_match(weight.module().unwrap_or(&weight.name))?)
        });
        let found = names.collect::<Result<Vec<_>, _>>().map_err(invalid)?;
        if found.contains(&true) {
            return Ok(found);
        }
    }
    Err(Error::Option(format!(
        "{flag} {pattern:?} matches no tensor; `samebits inspect` lists them"
    )))
}

impl Selection {
    /// For each of the source's weights, whether it is quantized.
    pub(super) fn choose(&self, source: &Source, loader: Loader) -> Result<Vec<bool>> {
        // Servers build many towers from plain PyTorch modules, which take no scales.
        let takes_towers = loader == Loader::Transformers && !source.has(Quirk::Tower);
        let is_usual = |weight: &Weight| {
            weight.kind == Kind::Linear && (takes_towers || !weight.is_of_a_tower())
        };
        let mut chosen: Vec<_> = source.weights.iter().map(is_usual).collect();
        for pattern in &self.include {
            let found = matches(source, "--include", pattern)?.into_iter().zip(&source.weights);
            let matrices: Vec<_> =
                found.map(|(is_found, weight)| is_found && weight.is_matrix()).collect();
            ensure!(
                matrices.contains(&true),
                Option,
                "--include {pattern:?} matches no matrix of floats, and only those are quantized"
            );
            chosen
                .iter_mut()
                .zip(matrices)
                .for_each(|(is_chosen, is_found)| *is_chosen |= is_found);
        }
        for pattern in &self.exclude {
            // A tied head has no tensor, and is left anyway.
            let found = matches(source, "--exclude", pattern).or_else(|error| {
                if pattern.contains("lm_head") { Ok(Vec::new()) } else { Err(error) }
            })?;
            chosen.iter_mut().zip(found).for_each(|(is_chosen, is_found)| *is_chosen &= !is_found);
        }
        Ok(chosen)
    }
}
