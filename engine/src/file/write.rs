//! Writes files that appear whole or not at all.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use samebits_core::op::product;
use samebits_core::{Error, Result};
use serde_json::json;

use super::{FileKind, Metadata, Tensors, stored_type};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// A tensor as a header lists it.
#[derive(Debug, Clone)]
pub struct Entry {
    /// Its key.
    pub name: String,
    /// Its type.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
}

impl Entry {
    /// Its size in the file.
    pub fn bytes(&self) -> usize {
        product(&self.shape) * self.dtype.bitsize() / 8
    }
}

/// The start of a file, and where in the file each entry begins. They depend on the contents alone. (The
/// safetensors crate orders metadata at random.)
pub fn header(entries: &[Entry], metadata: &Metadata) -> (Vec<u8>, Vec<u64>) {
    // Widest first, so that every tensor is aligned.
    let mut ordered: Vec<_> = entries.iter().enumerate().collect();
    ordered.sort_by_key(|(_, entry)| Reverse(entry.dtype.bitsize()));
    let (mut header, mut starts, mut end) =
        (json!({ "__metadata__": metadata }), vec![0; entries.len()], 0);
    for (index, entry) in ordered {
        (starts[index], end) = (end, end + entry.bytes() as u64);
        header[&entry.name] = json!({ "dtype": entry.dtype, "shape": entry.shape, "data_offsets": [starts[index], end] });
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let header = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
    starts.iter_mut().for_each(|start| *start += header.len() as u64);
    (header, starts)
}

fn parts<'a>(tensors: &'a Tensors, metadata: &Metadata) -> (Vec<u8>, Vec<&'a [u8]>) {
    let entries = tensors.iter().map(|(name, tensor)| Entry {
        name: name.clone(),
        dtype: stored_type(tensor.dtype),
        shape: tensor.shape.clone(),
    });
    let (header, starts) = header(&entries.collect::<Vec<_>>(), metadata);
    let mut data: Vec<_> = starts.into_iter().zip(tensors.values()).collect();
    data.sort_by_key(|(start, _)| *start);
    (header, data.into_iter().map(|(_, tensor)| &tensor.bytes[..]).collect())
}

/// Writes a safetensors file, of the kind that its metadata shows.
pub fn save(path: &Path, tensors: &Tensors, metadata: &Metadata) -> Result<()> {
    let (header, data) = parts(tensors, metadata);
    replace(path, FileKind::of_metadata(metadata), [&header[..]].into_iter().chain(data))
}

/// The bytes of that file.
pub fn serialize(tensors: &Tensors, metadata: &Metadata) -> Vec<u8> {
    let (header, data) = parts(tensors, metadata);
    [header, data.concat()].concat()
}

/// Writes a file of this kind from its parts. Nothing of another kind is replaced.
pub fn replace<'a>(
    path: &Path,
    kind: FileKind,
    parts: impl IntoIterator<Item = &'a [u8]>,
) -> Result<()> {
    kind.ensure_may_replace(path)?;
    write_and_rename(path, parts.into_iter()).map_err(|error| Error::from(error).in_file(path))
}

fn write_and_rename<'a>(path: &Path, mut parts: impl Iterator<Item = &'a [u8]>) -> io::Result<()> {
    // A link stays a link, and a file keeps its permissions.
    let path = &link_target(path)?;
    let mut partial = partial_for(path)?;
    if let Ok(old) = path.metadata() {
        // Some file systems have none to set.
        let _ = partial.as_file().set_permissions(old.permissions());
    }
    parts.try_for_each(|part| partial.as_file_mut().write_all(part))?;
    partial.as_file().sync_all()?;
    partial.persist(path).map_err(|error| error.error)?;
    flush_folder(&path.with_file_name("."));
    Ok(())
}

/// Makes a folder's entries outlast a power cut. Windows and some file systems cannot, and need not.
pub fn flush_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// The file that `path` leads to, which need not exist yet.
pub fn link_target(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_path_buf();
    for _ in 0..MOST_LINKS {
        match path.read_link() {
            Ok(target) => path = path.with_file_name("").join(target),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::other("this link leads back to itself"))
}

/// Fails if a file of this kind could not be written to `path`, and leaves that as it is.
pub fn ensure_writable(path: &Path, kind: FileKind) -> Result<()> {
    kind.ensure_may_replace(path)?;
    let partial = link_target(path).and_then(|target| partial_for(&target));
    partial.map(drop).map_err(|error| Error::from(error).in_file(path))
}

/// An empty file beside `path`.
fn partial_for(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    // `file_name` overlooks a final slash or dot.
    let ends_in =
        |name: &OsStr| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes());
    if !path.file_name().is_some_and(ends_in) {
        return Err(io::Error::other("this names a folder; expected the name of a file"));
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(".samebits-").suffix(".partial");
    // Temporary files are private by default; a result should follow the umask like any other.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    // Its error would name the temporary file, which means nothing to the user.
    let created = builder.tempfile_in(path.parent().unwrap_or(Path::new(".")));
    created.map_err(|error| io::Error::other(format!("cannot be created: {}", error.kind())))
}
