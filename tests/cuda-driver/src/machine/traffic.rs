//! A launch's accesses to global memory: where they go, and how much they fetch.

use std::ops::Range;

use super::{ALL_LANES, Counts, LANES, Lanes, Mask, first_lane, lanes_of};
use crate::footprint::{ByteSet, Footprint, Touch};

#[derive(Default)]
pub struct Traffic {
    touched: [ByteSet; 3],
    /// What each running block has loaded. There are none unless launches are logged.
    by_block: Vec<ByteSet>,
    loaded: u64,
}

impl Traffic {
    pub fn prepare(&mut self, counted_blocks: usize) {
        self.by_block.resize_with(counted_blocks, ByteSet::default);
    }

    #[inline]
    fn mark(&mut self, block: usize, touch: Touch, bytes: Range<u64>) {
        if let (Touch::Read, Some(set)) = (touch, self.by_block.get_mut(block)) {
            set.insert(bytes.clone());
        }
        self.touched[touch as usize].insert(bytes);
    }

    pub fn note(&mut self, block: usize, touch: Touch, address: u64, len: u64) {
        self.loaded += if touch == Touch::Read { len } else { 0 };
        self.mark(block, touch, address..address + len);
    }

    /// As `note` for each lane. Neighbours mostly touch neighbouring bytes, which are marked at once.
    #[inline]
    pub fn note_lanes(
        &mut self,
        block: usize,
        touch: Touch,
        lanes: Mask,
        addresses: &Lanes<u64>,
        len: u64,
    ) {
        self.loaded += if touch == Touch::Read { len * u64::from(lanes.count_ones()) } else { 0 };
        let first = addresses[first_lane(lanes)];
        let gaps =
            |gaps, lane: usize| gaps | addresses[lane].wrapping_sub(addresses[lane - 1]) ^ len;
        if lanes == ALL_LANES && (1..LANES).fold(0, gaps) == 0 {
            return self.mark(block, touch, first..first + len * LANES as u64);
        }
        let mut run = first..first;
        for address in lanes_of(lanes).map(|lane| addresses[lane]) {
            if !(run.start..=run.end).contains(&address) {
                self.mark(block, touch, std::mem::replace(&mut run, address..address));
            }
            run.end = run.end.max(address + len);
        }
        self.mark(block, touch, run);
    }

    /// The running blocks have ended.
    pub fn count(&mut self, counts: &mut Counts) {
        let ranges = self.by_block.iter_mut().flat_map(ByteSet::take_ranges);
        counts.read += ranges.map(|range| range.end - range.start).sum::<u64>();
        counts.loaded += std::mem::take(&mut self.loaded);
    }

    /// The launch has ended.
    pub fn take_footprint(&mut self) -> Footprint {
        Footprint::take(&mut self.touched)
    }
}
