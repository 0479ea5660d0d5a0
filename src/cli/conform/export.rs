//! `samebits conform --export`: cases, their results, and a list of both.

use std::path::{Path, PathBuf};

use samebits_conformance::Entry;
use samebits_conformance::case::Case;
use samebits_core::{Result, ensure};
use samebits_engine::ARITHMETIC;
use samebits_engine::file::{self, CASE_LIST_FORMAT, FileKind, Tensors};
use serde_json::{Value, json};

use crate::cli::create_folder;

const FOLDERS: [&str; 2] = ["cases", "results"];
const LIST: &str = "cases.json";

pub(in crate::cli) struct Export {
    folder: PathBuf,
    listed: Vec<Value>,
}

/// Where in the folder a case goes, and where its result goes.
fn files(name: &str) -> [String; 2] {
    FOLDERS.map(|inner| format!("{inner}/{name}.safetensors"))
}

fn describe(case: &Case, tensors: &Tensors) -> Value {
    Value::from_iter(tensors.iter().map(|(name, tensor)| {
        let (dtype, type_name) = (file::stored_type(tensor.dtype), case.type_name(name, tensor));
        (name, json!({ "dtype": dtype, "type": type_name, "shape": tensor.shape }))
    }))
}

impl Export {
    /// A file that is in the way is found before any is written.
    pub(super) fn prepare(folder: &Path, entries: &[Entry]) -> Result<Self> {
        FileKind::CaseList.ensure_may_replace(&folder.join(LIST))?;
        for [case, results] in entries.iter().map(|entry| files(&entry.name)) {
            FileKind::Case.ensure_may_replace(&folder.join(case))?;
            FileKind::Results.ensure_may_replace(&folder.join(results))?;
        }
        FOLDERS.iter().try_for_each(|inner| create_folder(&folder.join(inner)))?;
        Ok(Self { folder: folder.into(), listed: Vec::new() })
    }

    pub(super) fn add(&mut self, name: &str, case: &Case, results: &Tensors) -> Result<()> {
        let [case_file, result_file] = files(name);
        case.save(&self.folder.join(&case_file))?;
        case.save_results(&self.folder.join(&result_file), results)?;
        self.listed.push(json!({
            "name": name,
            "op": case.op,
            "options": case.options,
            "case": case_file,
            "result": result_file,
            "inputs": describe(case, &case.tensors),
            "outputs": describe(case, results),
        }));
        Ok(())
    }

    /// Writes the list.
    pub(super) fn finish(self) -> Result<()> {
        ensure!(
            !self.listed.is_empty(),
            Option,
            "there is nothing to export: the right answer to each of these cases is an error"
        );
        // One case a line, for grep.
        let cases = Vec::from_iter(self.listed.iter().map(Value::to_string)).join(",\n");
        let samebits = env!("CARGO_PKG_VERSION");
        let text = format!(
            "{{\"format\":\"{CASE_LIST_FORMAT}\",\"version\":1,\"samebits\":\"{samebits}\",\
             \"arithmetic\":{ARITHMETIC},\"cases\":[\n{cases}\n]}}\n"
        );
        file::replace(&self.folder.join(LIST), FileKind::CaseList, [text.as_bytes()])?;

        let cases = self.folder.join(FOLDERS[0]);
        let names = std::fs::read_dir(&cases).into_iter().flatten().flatten();
        let shown = names.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b".")).count();
        if let others @ 1.. = shown.saturating_sub(self.listed.len()) {
            log::warn!("{} also holds {others} earlier files, which {LIST} omits", cases.display());
        }
        Ok(())
    }
}
