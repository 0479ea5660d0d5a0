//! The counter-based generator behind dropout and initialisation.

/// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs no wide product,
/// which WGSL lacks.
#[inline(always)]
pub fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    #[inline(always)]
    fn round([low, high]: [u32; 2], rotation: u32) -> [u32; 2] {
        let sum = low.wrapping_add(high);
        [sum, high.rotate_left(rotation) ^ sum]
    }
    #[inline(always)]
    fn group(state: [u32; 2], [a, b, c, d]: [u32; 4], key: [u32; 2], count: u32) -> [u32; 2] {
        let [low, high] = round(round(round(round(state, a), b), c), d);
        [low.wrapping_add(key[0]), high.wrapping_add(key[1]).wrapping_add(count)]
    }
    const ODD: [u32; 4] = [13, 15, 26, 6];
    const EVEN: [u32; 4] = [17, 29, 16, 24];
    let [first, second] = key;
    let parity = first ^ second ^ 0x1BD1_1BDA;
    let state = [counter[0].wrapping_add(first), counter[1].wrapping_add(second)];
    let state = group(state, ODD, [second, parity], 1);
    let state = group(state, EVEN, [parity, first], 2);
    let state = group(state, ODD, [first, second], 3);
    let state = group(state, EVEN, [second, parity], 4);
    group(state, ODD, [parity, first], 5)
}

/// The 16 random bits of an element. One call of [`threefry`], at (row, column / 4), serves four columns.
pub fn random_bits(key: [u32; 2], row: u32, col: u32) -> u16 {
    let [low, high] = threefry(key, [row, col / 4]).map(u64::from);
    ((high << 32 | low) >> (16 * (col % 4))) as u16
}

#[cfg(test)]
mod tests {
    use super::threefry;

    /// The known answers that the authors publish with Random123.
    #[test]
    fn it_gives_the_published_answers() {
        assert_eq!(threefry([0; 2], [0; 2]), [0x6B20_0159, 0x99BA_4EFE]);
        assert_eq!(threefry([u32::MAX; 2], [u32::MAX; 2]), [0x1CB9_96FC, 0xBB00_2BE7]);
        let (key, counter) = ([0x1319_8A2E, 0x0370_7344], [0x243F_6A88, 0x85A3_08D3]);
        assert_eq!(threefry(key, counter), [0xC492_3A9C, 0x483D_F7A0]);
    }
}
