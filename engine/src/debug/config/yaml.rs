//! YAML as a tree whose nodes know their lines.

use std::fmt::{self, Display};
use std::str::FromStr;

use samebits_core::{Error, Result};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{MessageFormatter, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use super::MAX_BYTES;

const MAX_NODES: usize = 100_000;
/// A config needs 11 levels. In a debug build, each takes some 40 KB of the stack.
const MAX_DEPTH: usize = 20;

enum Value {
    Null,
    /// A flag or a number, until [`Node::respell`] gives it its text.
    Literal,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

#[derive(serde::Deserialize)]
#[serde(transparent)]
pub(super) struct Node(Spanned<Value>);

struct AnyValue;

macro_rules! literals {
    ($($visit:ident($type:ty)),+) => {
        $(fn $visit<E>(self, _: $type) -> Result<Value, E> {
            Ok(Value::Literal)
        })+
    };
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    literals!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    literals!(visit_i128(i128), visit_u128(u128));

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Value::Map)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

pub(super) fn at_line(line: u64, message: impl Display) -> Error {
    Error::Malformed(format!("line {line}: {message}"))
}

fn refusal(error: serde_saphyr::Error) -> Error {
    let message = match error.budget_breach() {
        Some(BudgetBreach::Nodes { .. } | BudgetBreach::ScalarBytes { .. }) => {
            format!("the config expands to more than {MAX_NODES} values or {MAX_BYTES} bytes")
        }
        Some(BudgetBreach::Depth { .. }) => {
            format!("the config is nested more than {MAX_DEPTH} deep")
        }
        _ => format!("this is not valid YAML: {}", UserMessageFormatter.format_message(&error)),
    };
    let line = error.location().map_or(1, |place| place.line());
    at_line(line, message.replace(char::is_control, " "))
}

/// The one document of a file, unless it has none.
pub(super) fn parse(bytes: &[u8]) -> Result<Option<Node>> {
    // This obeys a byte-order mark. Windows PowerShell writes UTF-16.
    let (source, ..) = encoding_rs::UTF_8.decode(bytes);
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_BYTES as usize,
            // Each of many sections may merge one anchor.
            enforce_alias_anchor_ratio: false,
        },
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
    };
    let mut documents: Vec<Node> =
        serde_saphyr::from_str_multiple_with_options(&source, options).map_err(refusal)?;
    documents.iter_mut().for_each(|root| root.respell(&source));
    documents.retain(|root| !root.is_null());
    match documents.get(1) {
        Some(second) => Err(second.error("a second YAML document starts here; a config has one")),
        None => Ok(documents.pop()),
    }
}

impl Node {
    /// Takes literals as they are written, since `1.10` and `y` may be names of layers. Python's `None`
    /// is null.
    fn respell(&mut self, source: &str) {
        let span = self.0.defined.span();
        let bytes = span.byte_offset().zip(span.byte_len());
        let written = bytes.and_then(|(at, len)| source.get(at as usize..(at + len) as usize));
        match &mut self.0.value {
            Value::List(items) => items.iter_mut().for_each(|item| item.respell(source)),
            Value::Map(entries) => entries.iter_mut().for_each(|(key, value)| {
                key.respell(source);
                value.respell(source);
            }),
            // Under a tag such as `!!int`, one may be in quotes.
            value @ Value::Literal => {
                *value = Value::Text(written.unwrap_or_default().replace(['"', '\''], ""))
            }
            value if written == Some("None") => *value = Value::Null,
            _ => {}
        }
    }

    pub fn line(&self) -> u64 {
        self.0.defined.line()
    }

    pub fn error(&self, message: impl Display) -> Error {
        at_line(self.line(), message)
    }

    fn unexpected(&self, expected: &str) -> Error {
        let found = match &self.0.value {
            Value::Null | Value::Literal => "nothing".into(),
            Value::Text(text) => format!("{:?}", text.chars().take(60).collect::<String>()),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        self.error(format!("expected {expected}, and found {found}"))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.0.value, Value::Null)
    }

    pub fn is_mapping(&self) -> bool {
        matches!(self.0.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&str> {
        match &self.0.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.unexpected("a name")),
        }
    }

    /// In any spelling of YAML 1.1.
    pub fn flag(&self) -> Result<bool> {
        match &*self.text().unwrap_or_default().to_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(self.unexpected("True or False")),
        }
    }

    pub fn number<T: FromStr>(&self, expected: &str, is_valid: impl Fn(&T) -> bool) -> Result<T> {
        let number = self.text().unwrap_or_default().replace('_', "").parse().ok();
        number.filter(is_valid).ok_or_else(|| self.unexpected(expected))
    }

    /// A list's items. Anything else is a list of one, or of none.
    pub fn items(&self) -> &[Node] {
        match &self.0.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[(Node, Node)]> {
        match &self.0.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.unexpected("keys with values")),
        }
    }

    /// The value of a key, unless it is missing or null.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().ok()?.iter().find(|(found, _)| found.text() == Ok(key));
        entry.map(|(_, value)| value).filter(|value| !value.is_null())
    }

    /// The one of `choices` that this names. The error suggests the nearest.
    pub fn choice<T: Display>(
        &self,
        kind: &str,
        choices: impl IntoIterator<Item = T>,
    ) -> Result<T> {
        let text: String = self.text()?.chars().take(100).collect();
        let mut others = Vec::new();
        for choice in choices {
            match choice.to_string() {
                name if name == text => return Ok(choice),
                name => others.push(name),
            }
        }
        let likeness = |name: &String| {
            strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &text.to_lowercase())
        };
        let nearest = others.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        Err(self.error(format!(
            "unknown {kind} {text:?}; the nearest is {:?}",
            nearest.map_or("", String::as_str)
        )))
    }

    pub fn ensure_keys(&self, known: &[&str]) -> Result<()> {
        self.entries()?.iter().try_for_each(|(key, _)| key.choice("key", known).map(drop))
    }
}
