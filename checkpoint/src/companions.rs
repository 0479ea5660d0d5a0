//! The model's own files beside its shards. An output is often published, so nothing else is copied.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use fancy_regex::Regex;
use samebits_core::{Error, Result};

use super::compare::first_distance;
use super::config::{self, Config};
use super::{Source, Weight, shards};

const MAX_DEPTH: usize = 4;
/// Rounding and tuning move weights by less than this share, and unrelated ones differ by 1.4.
const COPY_ERROR: f64 = 0.25;
/// Configs and code are far shorter. A longer file is a vocabulary, which names no code.
const MAX_SEARCHED_BYTES: u64 = 2 << 20;

/// A pattern for whole names, in any case.
struct Names(Regex);

impl Names {
    fn new(pattern: &str) -> Self {
        Self(Regex::new(&format!("(?isx)^(?:{pattern})$")).expect("the patterns below are valid"))
    }

    fn has(&self, path: &Path) -> bool {
        path.file_name()
            .is_some_and(|name| self.0.is_match(&*name.to_string_lossy()).unwrap_or(false))
    }
}

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident = $pattern:literal;)+) => {
        $($(#[$doc])* static $name: LazyLock<Names> = LazyLock::new(|| Names::new($pattern));)+
    };
}

names! {
    /// What loaders read to build a model, its tokenizer and its processor.
    SETTINGS = r"
        ((generation|adapter|scheduler|sentence_\w+|\w*(tokenizer|processor|extractor))_)?config\.json
        | (config_sentence_transformers|modules|special_tokens_map|added_tokens
           |chat_template|normalizer|tekken|byte_maps|emoji|word_pronunciation|word_shape
           |speaker_embeddings_path)\.json
        | tokenizer(\.[\d.]+)?\.json | tokenizer\.model\.v\w+ | ((entity|source|target)_)?vocab(-src|-tgt)?\.(json|txt)
        | merges\.txt | bpe\.codes | (tokenizer|spiece|sentencepiece\.bpe)\.model | chat_template\.jinja";
    /// Likewise, but other work has such names too. They are copied, and deleted only to be overwritten.
    LIKELY_SETTINGS = r"
        configuration\.json | dict\.txt | .+\.(spm|tiktoken|tokenizer) | chat_template\w*\.jinja
        | (.*[^a-z])?(tokenizer|spiece|sentencepiece|spm?|bpe|vocab|tiktoken)([^a-z].*)?\.model
        | (modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py";
    PAPERS = r"
        (readme([-_.][a-z]{2}([-_][a-z]{2})?)? | use_policy | model_?card
         | ((model|code|weights|third_party)[-_])?(licen[cs]e|notice|copying)s?([-_](model|code|weights))?
        )(\.(md|txt|rst|pdf))?
        | (?-i:LICEN[CS]E)[-_.](?!key)[\w.-]+";
    /// These are the model's only if it names them.
    RESOURCES = r".+\.(model|jinja) | .*vocab.*\.(json|txt)";
    /// Folders that are part of a model although they hold no weights.
    PARTS = r"\d+_\w+ | \w*(tokenizer|processor|extractor)(_\d+)? | scheduler | additional_chat_templates";
    WEIGHTS = r".+\.(safetensors|bin|pt|pth|ckpt|onnx)(\.index\.json)?";
    /// What loaders call the weights in a model's folder.
    MODEL_FILES = r"((diffusion_)?pytorch_|adapter_)?model([-.].*)?";
    /// Files and folders that are named for a part of a model, and perhaps its version.
    PART_NAMES = r"
        (.*(projector|projection|connector|adapter|codec|vocoder|tokenizer|encoder|decoder|vae)
         | (.*[^a-z])?(head|mtp|linear|voice|speaker|spk))s?
        ([-_.](v?\d+|[0-9a-f]{8}|checkpoint\d+|model|weights|dict|[bf]+p?(16|32)))*
        (\.(safetensors|bin|pt|pth|ckpt|onnx))?";
    /// The same weights for another framework, if they lie beside a safetensors file.
    TWINS = r"((diffusion_)?pytorch_)?model([-.].*)?\.(bin|pt|pth|ckpt)(\.index\..*)? | consolidated.* | .*model.*\.onnx";
    /// Files and folders of training runs, of data and of exports.
    FOREIGN = r"(.*[^a-z])?(
        (?<![0-9a-f]{8}-)checkpoints?|ckpts?(?=[^a-z])|epoch|step|last|best|backup|old|optimizer|optim|scheduler(?=\.(pt|bin))
        |scaler|rng|states|trainer|training|train|val|valid|validation|eval|test|data|datasets?|cache
        |runs?|logs?|outputs|results|wandb|venv|original|metal|openvino|coreml|(?<!\.)onnx
        )([^a-z].*)?";
}

/// Whether only a model has a file of this name.
pub(super) fn is_setting(path: &Path) -> bool {
    SETTINGS.has(path)
}

/// All that lies below `folder` and is no folder, as paths within it. Links to folders are not followed.
/// A folder that `enters` rejects stands for its contents.
pub(super) fn walk(folder: &Path, enters: impl Fn(&Path) -> bool) -> Result<BTreeSet<PathBuf>> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![PathBuf::new()]);
    while let Some(inner) = pending.pop() {
        let entries = match fs::read_dir(folder.join(&inner)) {
            Ok(entries) => entries,
            Err(error) if inner == Path::new("") => return Err(Error::from(error).in_file(folder)),
            Err(_) => {
                found.insert(inner);
                continue;
            }
        };
        for entry in entries {
            let entry = entry?;
            let path = inner.join(entry.file_name());
            if entry.file_type()?.is_dir() && path.components().count() < MAX_DEPTH && enters(&path)
            {
                pending.push(path);
            } else {
                found.insert(path);
            }
        }
    }
    Ok(found)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// That of a config or of code, and otherwise nothing.
