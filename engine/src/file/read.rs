//! Reads safetensors files one tensor at a time, and says what is wrong with those that are not.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use safetensors::tensor::{Metadata as Header, TensorInfo};
use samebits_core::{Error, Result, ensure, host};

use super::positioned::read_at;
use super::{HostTensor, Metadata, dtype_of};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// What changes when a file is written or replaced.
type Stamp = (u64, Option<SystemTime>);

fn stamp_of(status: &fs::Metadata) -> Stamp {
    (status.len(), status.modified().ok())
}

/// A safetensors file whose header has been checked against its length. It is open only while it is read,
/// since a model may have more shards than a process may have open files.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: Mutex<Weak<File>>,
    stamp: Stamp,
    data_start: u64,
    /// What it holds.
    pub entries: BTreeMap<String, TensorInfo>,
    /// Its metadata.
    pub metadata: Metadata,
}

impl TensorFile {
    /// Reads the header. Every error of this type names the file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_unnamed(path).map_err(|error| error.in_file(path))
    }

    fn open_unnamed(path: &Path) -> Result<Self> {
        // Asked first, because opening a pipe would wait for its writer.
        let status = fs::metadata(path)?;
        ensure!(!status.is_dir(), Io, "this is a folder; expected a safetensors file");
        ensure!(status.is_file(), Io, "this is not a regular file");
        let (mut file, length) = (File::open(path)?, status.len());
        let mut start = Vec::new();
        file.by_ref().take(64).read_to_end(&mut start)?;
        let header_bytes = header_length(&start, length)?;

        let mut json = host::zeroed(header_bytes as usize)?;
        file.seek(SeekFrom::Start(8))?;
        file.read_exact(&mut json)?;
        let header: Header = serde_json::from_slice(&json).map_err(|error| {
            Error::Malformed(format!("the safetensors header is invalid: {error}"))
        })?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(
            length == expected,
            Malformed,
            "the file is {}: it has {length} bytes, and its header describes {expected}",
            if length < expected { "truncated" } else { "too long" }
        );
        Ok(Self {
            path: path.into(),
            file: Mutex::default(),
            stamp: stamp_of(&status),
            data_start,
            entries: header
                .tensors()
                .into_iter()
                .map(|(name, info)| (name, info.clone()))
                .collect(),
            metadata: header.metadata().clone().into_iter().flatten().collect(),
        })
    }

    /// Reads share this handle for as long as it is kept.
    pub fn handle(&self) -> Result<Arc<File>> {
        let mut shared = host::lock(&self.file);
        if let Some(file) = shared.upgrade() {
            return Ok(file);
        }
        let open = || {
            let file = File::open(&self.path)?;
            ensure!(
                stamp_of(&file.metadata()?) == self.stamp,
                Io,
                "this changed while it was read"
            );
            Ok(Arc::new(file))
        };
        open()
            .inspect(|file| *shared = Arc::downgrade(file))
            .map_err(|error| error.in_file(&self.path))
    }

    /// The bytes of an entry, whatever its type.
    pub fn bytes(&self, entry: &TensorInfo) -> Result<Vec<u8>> {
        self.part(entry, 0..entry.data_offsets.1 - entry.data_offsets.0)
    }

    /// Some of them.
    pub fn part(&self, entry: &TensorInfo, range: Range<usize>) -> Result<Vec<u8>> {
        let read = || {
            let mut bytes = host::zeroed(range.len())?;
            read_at(
                &*self.handle()?,
                self.data_start + (entry.data_offsets.0 + range.start) as u64,
                &mut bytes,
            )?;
            Result::<_>::Ok(bytes)
        };
        read().map_err(|error| error.in_file(&self.path))
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        let missing =
            || Error::Malformed(format!("there is no tensor {name:?}")).in_file(&self.path);
        let entry = self.entries.get(name).ok_or_else(missing)?;
        let dtype = dtype_of(entry.dtype).ok_or_else(|| {
            Error::Type(format!("{name} is {}, which no op takes", entry.dtype)).in_file(&self.path)
        })?;
        Ok(HostTensor { dtype, shape: entry.shape.clone(), bytes: self.bytes(entry)? })
    }
}

/// The length of the header, from the first bytes of a file that is `length` long.
fn header_length(start: &[u8], length: u64) -> Result<u64> {
    let Some((prefix, [first, ..])) = start.split_first_chunk() else {
        let state =
            if length == 0 { "empty".into() } else { format!("truncated: it has {length} bytes") };
        return Err(Error::Malformed(format!("the file is {state}")));
    };
    let header_bytes = u64::from_le_bytes(*prefix);
    if header_bytes > MAX_HEADER_BYTES || !(*first == b'{' || first.is_ascii_whitespace()) {
        let what = if start.starts_with(b"version https://git-lfs") {
            "a Git LFS pointer; fetch the real file with `git lfs pull`"
        } else if matches!(start, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) {
            "a pickle or a zip archive, as torch.save writes; save the tensors as safetensors"
        } else {
            "not a safetensors file"
        };
        return Err(Error::Malformed(format!("this is {what}")));
    }
    ensure!(
        header_bytes <= length.saturating_sub(8),
        Malformed,
        "the file is truncated: it has {length} bytes, and its header alone needs {}",
        8 + header_bytes
    );
    Ok(header_bytes)
}
