//! `samebits quantize`, `dequantize` and `inspect`.

pub(super) mod inspect;
pub(super) mod rewrite;

use std::path::PathBuf;

use clap::Args;
use samebits_checkpoint::{Source, Watcher, Weight};
use samebits_core::Result;
use samebits_engine::Device;

use super::{interrupt, terminal};

#[derive(Args)]
struct Input {
    /// A safetensors file, or a Hugging Face model folder
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The blocks of an FP8 source that does not tell, such as 128x128
    #[arg(long, value_name = "RxC")]
    source_block: Option<String>,
    /// No byte depends on it [default: $SAMEBITS_BACKEND, or cpu, since files are what takes time]
    #[arg(long, value_name = "B")]
    backend: Option<String>,
}

impl Input {
    fn open(&self) -> Result<(Source, Device)> {
        let source =
            Source::open(&self.source, self.source_block.as_deref().map(str::parse).transpose()?)?;
        let name = self
            .backend
            .clone()
            .or_else(|| std::env::var("SAMEBITS_BACKEND").ok().filter(|name| !name.is_empty()));
        Ok((source, Device::open(name.as_deref().unwrap_or("cpu"))?))
    }
}

fn total_bytes<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> usize {
    weights.into_iter().map(Weight::bytes).sum()
}

pub(super) fn with_progress<T>(source: &Source, work: impl FnOnce(Watcher<'_>) -> T) -> T {
    let progress = terminal::progress_in_bytes(total_bytes(&source.weights));
    work(&|bytes| {
        progress.inc(bytes as u64);
        !interrupt::has_come()
    })
}
