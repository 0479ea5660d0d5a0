//! The bytes of global memory that an operation touches.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    Read,
    Write,
    Atomic,
}

impl Touch {
    const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Atomic];

    pub fn verb(self) -> &'static str {
        ["reads", "writes", "atomically updates"][self as usize]
    }

    fn conflicts_with(self, other: Self) -> bool {
        self != other || self == Self::Write
    }
}

/// For each kind of touch, ranges in the order of their starts.
#[derive(Default)]
pub struct Footprint([Vec<Range<u64>>; 3]);

impl Footprint {
    pub fn with(mut self, touch: Touch, address: u64, len: u64) -> Self {
        let ranges = &mut self.0[touch as usize];
        ranges
            .insert(ranges.partition_point(|range| range.start < address), address..address + len);
        self
    }

    /// Empties the sets, which are by kind of touch.
    pub fn take(sets: &mut [ByteSet; 3]) -> Self {
        Self(sets.each_mut().map(ByteSet::take_ranges))
    }

    /// A byte that the two must not touch at the same time, and how each touches it.
    pub fn conflict(&self, other: &Self) -> Option<(u64, [Touch; 2])> {
        let pairs = Touch::ALL.into_iter().flat_map(|own| Touch::ALL.map(|theirs| [own, theirs]));
        pairs.filter(|[own, theirs]| own.conflicts_with(*theirs)).find_map(|[own, theirs]| {
            Some((overlap(&self.0[own as usize], &other.0[theirs as usize])?, [own, theirs]))
        })
    }
}

fn overlap(mut a: &[Range<u64>], mut b: &[Range<u64>]) -> Option<u64> {
    loop {
        match (a.first()?, b.first()?) {
            (left, right) if left.end <= right.start => a = &a[1..],
            (left, right) if right.end <= left.start => b = &b[1..],
            (left, right) => return Some(left.start.max(right.start)),
        }
    }
}

const WORD: u64 = u64::BITS as u64;
const PAGE_WORDS: u64 = 64;
const RECENT_PAGES: usize = 32;

/// A bit for each byte, in pages that exist once they are touched.
#[derive(Default)]
pub struct ByteSet {
    pages: Vec<[u64; PAGE_WORDS as usize]>,
    /// From a page's number to its place in `pages`.
    places: BTreeMap<u64, usize>,
    recent: [Option<(u64, usize)>; RECENT_PAGES],
}

impl ByteSet {
    #[inline]
    pub fn insert(&mut self, Range { mut start, end }: Range<u64>) {
        while start < end {
            let (word, bit) = (start / WORD, start % WORD);
            let (count, place) = ((end - start).min(WORD - bit), self.place(word / PAGE_WORDS));
            self.pages[place][(word % PAGE_WORDS) as usize] |= u64::MAX >> (WORD - count) << bit;
            start += count;
        }
    }

    #[inline]
    fn place(&mut self, number: u64) -> usize {
        let recent = &mut self.recent[number as usize % RECENT_PAGES];
        if let Some((_, place)) = recent.filter(|&(known, _)| known == number) {
            return place;
        }
        let place = *self.places.entry(number).or_insert_with(|| {
            self.pages.push([0; _]);
            self.pages.len() - 1
        });
        recent.insert((number, place)).1
    }

    /// Empties the set.
    pub fn take_ranges(&mut self) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (number, place) in std::mem::take(&mut self.places) {
            for (word, mut bits) in (number * PAGE_WORDS..).zip(self.pages[place]) {
                while bits != 0 {
                    let first = bits.trailing_zeros();
                    let count = (bits >> first).trailing_ones();
                    bits &= u64::MAX.unbounded_shl(first + count);
                    let start = word * WORD + u64::from(first);
                    match ranges.last_mut() {
                        Some(last) if last.end == start => last.end += u64::from(count),
                        _ => ranges.push(start..start + u64::from(count)),
                    }
                }
            }
        }
        self.pages.clear();
        self.recent = [None; _];
        ranges
    }
}
