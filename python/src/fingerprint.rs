//! Tells whether an array has changed, at the speed of reading it.

use pyo3::prelude::*;
use samebits_backends::threads;
use samebits_core::host;
use samebits_engine::sharing;
use twox_hash::XxHash3_128;

use crate::run::run;
use crate::tensor::Tensor;

const PIECE_BYTES: usize = 256 << 10;

/// 128 bits of a hash, for a tensor on the host. It guards against accidents, and is never stored.
#[pyfunction]
pub fn fingerprint(py: Python<'_>, tensor: Tensor) -> PyResult<[u64; 2]> {
    run(py, || {
        let pieces = host::slice::<u8>(sharing::elements(&tensor.0)?)?.chunks(PIECE_BYTES);
        let mut hashes = vec![[0; 16]; pieces.len()];
        threads::each(pieces.zip(&mut hashes), |(piece, hash)| {
            *hash = XxHash3_128::oneshot(piece).to_le_bytes()
        });
        let hash = XxHash3_128::oneshot(hashes.as_flattened());
        Ok([hash as u64, (hash >> 64) as u64])
    })
}
