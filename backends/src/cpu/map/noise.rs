//! The random bits of a patch, from one call of Threefry for every four columns.

use fearless_simd::{Level, dispatch};
use samebits_core::threefry;

use super::terms::Patch;

/// A task's memory for them. It stays empty unless the function is random.
#[derive(Default)]
pub(super) struct Noise {
    words: Vec<[u32; 2]>,
    bits: Vec<u16>,
}

impl Noise {
    /// The [`samebits_core::random_bits`] of each position, row after row.
    pub fn draw(&mut self, level: Level, key: [u32; 2], Patch { rows, cols }: &Patch) -> &[u16] {
        let quads = (cols.start / 4) as u32..cols.end.div_ceil(4) as u32;
        // The counters of all rows form one line, so that narrow rows fill the vectors too.
        self.words.clear();
        for row in rows.clone() {
            self.words.extend(quads.clone().map(|quad| [row as u32, quad]));
        }
        let words = &mut self.words[..];
        dispatch!(level, _simd => for words in words.iter_mut() {
            *words = threefry(key, *words);
        });
        self.bits.clear();
        for row in bytemuck::cast_slice::<_, u16>(words).chunks_exact(4 * quads.len()) {
            self.bits.extend_from_slice(&row[cols.start % 4..][..cols.len()]);
        }
        &self.bits
    }
}
