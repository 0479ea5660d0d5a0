//! The counter-based generator behind dropout and initialisation.

use crate::formula::{Steps, Word};

/// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs no wide product,
/// which WGSL lacks.
#[inline(always)]
pub fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    let [low, high] =
        threefry_steps([Word(key[0]), Word(key[1])], [Word(counter[0]), Word(counter[1])]);
    [low.0, high.0]
}

/// The same, inside a formula.
#[inline(always)]
pub fn threefry_steps<S: Steps>(key: [Word<S>; 2], counter: [Word<S>; 2]) -> [Word<S>; 2] {
    type State<S> = [Word<S>; 2];
    #[inline(always)]
    fn round<S: Steps>([low, high]: State<S>, rotation: u32) -> State<S> {
        let sum = low.plus(high);
        [sum, (high << rotation | high >> (32 - rotation)) ^ sum]
    }
    #[inline(always)]
    fn group<S: Steps>(
        state: State<S>,
        [a, b, c, d]: [u32; 4],
        key: State<S>,
        count: u32,
    ) -> State<S> {
        let [low, high] = round(round(round(round(state, a), b), c), d);
        [low.plus(key[0]), high.plus(key[1].plus(count))]
    }
    const ODD: [u32; 4] = [13, 15, 26, 6];
    const EVEN: [u32; 4] = [17, 29, 16, 24];
    let [first, second] = key;
    let parity = first ^ second ^ 0x1BD1_1BDA;
    let state = [counter[0].plus(first), counter[1].plus(second)];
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
