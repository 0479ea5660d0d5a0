//! The logs of a session: TransformerEngine's two text logs, and JSON lines.

mod read;
mod write;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::read::{Log, has_logs, read_folder};
pub(super) use self::write::Writer;

const FOLDER: &str = "samebits_logs";
const VERSION: u32 = 1;

/// One statistic of one tensor.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Key {
    pub layer: String,
    pub tensor: String,
    pub stat: String,
}

/// Its value.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
#[allow(missing_docs)]
pub enum Logged {
    Number(f64),
    Digest(String),
}

/// JSON has no infinity and no NaN, so those are text, as Python prints them.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Number(f64),
    Text(String),
}

/// One value of one step.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub step: u64,
    #[serde(flatten)]
    pub key: Key,
    pub value: Logged,
}

/// A line of JSON: an entry, or the step from which the entries above it are void.
#[derive(Default, Serialize, Deserialize)]
struct Line {
    #[serde(flatten)]
    entry: Option<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resumed_at: Option<u64>,
    version: Option<u32>,
    /// Arithmetic 1 wrote none.
    #[serde(skip_serializing_if = "Option::is_none")]
    arithmetic: Option<u32>,
}

impl From<Logged> for Stored {
    fn from(logged: Logged) -> Self {
        match logged {
            Logged::Number(number) if number.is_finite() => Self::Number(number),
            Logged::Number(number) => Self::Text(number.to_string().to_lowercase()),
            Logged::Digest(hex) => Self::Text(hex),
        }
    }
}

impl From<Stored> for Logged {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Number(number) => Self::Number(number),
            Stored::Text(text) => match &*text {
                "inf" => Self::Number(f64::INFINITY),
                "-inf" => Self::Number(f64::NEG_INFINITY),
                "nan" => Self::Number(f64::NAN),
                _ => Self::Digest(text),
            },
        }
    }
}

/// Two NaNs are equal here.
impl PartialEq for Logged {
    fn eq(&self, other: &Self) -> bool {
        Stored::from(self.clone()) == Stored::from(other.clone())
    }
}

impl fmt::Display for Logged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.clone().into(), f.precision()) {
            (Stored::Text(text), _) => f.write_str(&text),
            (Stored::Number(number), Some(decimals)) => write!(f, "{number:.decimals$}"),
            (Stored::Number(number), None) => write!(f, "{}", Value::from(number)),
        }
    }
}
