//! `samebits diff` on two safetensors files.

use std::collections::BTreeSet;
use std::path::Path;

use samebits_checkpoint::Distance;
use samebits_conformance::case::code_in;
use samebits_core::Result;
use samebits_engine::file::{Elements, NanBits, Tally, TensorFile};
use samebits_engine::train::SavedRun;
use serde_json::json;

use super::formats::Formats;
use super::report::{Finding, Report, cause, verdict};
use crate::cli::Status;

pub(super) struct Comparer<'a> {
    pub nan_bits: NanBits,
    pub formats: Formats<'a>,
}

impl Comparer<'_> {
    pub fn compare(&mut self, paths: [&Path; 2]) -> Result<Report> {
        let files = [TensorFile::open(paths[0])?, TensorFile::open(paths[1])?];
        let names = BTreeSet::from_iter(files.iter().flat_map(|file| file.entries.keys()));
        let mut found = Vec::new();
        for name in &names {
            found.extend(match files.iter().position(|file| !file.entries.contains_key(*name)) {
                Some(lacking) => Some(Finding::only_in(name, paths, 1 - lacking)),
                None => self.compare_tensor(&files, name)?,
            });
        }
        let (different, (mut findings, differences)) = (found.len(), Finding::split(found));
        let [a, b] = files.each_ref().map(|file| SavedRun::arithmetic_in(&file.metadata));
        let numbers = a.zip(b).filter(|(a, b)| a != b && different > 0).map(<[_; 2]>::from);
        findings.extend(numbers.map(cause));
        Ok(Report {
            findings,
            verdict: verdict(different, names.len(), "tensor"),
            json: json!({ "tensors": names.len(), "differences": differences, "arithmetic": numbers }),
            status: Status::of_comparison(different == 0),
        })
    }

    fn compare_tensor(&mut self, files: &[TensorFile; 2], name: &str) -> Result<Option<Finding>> {
        let [a, b] = files.each_ref().map(|file| file.bytes(&file.entries[name]));
        let bytes = [a?, b?];
        let mut sides = [0, 1].map(|side| {
            let file = &files[side];
            Elements::stored(&file.entries[name], &bytes[side]).or_code(code_in(file, name))
        });
        self.formats.settle(name, &mut sides);
        let [a, b] = &sides;
        let difference = Tally::new(self.nan_bits).whole(a, b);
        Ok(difference.map(|found| Finding::of(name, "", &found, Distance::between(a, b))))
    }
}
