//! `samebits diff` on model folders.

use std::path::Path;

use samebits_checkpoint::{self as checkpoint, Distance, Outcome, Source, compare_further};
use samebits_core::Result;
use samebits_engine::Device;
use samebits_engine::file::NanBits;
use serde_json::json;

use super::report::{Finding, Report, errors, joined, verdict, with_errors};
use crate::cli::Status;
use crate::cli::checkpoint::with_progress;

pub(super) fn compare(paths: [&Path; 2], nan_bits: NanBits) -> Result<Report> {
    let (a, b, device) =
        (Source::open(paths[0], None)?, Source::open(paths[1], None)?, Device::open("cpu")?);
    let outcomes =
        with_progress(&a, |watcher| checkpoint::compare([&a, &b], nan_bits, &device, watcher))?;
    let (mut whole, mut tensors) = (None, Vec::new());
    for (name, outcome) in &outcomes {
        tensors.push(match outcome {
            Outcome::OnlyIn(side) => Finding::only_in(name, paths, *side),
            Outcome::Compared { types: [a, b], difference, distance } => {
                distance.iter().for_each(|part| whole.get_or_insert(Distance::default()).add(part));
                let finding = match difference {
                    None if a == b => continue,
                    None => {
                        let text = format!("{a} against {b}, with the same values");
                        Finding::new(name, "same_values", text, json!({}))
                    }
                    Some(found) if a == b || distance.is_none() => {
                        Finding::of(name, "", found, *distance)
                    }
                    Some(found) => {
                        Finding::of(name, &format!("{a} against {b}; in f32, "), found, *distance)
                    }
                };
                Finding { json: joined(finding.json, json!({ "types": [a, b] })), ..finding }
            }
        });
    }
    let files = compare_further([&a, &b])?.into_iter().map(|(file, only_in)| match only_in {
        Some(side) => Finding::only_in(file.display(), paths, side),
        None => Finding::new(file.display(), "bytes", "the files differ", json!({})),
    });
    let ((tensor_lines, tensors), (file_lines, files)) =
        (Finding::split(tensors), Finding::split(files.collect()));
    let (all, whole) = (outcomes.len(), whole.filter(|_| !tensors.is_empty()));
    let json = json!({ "tensors": all, "differences": tensors, "further_weights": files });
    Ok(Report {
        findings: [tensor_lines, file_lines].concat(),
        verdict: if tensors.is_empty() && !files.is_empty() {
            format!("different: only further weights, beside {all} tensors that are the same")
        } else {
            with_errors(verdict(tensors.len(), all, "tensor"), whole)
        },
        json: joined(json, errors(whole)),
        status: Status::of_comparison(tensors.is_empty() && files.is_empty()),
    })
}
