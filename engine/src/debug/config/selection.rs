//! `tensors`, `gemms` and their `_struct` forms: which pairs a feature applies to, and with which keys.

use samebits_core::Result;

use super::yaml::Node;
use crate::debug::{Gemm, Subject};

/// An empty one would select nothing, or pass for a missing one, which means everything.
const LISTS: [&str; 5] = ["tensors", "tensors_struct", "gemms", "gemms_struct", "stats"];
/// Like the other two products, this one may stand for its result.
const OUTPUT_BY_GEMM: &str = "fprop";

/// The mappings that apply to one tensor of one product, the most specific first.
pub(super) struct Levels<'a>(Vec<&'a Node>);

impl<'a> Levels<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.0.iter().find_map(|level| level.get(key))
    }

    /// The first that has one of `keys`.
    pub fn with_any(&self, keys: &[&str]) -> Option<&'a Node> {
        self.0.iter().copied().find(|level| keys.iter().any(|key| level.get(key).is_some()))
    }
}

fn list<'a>(node: &'a Node, key: &str) -> &'a [Node] {
    node.get(key).map_or(&[], Node::items)
}

/// Checks the keys and names of a feature, and of each entry in it. `check` looks at the `own` keys.
pub(super) fn validate(
    feature: &Node,
    own: &[&str],
    tensors: &[Subject],
    check: &impl Fn(&Node) -> Result<()>,
) -> Result<()> {
    let level = |node: &Node, keys: &[&str]| {
        node.ensure_keys(&[keys, own].concat())?;
        for (key, value) in node.entries()? {
            if value.items().is_empty() && LISTS.contains(&key.text()?) {
                return Err(key.error("this list is empty"));
            }
        }
        if let Some(key) = keys.first().filter(|key| ["gemm", "tensor"].contains(key)) {
            node.get(key).ok_or_else(|| node.error(format!("this entry needs `{key}`")))?;
        }
        list(node, "gemm")
            .iter()
            .chain(list(node, "gemms"))
            .try_for_each(|name| name.choice("gemm", Gemm::ALL).map(drop))?;
        for name in list(node, "tensor").iter().chain(list(node, "tensors")) {
            let subject = match name.text()? {
                OUTPUT_BY_GEMM => &Subject::Output,
                _ => name.choice("tensor", Subject::ALL)?,
            };
            if !tensors.contains(subject) {
                return Err(name.error(format!("{subject} is never quantized; this feature takes activation, weight and gradient")));
            }
        }
        check(node)
    };
    level(feature, &["enabled", "gemms", "gemms_struct", "tensors", "tensors_struct"])?;
    let gemms = list(feature, "gemms_struct");
    gemms.iter().try_for_each(|entry| level(entry, &["gemm", "tensors", "tensors_struct"]))?;
    let mut entries =
        [feature].into_iter().chain(gemms).flat_map(|node| list(node, "tensors_struct"));
    entries.try_for_each(|entry| level(entry, &["tensor"]))
}

/// Whether `name` is selected, adding its entry to `levels` if it has one. With no list, all are.
fn selects(levels: &mut Levels<'_>, kind: &str, name: &str) -> bool {
    let (plain, structured) = (format!("{kind}s"), format!("{kind}s_struct"));
    let Some(level) = levels.with_any(&[&plain, &structured]) else { return true };
    let is_name = |found: &str| found == name || (found, name) == (OUTPUT_BY_GEMM, "output");
    let has_name =
        |node: &Node, key: &str| list(node, key).iter().any(|it| it.text().is_ok_and(is_name));
    let entry = list(level, &structured).iter().find(|entry| has_name(entry, kind));
    levels.0.splice(..0, entry);
    entry.is_some() || has_name(level, &plain)
}

/// Whether the feature lists this product, whatever its tensors.
pub(super) fn selects_gemm(feature: &Node, gemm: Gemm) -> bool {
    selects(&mut Levels(vec![feature]), "gemm", &gemm.to_string())
}

/// What applies to this tensor of this product, if the feature selects it.
pub(super) fn select(feature: &Node, gemm: Gemm, subject: Subject) -> Option<Levels<'_>> {
    let mut levels = Levels(vec![feature]);
    let is_selected = gemm.subjects().contains(&subject)
        && selects(&mut levels, "gemm", &gemm.to_string())
        && selects(&mut levels, "tensor", &subject.to_string());
    is_selected.then_some(levels)
}
