//! The bytes that a run learns from, and the windows that it cuts from them.

use std::path::Path;

use samebits_core::{DType, Error, Result, ensure, host};

use super::corpus;
use crate::digest::Digest;
use crate::nn::generator::bits;

/// The most windows that the held-out loss is taken over.
const HELD_OUT_WINDOWS: usize = 128;
const PROMPT_BYTES: usize = 16;

/// Bytes in any encoding. The last tenth is held out.
pub struct Text {
    bytes: Vec<u8>,
    /// For people.
    pub(super) name: String,
    pub(super) digest: String,
}

/// Tokens as [sequence, batch], each with the one that follows it.
pub(super) struct Windows {
    pub shape: [usize; 2],
    pub inputs: Vec<u32>,
    pub targets: Vec<i64>,
}

fn windows(
    bytes: &[u8],
    shape @ [sequence, batch]: [usize; 2],
    start: impl Fn(usize) -> usize,
) -> Result<Windows> {
    let (mut inputs, mut targets) =
        (host::zeroed(sequence * batch)?, host::zeroed(sequence * batch)?);
    for item in 0..batch {
        for (position, pair) in bytes[start(item)..].windows(2).take(sequence).enumerate() {
            (inputs[position * batch + item], targets[position * batch + item]) =
                (pair[0].into(), pair[1].into());
        }
    }
    Ok(Windows { shape, inputs, targets })
}

impl Text {
    fn new(name: String, bytes: Vec<u8>) -> Self {
        let mut digest = Digest::default();
        digest.add(DType::U8, &[bytes.len()], &bytes);
        Self { bytes, name, digest: digest.hex() }
    }

    /// The built-in corpus.
    pub fn generated() -> Self {
        Self::new("the built-in corpus".into(), corpus::generate())
    }

    /// Any file, or a pipe.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let status = std::fs::metadata(path)?;
            ensure!(!status.is_dir(), Io, "this is a folder; expected a text file");
            host::ensure_available(status.len() as usize)?;
            Ok(std::fs::read(path)?)
        };
        Ok(Self::new(
            path.display().to_string(),
            read().map_err(|error: Error| error.in_file(path))?,
        ))
    }

    /// Each part needs one window, and the byte after it.
    pub(super) fn ensure_long_enough(&self, sequence: usize) -> Result<()> {
        let (name, len, needed) = (&self.name, self.bytes.len(), 2 * (sequence + 1));
        ensure!(len > 0, Malformed, "{name} is empty");
        ensure!(
            len >= needed,
            Malformed,
            "{name} is too short: it has {len} bytes, and a sequence of {sequence} needs {needed}"
        );
        Ok(())
    }

    fn parts(&self, sequence: usize) -> (&[u8], &[u8]) {
        self.bytes.split_at(self.bytes.len() - (self.bytes.len() / 10).max(sequence + 1))
    }

    /// Windows at random places.
    pub(super) fn training_batch(
        &self,
        key: [u32; 2],
        shape @ [sequence, _]: [usize; 2],
    ) -> Result<Windows> {
        let (bytes, _) = self.parts(sequence);
        windows(bytes, shape, |item| {
            (bits(key, item as u64) % (bytes.len() - sequence) as u64) as usize
        })
    }

    /// Windows that are evenly spread and do not overlap.
    pub(super) fn held_out_batches(&self, [sequence, batch]: [usize; 2]) -> Result<Vec<Windows>> {
        let (_, bytes) = self.parts(sequence);
        let count = ((bytes.len() - 1) / sequence).min(HELD_OUT_WINDOWS);
        let start = |index: usize| (bytes.len() - 1) / count * index;
        (0..count)
            .step_by(batch)
            .map(|first| {
                windows(bytes, [sequence, batch.min(count - first)], |item| start(first + item))
            })
            .collect()
    }

    pub(super) fn prompt(&self, sequence: usize) -> &[u8] {
        &self.parts(sequence).1[..PROMPT_BYTES.min(sequence)]
    }
}
