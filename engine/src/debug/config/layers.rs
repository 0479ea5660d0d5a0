//! Which layers a section selects.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use fancy_regex::{Regex, RegexBuilder};
use samebits_core::Result;

use super::yaml::Node;

const KEYS: [&str; 4] =
    ["exact_layer_names", "layer_name_regex_pattern", "layer_types", "layer_numbers"];
/// TransformerEngine has two names for attention's first product: one that a named module gives it, and
/// that of its attribute, which inferred names take. Each is a suffix, and the text that asks for it.
const QKV_SPELLINGS: [[(&str, &str); 2]; 2] = [
    [(".layernorm_linear_qkv", "linear_qkv"), (".layernorm_qkv", "layernorm_qkv")],
    [(".linear_qkv", "linear_qkv"), (".qkv", ".qkv")],
];

#[derive(Debug)]
pub(super) enum Layers {
    Exact(Vec<String>),
    Pattern(Regex),
    /// Parts of a name, and numbers in it. Each list that is given must match.
    Described(Option<Vec<String>>, Option<Vec<RangeInclusive<u64>>>),
}

fn names(list: &Node) -> Result<Vec<String>> {
    list.items().iter().map(|name| name.text().map(String::from)).collect()
}

fn numbers(node: &Node) -> Result<RangeInclusive<u64>> {
    let text = node.text()?;
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ if text.eq_ignore_ascii_case("all") => Ok(0..=u64::MAX),
        _ => Err(node.error("expected a layer number, a range such as 1-3, or all")),
    }
}

/// The first number in a name, other than that of `fc1`, `fc2` or a group's `gemm_0`.
fn number_in(layer: &str) -> Option<u64> {
    let layer = layer.rsplit_once(".gemm_").map_or(layer, |(module, _)| module);
    let layer = layer.replace("fc1", "fc").replace("fc2", "fc");
    layer.split(|letter: char| !letter.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}

/// The layer's name as `selector` would spell it.
fn spelled_for<'a>(selector: &str, layer: &'a str) -> Cow<'a, str> {
    let respelled = QKV_SPELLINGS.iter().find_map(|spellings| {
        let module = spellings.iter().find_map(|(suffix, _)| layer.strip_suffix(suffix))?;
        let (suffix, _) = spellings.iter().find(|(_, sign)| selector.contains(sign))?;
        Some(format!("{module}{suffix}"))
    });
    respelled.map_or(layer.into(), Cow::from)
}

fn has_name(layer: &str, name: &str) -> bool {
    spelled_for(name, layer) == name
}

fn has_type(layer: &str, part: &str) -> bool {
    part == "all" || layer.contains(part) || spelled_for(part, layer).contains(part)
}

fn has_number(layer: &str, range: &RangeInclusive<u64>) -> bool {
    number_in(layer).is_some_and(|number| range.contains(&number))
}

impl Layers {
    /// A compiled pattern may take `pattern_bytes`.
    pub fn of_section(name: &Node, section: &Node, pattern_bytes: usize) -> Result<Self> {
        let missing =
            || name.error(format!("this section needs `layers`, with one of {}", KEYS.join(", ")));
        let layers = section.get("layers").ok_or_else(missing)?;
        layers.ensure_keys(&KEYS)?;
        match KEYS.map(|key| layers.get(key)) {
            [Some(exact), ..] => names(exact).map(Self::Exact),
            [_, Some(pattern), ..] => {
                let built =
                    RegexBuilder::new(pattern.text()?).delegate_size_limit(pattern_bytes).build();
                built
                    .map(Self::Pattern)
                    .map_err(|error| pattern.error(format!("this is not a valid pattern: {error}")))
            }
            [.., None, None] => Err(missing()),
            [.., types, ranges] => Ok(Self::Described(
                types.map(names).transpose()?,
                ranges.map(|list| list.items().iter().map(numbers).collect()).transpose()?,
            )),
        }
    }

    pub fn contain(&self, layer: &str) -> Result<bool, Box<fancy_regex::Error>> {
        Ok(match self {
            Self::Exact(names) => names.iter().any(|name| has_name(layer, name)),
            Self::Pattern(pattern) => pattern.is_match(&*spelled_for(pattern.as_str(), layer))?,
            Self::Described(types, ranges) => {
                types.iter().all(|types| types.iter().any(|part| has_type(layer, part)))
                    && ranges.iter().all(|ranges| ranges.iter().any(|it| has_number(layer, it)))
            }
        })
    }

    /// In words, an entry of a list that accounts for none of the `selected` layers, or else the whole if
    /// there are none.
    pub fn idle_entry(&self, selected: &[&str]) -> Option<String> {
        let is_idle = |fits: &dyn Fn(&str) -> bool| !selected.iter().any(|layer| fits(layer));
        match self {
            Self::Exact(names) => {
                let name = names.iter().find(|name| is_idle(&|layer| has_name(layer, name)));
                name.map(|name| format!("the name {name:?}"))
            }
            Self::Pattern(pattern) => {
                selected.is_empty().then(|| format!("the pattern {:?}", pattern.as_str()))
            }
            Self::Described(Some(_), Some(_)) if selected.is_empty() => None,
            Self::Described(types, ranges) => {
                let part = types.iter().flatten().find(|it| is_idle(&|layer| has_type(layer, it)));
                let range =
                    ranges.iter().flatten().find(|it| is_idle(&|layer| has_number(layer, it)));
                part.map(|part| format!("the type {part:?}")).or_else(|| {
                    range.map(|range| format!("the range {}-{}", range.start(), range.end()))
                })
            }
        }
        .or_else(|| selected.is_empty().then(|| "`layers`".into()))
    }
}
