//! YAML as a tree whose nodes know their lines.

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;
use std::str::FromStr;

use samebits_core::{Error, Result};
use saphyr_parser::{Event, Parser, ScalarStyle};

use super::MAX_BYTES;

const MAX_NODES: usize = 100_000;
const MAX_DEPTH: usize = 32;

/// How much has been read, with every alias counted as all that it stands for.
#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    text_bytes: usize,
}

impl Size {
    fn add(&mut self, more: Self, line: usize) -> Result<()> {
        (self.nodes, self.text_bytes) =
            (self.nodes + more.nodes, self.text_bytes + more.text_bytes);
        if self.nodes <= MAX_NODES && self.text_bytes as u64 <= MAX_BYTES {
            return Ok(());
        }
        let limits = format!("{MAX_NODES} values or {MAX_BYTES} bytes");
        Err(at_line(line, format!("the config expands to more than {limits}")))
    }

    fn since(self, before: Self) -> Self {
        Self { nodes: self.nodes - before.nodes, text_bytes: self.text_bytes - before.text_bytes }
    }
}

enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

#[derive(Clone)]
pub(super) struct Node {
    pub line: usize,
    value: Rc<Value>,
}

pub(super) fn at_line(line: usize, message: impl Display) -> Error {
    Error::Malformed(format!("line {line}: {message}"))
}

/// Text in UTF-8 or, as Windows PowerShell writes it, in UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

/// A list or a mapping that has not ended yet.
struct Open {
    line: usize,
    anchor: usize,
    before: Size,
    children: Vec<Node>,
}

/// Pairs keys with values. A key of the mapping itself wins over one that `<<` merges in.
fn entries(children: &[Node]) -> Result<Vec<(Node, Node)>> {
    let (mut entries, mut merged, mut places) =
        (Vec::<(Node, Node)>::new(), Vec::new(), HashMap::new());
    for [key, value] in children.as_chunks().0 {
        if key.text()? == "<<" {
            value
                .items()
                .iter()
                .try_for_each(|source| source.entries().map(|entries| merged.extend(entries)))?;
        } else if let Some(&place) = places.get(key.text()?) {
            let (earlier, _): &(Node, Node) = &entries[place];
            let (name, line) = (key.text()?, earlier.line);
            return Err(key.error(format!("{name:?} is on line {line} too; only one could apply")));
        } else {
            places.insert(key.text()?, entries.len());
            entries.push((key.clone(), value.clone()));
        }
    }
    for (key, value) in merged {
        if places.insert(key.text()?, 0).is_none() {
            entries.push((key.clone(), value.clone()));
        }
    }
    Ok(entries)
}

/// The one document of a file, unless it has none.
pub(super) fn parse(bytes: &[u8]) -> Result<Option<Node>> {
    let text = decode(bytes);
    // The parser would take it for the end of the file.
    if let Some(position) = text.find('\0') {
        return Err(at_line(
            text[..position].matches('\n').count() + 1,
            "this is not text: it has a zero byte",
        ));
    }
    let (mut open, mut anchors, mut size, mut root) =
        (Vec::<Open>::new(), HashMap::new(), Size::default(), None);
    for event in Parser::new_from_str(&text) {
        let (event, span) = event.map_err(|error| {
            at_line(error.marker().line(), format!("this is not valid YAML: {}", error.info()))
        })?;
        let (line, before) = (span.start.line(), size);
        let new = |line, value| Node { line, value: Rc::new(value) };
        let (node, anchor, before) = match event {
            Event::Alias(anchor) => {
                let (node, expanded) = anchors
                    .get(&anchor)
                    .cloned()
                    .ok_or_else(|| at_line(line, "this alias stands inside its own anchor"))?;
                size.add(expanded, line)?;
                (node, 0, before)
            }
            Event::Scalar(text, style, anchor, _) => {
                size.add(Size { nodes: 0, text_bytes: text.len() }, line)?;
                let is_null = style == ScalarStyle::Plain
                    && ["", "~", "null", "Null", "NULL", "None"].contains(&&*text);
                (
                    new(line, if is_null { Value::Null } else { Value::Text(text.into()) }),
                    anchor,
                    before,
                )
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(Open { line, anchor, before, children: Vec::new() });
                if open.len() > MAX_DEPTH {
                    return Err(at_line(
                        line,
                        format!("the config is nested more than {MAX_DEPTH} deep"),
                    ));
                }
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, before, children }) = open.pop() else {
                    continue;
                };
                let value = if event == Event::MappingEnd {
                    Value::Map(entries(&children)?)
                } else {
                    Value::List(children)
                };
                (new(line, value), anchor, before)
            }
            _ => continue,
        };
        size.add(Size { nodes: 1, text_bytes: 0 }, line)?;
        if anchor != 0 {
            anchors.insert(anchor, (node.clone(), size.since(before)));
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if node.is_null() => {}
            None if root.is_some() => {
                return Err(node.error("a second YAML document starts here; a config has one"));
            }
            None => root = Some(node),
        }
    }
    Ok(root)
}

impl Node {
    pub fn error(&self, message: impl Display) -> Error {
        at_line(self.line, message)
    }

    fn unexpected(&self, expected: &str) -> Error {
        let found = match &*self.value {
            Value::Null => "nothing".into(),
            Value::Text(text) => format!("{:?}", text.chars().take(60).collect::<String>()),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        self.error(format!("expected {expected}, and found {found}"))
    }

    pub fn is_null(&self) -> bool {
        matches!(*self.value, Value::Null)
    }

    pub fn is_mapping(&self) -> bool {
        matches!(*self.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&str> {
        match &*self.value {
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
        match &*self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[(Node, Node)]> {
        match &*self.value {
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
