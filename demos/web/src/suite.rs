//! The cases of one conformance run, with the reference's answers.

use samebits_conformance::case::Case;
use samebits_conformance::{Entry, expect, suite};
use samebits_engine::file::Tensors;
use samebits_engine::{Device, Result};
use wasm_bindgen::prelude::*;

/// The cases whose names contain some text.
#[wasm_bindgen]
pub struct Suite(Vec<Entry>);

/// A case, and what the reference makes of it.
#[wasm_bindgen]
pub struct Answered {
    pub(crate) name: String,
    pub(crate) case: Case,
    pub(crate) expected: Result<Tensors>,
}

#[wasm_bindgen]
impl Suite {
    /// Lists them, and builds none yet.
    #[wasm_bindgen(constructor)]
    pub fn new(only: &str) -> Self {
        Self(suite(false).into_iter().filter(|entry| entry.name.contains(only)).collect())
    }

    /// Their names.
    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|entry| entry.name.clone()).collect()
    }

    /// Runs one on the reference. Past the last, it gives nothing.
    pub async fn answer(&self, index: usize) -> Result<Option<Answered>, JsError> {
        let Some(entry) = self.0.get(index) else { return Ok(None) };
        let case = entry.build();
        let expected = expect(&case, &Device::open("reference")?).await?;
        Ok(Some(Answered { name: entry.name.clone(), case, expected }))
    }
}