fn text_of(path: &Path) -> String {
    let is_short = path.metadata().is_ok_and(|status| status.len() <= MAX_SEARCHED_BYTES);
    let is_text = path.extension().is_some_and(|ending| ending == "json" || ending == "py");
    (is_short && is_text).then(|| fs::read_to_string(path).ok()).flatten().unwrap_or_default()
}

/// The Python files that a config names as `module.Class`, or that code imports relatively.
fn code_named_in(file: &Path, text: &str) -> Vec<PathBuf> {
    static IN_CONFIG: LazyLock<Names> =
        LazyLock::new(|| Names::new(r"(?:.*--)?([\w.]+)\.(?-i:[A-Z])\w*"));
    let mut modules = Vec::new();
    match file.extension().and_then(|ending| ending.to_str()) {
        Some("json") => modules.extend(text.split('"').filter_map(|string| {
            Some(IN_CONFIG.0.captures(string).ok()??.get(1)?.as_str().to_string())
        })),
        Some("py") => {
            for line in text.lines() {
                let Some(import) = line.trim_start().strip_prefix("from .") else { continue };
                let mut words = import.split([' ', ',', '(', ')']);
                let package = words.next().unwrap_or_default();
                modules.push(package.to_string());
                modules.extend(words.map(|name| format!("{package}.{name}")));
            }
        }
        _ => {}
    }
    let files = |module: String| {
        let path = parent(file).join(module.trim_start_matches('.').replace('.', "/"));
        [path.with_extension("py"), path.join("__init__.py")]
    };
    modules.into_iter().flat_map(files).collect()
}

/// Paths within the folder.
#[derive(Debug, Default)]
pub(super) struct Companions {
    pub copied: BTreeSet<PathBuf>,
    /// Those of them that are weights.
    pub weights: BTreeSet<PathBuf>,
    pub skipped: Vec<PathBuf>,
}

impl Source {
    /// The shards, their index and the config.
    pub(super) fn rewritten_files(&self) -> impl Iterator<Item = &str> {
        let shards = self.files.iter().map(|(name, _)| &name[..]);
        shards.chain(self.index.as_deref()).chain([config::FILE])
    }

    /// A link may lead anywhere, so it is followed only to what is plainly the same file: a blob of a
    /// cache, or a file of the link's own name that is part of a model.
    fn is_readable(&self, file: &Path) -> bool {
        let path = self.path.join(file);
        let Some(target) = path.canonicalize().ok().filter(|target| target.is_file()) else {
            return false;
        };
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let is_blob = parent(&target).ends_with("blobs")
            || name.split(|letter: char| !letter.is_ascii_hexdigit()).any(|run| run.len() >= 30);
        let is_by_the_shards = || {
            let shard = self.path.join(&self.files[0].0).canonicalize();
            shard.is_ok_and(|shard| parent(&shard).join(file) == target)
        };
        let is_common_name = name == config::FILE || PAPERS.has(&target);
        !path.is_symlink()
            || is_blob
            || (target.file_name() == file.file_name() && (!is_common_name || is_by_the_shards()))
    }

    /// Whether a safetensors file is mostly this model's tensors, in whatever type. A part in a folder of
    /// its own may have the model's architecture, so there the values must be near too.
    fn is_repeated_in(&self, file: &Path) -> bool {
        let Ok(other) = Source::open(&self.path.join(file), None) else { return false };
        let shared = other.weights.iter().filter_map(|theirs| {
            Some((self.weight(&theirs.name).filter(|own| own.shape() == theirs.shape())?, theirs))
        });
        let all: usize = other.weights.iter().map(Weight::bytes).sum();
        let are_near = |(own, theirs)| {
            first_distance([(self, own), (&other, theirs)])
                .is_some_and(|distance| distance.relative() < COPY_ERROR)
        };
        2 * shared.clone().map(|(_, theirs)| theirs.bytes()).sum::<usize>() > all
            && (parent(file) == Path::new("")
                || shared.max_by_key(|(own, _)| own.bytes()).is_some_and(are_near))
    }

