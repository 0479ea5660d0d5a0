//! What a comparison found, as text and as JSON.

use std::fmt::Display;
use std::path::Path;

use samebits_checkpoint::Distance;
use samebits_core::Result;
use samebits_engine::debug::log::Logged;
use samebits_engine::file::{Difference, Mismatch, Number};
use serde_json::{Value, json};

use crate::cli::{Status, terminal};

/// How JSON names the two arguments.
pub(super) const SIDES: [&str; 2] = ["a", "b"];

pub(super) struct Report {
    pub findings: Vec<String>,
    /// The last line.
    pub verdict: String,
    /// An object that holds both.
    pub json: Value,
    pub status: Status,
}

impl Report {
    pub fn print(self, mode: &str, paths: [&Path; 2], as_json: bool) -> Result<Status> {
        if as_json {
            let ([a, b], identical) =
                (paths.map(Path::to_string_lossy), self.status == Status::Done);
            let head =
                json!({ "version": 1, "mode": mode, "a": a, "b": b, "identical": identical });
            terminal::print_json(&joined(head, self.json))?;
        } else {
            self.findings.iter().chain([&self.verdict]).try_for_each(terminal::print)?;
        }
        Ok(self.status)
    }
}

/// The keys of two objects in one.
pub(super) fn joined(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

/// What differs in one tensor or file.
pub(super) struct Finding {
    pub text: String,
    pub json: Value,
}

impl Finding {
    pub fn new(name: impl Display, kind: &str, text: impl Display, details: Value) -> Self {
        let json = joined(json!({ "name": name.to_string(), "kind": kind }), details);
        Self { text: format!("{name}: {text}"), json }
    }

    pub fn only_in(name: impl Display, paths: [&Path; 2], side: usize) -> Self {
        let text = format!("only in {}", paths[side].display());
        Self::new(name, "only_in", text, json!({ "side": SIDES[side] }))
    }

    /// `lead` comes before the difference in the text.
    pub fn of(name: &str, lead: &str, difference: &Difference, distance: Option<Distance>) -> Self {
        let (kind, details) = match difference {
            Difference::Kind([a, b]) => {
                ("type_or_shape", json!({ "types": [a.0, b.0], "shapes": [a.1, b.1] }))
            }
            Difference::Elements { code, counts, first, worst } => {
                let (format, worst) =
                    (code.map(|it| it.to_string()), worst.as_deref().map(element));
                let found = json!({ "format": format, "first": element(first), "worst": worst });
                ("elements", joined(found, json!(counts)))
            }
        };
        let text = with_errors(format!("{lead}{difference}"), distance);
        Self::new(name, kind, text, joined(details, errors(distance)))
    }

    /// Their lines, and their JSON.
    pub fn split(findings: Vec<Self>) -> (Vec<String>, Vec<Value>) {
        findings.into_iter().map(|finding| (finding.text, finding.json)).unzip()
    }
}

/// JSON has no infinity and no NaN, so they are spelled as in the logs.
fn float(value: f64) -> Value {
    json!(Logged::Number(value))
}

fn element(Mismatch { position, bits, values, ulps }: &Mismatch) -> Value {
    let value = |number| match number {
        Number::Integer(value) => json!(value),
        Number::Single(value) => float(value.into()),
        Number::Double(value) => float(value),
    };
    let values = values.map(|values| values.map(value));
    json!({ "position": position, "bits": bits, "values": values, "ulps": ulps })
}

pub(super) fn errors(distance: Option<Distance>) -> Value {
    json!({
        "absolute_error": distance.map(|distance| float(distance.largest())),
        "relative_error": distance.map(|distance| float(distance.relative())),
    })
}

pub(super) fn with_errors(finding: String, distance: Option<Distance>) -> String {
    distance.map_or_else(|| finding.clone(), |distance| format!("{finding}; {distance}"))
}

/// For runs whose numbers differ.
pub(super) fn cause([a, b]: [u32; 2]) -> String {
    format!(
        "the cause: arithmetic {a} against arithmetic {b}; only runs under one number have the same bits"
    )
}

pub(super) fn verdict(different: usize, all: usize, noun: &str) -> String {
    let all = format!("{all} {noun}{}", if all == 1 { "" } else { "s" });
    match different {
        0 => format!("identical: {all}"),
        count => format!("different: {count} of {all}"),
    }
}
