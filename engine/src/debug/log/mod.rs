//! The logs of a session: TransformerEngine's two text logs, and JSON lines.

mod read;
mod write;

use std::fmt;

use serde_json::{Value, json};

pub use self::read::{Log, read_folder};
pub(super) use self::write::Writer;

const FOLDER: &str = "samebits_logs";
const RESUMED_AT: &str = "resumed_at";
const VERSION: u32 = 1;

/// One statistic of one tensor.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Key {
    pub layer: String,
    pub tensor: String,
    pub stat: String,
}

/// Its value.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Logged {
    Number(f64),
    Digest(String),
}

/// A line of a log.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Entry {
    pub step: u64,
    pub key: Key,
    pub value: Logged,
}

impl Logged {
    /// JSON has no infinity and no NaN, so those are strings, as Python prints them.
    fn to_json(&self) -> Value {
        match self {
            Self::Number(number) if number.is_finite() => json!(number),
            Self::Number(number) => json!(number.to_string().to_lowercase()),
            Self::Digest(hex) => json!(hex),
        }
    }

    fn from_json(value: &Value) -> Option<Self> {
        match value.as_str() {
            Some(text @ ("inf" | "-inf" | "nan")) => text.parse().ok().map(Self::Number),
            Some(hex) => Some(Self::Digest(hex.into())),
            None => value.as_f64().map(Self::Number),
        }
    }
}

/// Two NaNs are equal here.
impl PartialEq for Logged {
    fn eq(&self, other: &Self) -> bool {
        self.to_json() == other.to_json()
    }
}

impl fmt::Display for Logged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.to_json(), self, f.precision()) {
            (Value::String(text), ..) => f.write_str(&text),
            (_, Self::Number(number), Some(decimals)) => write!(f, "{number:.decimals$}"),
            (number, ..) => write!(f, "{number}"),
        }
    }
}
