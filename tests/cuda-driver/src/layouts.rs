//! Fragment layouts, swizzles and descriptor fields, generated from CuTe by `layouts.cpp`.
//!
//! A fragment table gives, for each thread and value, the (row, column) in the matrix. B is N × K.

/// A shared-memory layout, in atoms of eight rows. Those run along K, or along MN if it is transposed.
pub struct Swizzle {
    /// The code in a matrix descriptor.
    pub layout_type: u64,
    pub row_bytes: u32,
    /// Whether a transposed matrix has its atoms the leading offset apart along MN, and the stride
    /// offset apart along K. If not, it is the reverse.
    pub leads_along_mn: bool,
    chunks: [u8; 64],
}

impl Swizzle {
    /// Where the 16-byte chunk at this shared address is really kept.
    pub fn apply(&self, address: u32) -> u32 {
        address & !1023 | (u32::from(self.chunks[address as usize / 16 % 64]) * 16)
    }
}

pub fn field(descriptor: u64, mask: u64) -> u64 {
    (descriptor & mask) >> mask.trailing_zeros()
}

include!(concat!(env!("OUT_DIR"), "/layouts.rs"));
