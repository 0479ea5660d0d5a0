//! `samebits diff` on two folders of safetensors files, which are paired by name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use samebits_checkpoint::is_model_folder;
use samebits_core::{Error, Result};
use samebits_engine::file::{FileKind, TensorFile};
use serde_json::json;

use super::files::Comparer;
use super::report::{Finding, Report, verdict};
use crate::cli::{Status, terminal};

const EXTENSION: &str = "safetensors";

/// A folder's files, by their name within it, with the extension in lower case.
type Listing = BTreeMap<PathBuf, PathBuf>;

/// `above` holds the real paths of the folders that this one is in, since a link may lead back to one.
fn list(folder: &Path, within: &Path, above: &[PathBuf], listing: &mut Listing) -> Result<()> {
    let read = || {
        let names = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
        Result::<_>::Ok((folder.canonicalize()?, names.collect::<Result<BTreeSet<_>>>()?))
    };
    let (real, names) = read().map_err(|error: Error| error.in_file(folder))?;
    if above.contains(&real) {
        return Ok(());
    }
    let above = [above, &[real]].concat();
    for name in names.iter().filter(|name| !name.as_encoded_bytes().starts_with(b".")) {
        let (path, name) = (folder.join(name), Path::new(name));
        if path.is_dir() {
            list(&path, &within.join(name), &above, listing)?;
        } else if name.extension().is_some_and(|it| it.eq_ignore_ascii_case(EXTENSION)) {
            let lower = name.with_extension(EXTENSION);
            let is_taken =
                names.contains(lower.as_os_str()) || listing.contains_key(&within.join(&lower));
            listing.insert(within.join(if is_taken { name } else { &lower }), path);
        } else if TensorFile::open(&path).is_ok() {
            // `eval` names a result as its case, whatever that ends in.
            listing.insert(within.join(name), path);
        }
    }
    Ok(())
}

/// `None` if the folders are better taken as models, or hold nothing to compare. A lone file of any
/// name is a model too, unless `has_codes` says otherwise.
pub(super) fn listings(paths: [&Path; 2], has_codes: bool) -> Result<Option<[Listing; 2]>> {
    let is_ours = |path: &PathBuf| {
        let kind = TensorFile::open(path).map(|file| FileKind::of_metadata(&file.metadata));
        matches!(kind, Ok(FileKind::Case | FileKind::Results))
    };
    // A broken model must give its error, and not be compared shard by shard.
    let marks = ["config.json", "model.safetensors", "model.safetensors.index.json"];
    let is_marked = |path: &Path| marks.iter().any(|mark| path.join(mark).exists());
    if paths.into_iter().all(is_marked) {
        return Ok(None);
    }
    let mut listings = [Listing::new(), Listing::new()];
    for (path, listing) in paths.into_iter().zip(&mut listings) {
        list(path, Path::new(""), &[], listing)?;
    }
    let is_nested = |name: &PathBuf| name.components().count() > 1;
    let has_model = paths.into_iter().any(is_marked);
    let holds_files = |(path, listing): (&Path, &Listing)| {
        let is_model =
            has_model || (!has_codes && is_model_folder(path) && !listing.keys().any(is_nested));
        !listing.is_empty() && (!is_model || listing.values().all(is_ours))
    };
    Ok(paths.into_iter().zip(&listings).any(holds_files).then_some(listings))
}

/// A file that cannot be read is reported, and the rest are still compared.
pub(super) fn compare(
    paths: [&Path; 2],
    listings: &[Listing; 2],
    comparer: &mut Comparer<'_>,
) -> Report {
    let names = BTreeSet::from_iter(listings.iter().flat_map(Listing::keys));
    let (mut findings, mut differences) = (Vec::new(), Vec::new());
    let (mut only_in, mut unreadable) = ([0; 2], 0);
    let progress = terminal::progress(names.len());
    for name in &names {
        // A file that is damaged, and has another extension, was not listed.
        let files = [0, 1].map(|side| {
            let unlisted = || Some(paths[side].join(name)).filter(|path| path.is_file());
            listings[side].get(*name).cloned().or_else(unlisted)
        });
        let name = name.display();
        if let [Some(a), Some(b)] = &files {
            match comparer.compare([a, b]) {
                Ok(report) if report.status == Status::Done => {}
                Ok(report) => {
                    findings.extend(report.findings.iter().map(|line| format!("{name}: {line}")));
                    differences.push(Finding::new(name, "tensors", "", report.json).json);
                }
                Err(error) => {
                    progress.suspend(|| terminal::report(&error));
                    let details = json!({ "error": error.to_string() });
                    differences.push(Finding::new(name, "unreadable", "", details).json);
                    unreadable += 1;
                }
            }
        } else {
            let side = usize::from(files[0].is_none());
            let Finding { text, json } = Finding::only_in(name, paths, side);
            findings.push(text);
            differences.push(json);
            only_in[side] += 1;
        }
        progress.inc(1);
    }

    let mut verdict = verdict(differences.len(), names.len(), "file");
    let [a, b] = paths.map(|path| format!("only in {}", path.display()));
    for (count, what) in [(only_in[0], a), (only_in[1], b), (unreadable, "unreadable".into())] {
        if count > 0 {
            verdict += &format!("; {count} {what}");
        }
    }
    let status = if unreadable > 0 {
        Status::BadInput
    } else {
        Status::of_comparison(differences.is_empty())
    };
    let json = json!({ "files": names.len(), "differences": differences });
    Report { findings, verdict, json, status }
}