    /// Whether a file's name or place shows it to be a part of the model. Data and training states have
    /// the same endings.
    fn is_a_part(&self, file: &Path) -> bool {
        let folder = parent(file);
        if folder == Path::new("") {
            return PART_NAMES.has(file);
        }
        let is_described = || {
            let folder = self.path.join(folder);
            (file.extension().is_some_and(|ending| ending == "safetensors")
                && folder.join(config::FILE).is_file())
                || Config::read(&folder).is_ok_and(|config| config.is_a_models())
        };
        folder.ends_with("voices")
            || ((MODEL_FILES.has(file) || PART_NAMES.has(file))
                && (PARTS.has(folder) || PART_NAMES.has(folder) || is_described()))
    }

    /// Weights that are parts or are `named`, and are neither copies of the shards nor what training leaves.
    fn further_weights<'a>(
        &self,
        files: &'a BTreeSet<PathBuf>,
        named: &BTreeSet<PathBuf>,
    ) -> Vec<&'a PathBuf> {
        let ends = |file: &Path, ending: &str| file.to_string_lossy().ends_with(ending);
        let with_safetensors: BTreeSet<_> = (files.iter())
            .filter(|file| ends(file, ".safetensors"))
            .map(|file| parent(file))
            .chain([Path::new("")])
            .collect();
        let is_copy = |file: &Path| {
            let is_part = PARTS.has(parent(file));
            (TWINS.has(file) && with_safetensors.contains(parent(file)))
                || shards::is_usual_name(&file.to_string_lossy())
                || (!is_part && ends(file, ".safetensors") && self.is_repeated_in(file))
        };
        let (indices, mut weights): (Vec<_>, Vec<_>) = (files.iter())
            .filter(|file| WEIGHTS.has(file) && !FOREIGN.has(file) && !is_copy(file))
            .partition(|file| ends(file, ".index.json"));
        weights.retain(|file| named.contains(*file) || self.is_a_part(file));
        let folders: BTreeSet<_> = weights.iter().map(|file| parent(file)).collect();
        weights.extend(
            indices
                .into_iter()
                .filter(|index| parent(index) != Path::new("") && folders.contains(parent(index))),
        );
        weights
    }

    pub(super) fn companions(&self) -> Result<Companions> {
        if !self.is_folder {
            return Ok(Companions::default());
        }
        let mut all = walk(&self.path, |inner| {
            let is_a_run = self.path.join(inner).join("trainer_state.json").exists();
            !is_hidden(inner) && !is_a_run && (PARTS.has(inner) || !FOREIGN.has(inner))
        })?;
        let rewritten: BTreeSet<_> = self.rewritten_files().map(Path::new).collect();
        all.retain(|file| !is_hidden(file) && !rewritten.contains(&**file));
        let readable: BTreeSet<_> =
            all.iter().filter(|file| self.is_readable(file)).cloned().collect();

        let (mut copied, mut named) = (BTreeSet::<PathBuf>::new(), BTreeSet::new());
        let mut pending = vec![PathBuf::from(config::FILE)];
        // What is copied may name more, so this goes on until nothing is added.
        loop {
            let weights = self.further_weights(&readable, &named);
            let with_weights: BTreeSet<_> =
                weights.iter().map(|file| parent(file)).chain([Path::new("")]).collect();
            let described = readable.iter().filter(|file| {
                let folder = parent(file);
                let is_usual =
                    [&SETTINGS, &LIKELY_SETTINGS, &PAPERS].iter().any(|names| names.has(file));
                (is_usual && (with_weights.contains(folder) || PARTS.has(folder)))
                    || (RESOURCES.has(file)
                        && (named.contains(*file) || folder.ends_with("additional_chat_templates")))
                    || (*file == Path::new(config::PARAMS) && self.config.is_mistrals)
                    || *file == Path::new("custom_generate/generate.py")
            });
            let found = weights.iter().copied().chain(described);
            pending.extend(found.filter(|file| copied.insert((*file).clone())).cloned());
            if pending.is_empty() {
                let skipped = all.difference(&copied).cloned().collect();
                let weights = weights.into_iter().cloned().collect();
                return Ok(Companions { copied, weights, skipped });
            }
            while let Some(file) = pending.pop() {
                let text = text_of(&self.path.join(&file));
                // Code may put its folder first, as in `f"{folder}/head.pt"`.
                let paths = text
                    .split(['"', '\'', '}'])
                    .map(|string| parent(&file).join(string.trim_start_matches(['.', '/'])));
                named.extend(paths.filter(|path| readable.contains(path)));
                for code in code_named_in(&file, &text) {
                    let is_inside =
                        code.components().all(|part| matches!(part, Component::Normal(_)));
                    if is_inside && readable.contains(&code) && copied.insert(code.clone()) {
                        pending.push(code);
                    }
                }
            }
        }
    }
}
