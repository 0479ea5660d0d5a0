//! Which cases `samebits conform` takes.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use samebits_conformance::Entry;
use samebits_conformance::case::Case;
use samebits_core::{Result, ensure};

/// An error lists no more values than this.
const MOST_VALUES: usize = 40;

#[derive(Args)]
pub(super) struct Filter {
    /// Only cases whose name contains TEXT; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Only cases with this op, option or input type, such as op=gemm, block=1x32, x=bf16 or bias=none; repeat a key to allow several values
    #[arg(long = "where", value_name = "KEY=VALUE", value_parser = setting)]
    settings: Vec<(String, String)>,
    /// Only cases whose matrices are not empty and have sides that are multiples of N, or of R rows and C columns
    #[arg(long, value_name = "N|RxC", value_parser = multiples)]
    multiple: Option<[usize; 2]>,
    /// Only cases whose matrices have no side longer than N
    #[arg(long, value_name = "N")]
    max_side: Option<usize>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as op=gemm")?;
    Ok((key.trim().to_lowercase(), value.trim().into()))
}

fn multiples(text: &str) -> Result<[usize; 2], &'static str> {
    let (rows, cols) = text.split_once(['x', 'X']).unwrap_or((text, text));
    let side = |text: &str| text.parse().ok().filter(|side| *side > 0);
    let sides = side(rows).zip(side(cols)).map(Into::into);
    sides.ok_or("expected a whole number above 0, such as 16, or two, such as 1x32")
}

fn is_same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || a.parse::<f64>().is_ok_and(|a| b.parse() == Ok(a))
}

/// Without its elements, so that the whole suite fits in memory.
fn outline(entry: &Entry) -> Case {
    let mut case = entry.build();
    case.tensors.values_mut().for_each(|tensor| tensor.bytes = Vec::new());
    case
}

/// Fails if nothing would be left, and says which `flag` did that.
fn narrow<T>(items: &mut Vec<T>, flag: &str, keep: impl Fn(&T) -> bool) -> Result<()> {
    let count = items.len();
    items.retain(keep);
    ensure!(!items.is_empty(), Option, "none of the {count} cases that are left fits {flag}");
    Ok(())
}

impl Filter {
    pub fn apply(&self, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let has =
            |entry: &Entry, text: &str| entry.name.to_lowercase().contains(&text.to_lowercase());
        for text in &self.only {
            let is_known = entries.iter().any(|entry| has(entry, text));
            ensure!(is_known, Option, "no case has {text:?} in its name");
        }
        entries.retain(|it| self.only.is_empty() || self.only.iter().any(|text| has(it, text)));
        if self.settings.is_empty() && self.multiple.is_none() && self.max_side.is_none() {
            return Ok(entries);
        }

        let mut cases = Vec::from_iter(entries.into_iter().map(|entry| (outline(&entry), entry)));
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in &self.settings {
            // The op goes first, since it decides which values the other keys can have.
            wanted.entry((key != "op", key)).or_default().push(&value[..]);
        }
        for ((_, key), values) in wanted {
            let value_in = |case: &Case| case.setting(key).unwrap_or("none".into());
            let found = BTreeSet::from_iter(cases.iter().map(|(case, _)| value_in(case)));
            let mut known = Vec::from_iter(found.iter().take(MOST_VALUES).map(String::as_str));
            known.extend((found.len() > MOST_VALUES).then_some("..."));
            let flag =
                format!("--where {key}={}; they have {}", values.join(" or "), known.join(", "));
            narrow(&mut cases, &flag, |(case, _)| {
                values.iter().any(|value| is_same(&value_in(case), value))
            })?;
        }
        if let Some([rows, cols]) = self.multiple {
            narrow(&mut cases, "--multiple", |(case, _)| {
                case.operands().all(|tensor| {
                    let sides = if tensor.shape.is_empty() { &[1] } else { &tensor.shape[..] };
                    !sides.contains(&0)
                        && sides.iter().rev().zip([cols, rows]).all(|(side, of)| side % of == 0)
                })
            })?;
        }
        if let Some(most) = self.max_side {
            narrow(&mut cases, "--max-side", |(case, _)| {
                case.operands().flat_map(|tensor| &tensor.shape).all(|side| *side <= most)
            })?;
        }
        Ok(cases.into_iter().map(|(_, entry)| entry).collect())
    }
}
