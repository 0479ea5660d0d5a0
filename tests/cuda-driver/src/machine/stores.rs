//! A warp's bulk stores that may still be reading shared memory.

use super::{Accessor, Lanes, Mask, lanes_of};

struct Store {
    issuer: Accessor,
    /// Among its lane's groups.
    group: u32,
    /// Among the warp's stores, from 1.
    number: u32,
}

#[derive(Default)]
pub struct BulkStores {
    pending: Vec<Store>,
    committed: Lanes<u32>,
    started: u32,
}

impl BulkStores {
    /// Returns its number.
    pub fn start(&mut self, issuer: Accessor) -> u32 {
        self.started += 1;
        self.pending.push(Store {
            issuer,
            group: self.committed[issuer.lane()],
            number: self.started,
        });
        self.started
    }

    pub fn commit(&mut self, lanes: Mask) {
        lanes_of(lanes).for_each(|lane| self.committed[lane] += 1);
    }

    /// Ends these lanes' committed groups, but for the newest `pending`. Returns the number up to
    /// which all stores have ended.
    pub fn wait(&mut self, lanes: Mask, pending: u32) -> u32 {
        self.pending.retain(|Store { issuer, group, .. }| {
            issuer.lanes & lanes == 0 || self.committed[issuer.lane()] - group <= pending
        });
        self.pending.first().map_or(self.started, |store| store.number - 1)
    }

    pub fn unawaited(&self) -> Option<Accessor> {
        self.pending.first().map(|store| store.issuer)
    }
}
