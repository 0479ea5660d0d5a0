//! Finds the weight files of a model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use samebits_core::{Error, Result, ensure};
use samebits_engine::file::TensorFile;

use super::config::{self, read_json};

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The names of the files, and that of the index that lists them, if they need one.
pub(super) struct Shards {
    pub names: BTreeSet<String>,
    pub index: Option<String>,
    /// Each tensor that the index lists, and its file.
    places: Vec<(String, String)>,
}

impl Shards {
    fn new(names: impl IntoIterator<Item = impl Into<String>>, index: Option<&str>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        Self { names, index: index.map(String::from), places: Vec::new() }
    }

    /// Reads their headers.
    pub fn open(&self, folder: &Path) -> Result<BTreeMap<String, TensorFile>> {
        let mut files = BTreeMap::new();
        for name in &self.names {
            let path = folder.join(name);
            ensure!(
                path.exists(),
                Malformed,
                "the shard {name:?} is missing{}",
                if path.is_symlink() { ": its link leads nowhere" } else { "" }
            );
            files.insert(name.clone(), TensorFile::open(&path)?);
        }
        for (tensor, file) in &self.places {
            ensure!(
                files[file].entries.contains_key(tensor),
                Malformed,
                "the index has {tensor:?} in {file}, which lacks it"
            );
        }
        Ok(files)
    }
}

/// Whether transformers gives this name to a model's own weights.
pub(super) fn is_usual_name(name: &str) -> bool {
    [SINGLE, INDEX].contains(&name) || (name.starts_with("model-") && series(name).is_some())
}

/// Whether it has a config or weights, and no debug logs, beside which a run may have saved either.
pub fn is_model_folder(path: &Path) -> bool {
    (path.join(config::FILE).is_file() || find(path, None).is_ok())
        && samebits_engine::debug::log::read_folder(path).is_err()
}

fn inside<'a>(file: &'a str, what: &str) -> Result<&'a str> {
    let file = file.trim_start_matches("./");
    let is_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
        && !file.contains('\\');
    ensure!(is_inside, Malformed, "{what} points outside its folder, to {file:?}");
    Ok(file)
}

fn from_index(folder: &Path, index: &str) -> Result<Shards> {
    read_index(folder, index).map_err(|error| error.in_file(folder.join(index)))
}

fn read_index(folder: &Path, index: &str) -> Result<Shards> {
    let (object, mut places) = (read_json(&folder.join(index))?, Vec::new());
    let map =
        object.get("weight_map").and_then(|map| map.as_object()).filter(|map| !map.is_empty());
    for (tensor, file) in
        map.ok_or_else(|| Error::Malformed("the index has no weight_map".into()))?
    {
        let file = inside(file.as_str().unwrap_or_default(), "the index")?;
        ensure!(
            ![config::FILE, index, ""].contains(&file),
            Malformed,
            "the index names no shard for {tensor:?}"
        );
        places.push((tensor.clone(), file.to_string()));
    }
    let shards = Shards::new(places.iter().map(|(_, file)| file), Some(index));
    Ok(Shards { places, ..shards })
}

/// All names of the series that `NAME-00001-of-00003.safetensors` belongs to.
fn series(name: &str) -> Option<Vec<String>> {
    let (start, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let width = number.len();
    Some(
        (1..=count.parse::<u16>().ok()?)
            .map(|number| format!("{stem}-{number:0width$}-of-{count}.safetensors"))
            .collect(),
    )
}

/// As transformers chooses, and otherwise whatever is the only choice. The config may have `named` them.
pub(super) fn find(folder: &Path, named: Option<&str>) -> Result<Shards> {
    match named.map(|name| inside(name, config::WEIGHTS)).transpose()? {
        Some(index) if index.ends_with(".safetensors.index.json") => {
            return from_index(folder, index);
        }
        Some(file) => return Ok(Shards::new([file], None)),
        None => {}
    }
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    let ending = |endings: &[&str]| {
        names
            .iter()
            .map(String::as_str)
            .filter(|name| endings.iter().any(|ending| name.ends_with(ending)))
            .collect::<Vec<_>>()
    };
    let (indices, files) = (ending(&[".safetensors.index.json"]), ending(&[".safetensors"]));
    let whole_series = files
        .first()
        .and_then(|first| series(first))
        .filter(|series| files.iter().all(|file| series.iter().any(|name| name == file)));
    match (&indices[..], whole_series, &files[..]) {
        _ if names.contains(SINGLE) => Ok(Shards::new([SINGLE], None)),
        _ if names.contains(INDEX) => from_index(folder, INDEX),
        ([index], ..) => from_index(folder, index),
        (_, Some(series), _) => Ok(Shards::new(series, Some(INDEX))),
        (.., [only]) => Ok(Shards::new([*only], None)),
        (.., []) => Err(Error::Malformed(match ending(&[".bin", ".pt", ".pth", ".ckpt"])[..] {
            [pickle, ..] => format!(
                "its weights, such as {pickle}, are a pickle, as torch.save writes; save them as safetensors"
            ),
            [] => "this folder has no safetensors file".into(),
        })),
        _ => Err(Error::Malformed(format!(
            "no index says which of these are the model: {}; name one file",
            files.join(", ")
        ))),
    }
}
