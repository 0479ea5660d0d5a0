//! Fingerprints of results.

use samebits_core::DType;
use sha2::{Digest as _, Sha256};

/// SHA-256 over a sequence of tensors. Each adds the line `dtype shape`, as in `f32 [2, 3]`, and
/// then its bytes.
#[derive(Default)]
pub struct Digest(Sha256);

impl Digest {
    /// Takes in one tensor.
    pub fn add(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) {
        let dimensions: Vec<_> = shape.iter().map(usize::to_string).collect();
        self.0.update(format!("{dtype} [{}]\n", dimensions.join(", ")));
        self.0.update(bytes);
    }

    /// The digest of all that it has taken in.
    pub fn hex(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
