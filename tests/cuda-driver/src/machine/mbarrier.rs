//! mbarrier objects: phases that end when all arrivals and all expected bytes have come.

use super::clocks::{Clock, MAX_MBARRIERS};
use super::cluster::Cluster;
use super::{Access, Accessor};
use crate::fault::{Checked, Kind};

const MAX_COUNT: u32 = (1 << 20) - 1;

struct Mbarrier {
    block: usize,
    address: u64,
    /// The thread and epoch of `mbarrier.init`.
    origin: (usize, u32),
    arrivals: u32,
    missing_arrivals: u32,
    missing_bytes: i64,
    completed_phases: u32,
    /// What all arrivals so far have released, and what those of completed phases have.
    gathered: Clock,
    published: Clock,
    /// The latest bulk copy and its phase, until someone waits for that phase.
    unawaited: Option<(Accessor, u32)>,
}

#[derive(Default)]
pub struct Mbarriers(Vec<Mbarrier>);

impl Mbarriers {
    pub fn reset(&mut self) {
        self.0.clear();
    }

    fn position(&self, block: usize, address: u64) -> Option<usize> {
        self.0.iter().position(|mbarrier| (mbarrier.block, mbarrier.address) == (block, address))
    }

    pub fn unawaited_copy(&self) -> Option<Accessor> {
        self.0.iter().find_map(|mbarrier| Some(mbarrier.unawaited?.0))
    }
}

impl Cluster {
    pub fn init_mbarrier(&mut self, who: Accessor, address: u64, arrivals: u32) -> Checked {
        let block = self.block_of(who.warp);
        let illegal = |detail: String| Err(Kind::IllegalOperand.at(who.lane(), detail));
        if !address.is_multiple_of(8) {
            return Err(
                Kind::Misaligned.at(who.lane(), format!("an mbarrier at shared address {address}"))
            );
        }
        if !(1..=MAX_COUNT).contains(&arrivals) {
            return illegal(format!("an mbarrier cannot expect {arrivals} arrivals"));
        }
        if self.mbarriers.position(block, address).is_some() {
            return illegal(format!(
                "the mbarrier at shared address {address} is initialised twice"
            ));
        }
        if self.mbarriers.0.len() == MAX_MBARRIERS {
            return illegal(format!("only {MAX_MBARRIERS} mbarriers a cluster are emulated"));
        }
        self.access(block, who, Access::MbarrierInit, address, 8)?;
        self.mbarriers.0.push(Mbarrier {
            block,
            address,
            origin: (who.thread(), self.clocks.epoch(who.warp)),
            arrivals,
            missing_arrivals: arrivals,
            missing_bytes: 0,
            completed_phases: 0,
            gathered: self.clocks.blank(),
            published: self.clocks.blank(),
            unawaited: None,
        });
        Ok(())
    }

    pub fn find_mbarrier(&self, who: Accessor, block: usize, address: u64) -> Checked<usize> {
        let Some(index) = self.mbarriers.position(block, address) else {
            let detail = format!("no mbarrier has been initialised at shared address {address}");
            return Err(Kind::IllegalOperand.at(who.lane(), detail));
        };
        let (thread, epoch) = self.mbarriers.0[index].origin;
        if !who.follows(&self.clocks, thread, epoch) {
            let detail =
                format!("no barrier separates this from the mbarrier.init of thread {thread}");
            return Err(Kind::Race.at(who.lane(), detail));
        }
        Ok(index)
    }

    fn settle(&mut self, index: usize) {
        let mbarrier = &mut self.mbarriers.0[index];
        if mbarrier.missing_arrivals == 0 && mbarrier.missing_bytes == 0 {
            mbarrier.missing_arrivals = mbarrier.arrivals;
            mbarrier.completed_phases += 1;
            mbarrier.gathered[self.clocks.bulk_copy(index)] = mbarrier.completed_phases;
            mbarrier.published.clone_from(&mbarrier.gathered);
        }
        self.progressed = true;
    }

    /// Returns the phase arrived in, as the opaque state.
    pub fn arrive(&mut self, who: Accessor, index: usize, count: u32, bytes: u32) -> Checked<u64> {
        self.note_guest(self.mbarriers.0[index].block, who);
        let mbarrier = &mut self.mbarriers.0[index];
        if count == 0 || count > mbarrier.missing_arrivals || bytes > MAX_COUNT {
            let missing = mbarrier.missing_arrivals;
            let detail = format!(
                "{count} arrivals expecting {bytes} bytes, in a phase that lacks {missing}"
            );
            return Err(Kind::IllegalOperand.at(who.lane(), detail));
        }
        mbarrier.missing_arrivals -= count;
        mbarrier.missing_bytes += i64::from(bytes);
        self.clocks.release(who.warp, who.lanes, &mut mbarrier.gathered);
        let phase = mbarrier.completed_phases;
        self.settle(index);
        Ok(phase.into())
    }

    /// How a bulk copy that reports to this mbarrier writes.
    pub fn bulk_write(&self, index: usize) -> Access {
        let phase = self.mbarriers.0[index].completed_phases + 1;
        Access::BulkWrite { agent: self.clocks.bulk_copy(index), phase }
    }

    pub fn complete_bytes(&mut self, who: Accessor, index: usize, bytes: u32) {
        let mbarrier = &mut self.mbarriers.0[index];
        mbarrier.missing_bytes -= i64::from(bytes);
        mbarrier.unawaited = Some((who, mbarrier.completed_phases + 1));
        self.settle(index);
    }

    /// Whether the phase of this parity has completed. If so, the lanes are ordered after it.
    pub fn test_parity(&mut self, who: Accessor, index: usize, parity: u32) -> bool {
        let mbarrier = &mut self.mbarriers.0[index];
        let is_complete = mbarrier.completed_phases % 2 != parity;
        if is_complete {
            self.clocks.acquire(who.warp, who.lanes, self.live[who.warp], &mbarrier.published);
            mbarrier.unawaited.take_if(|(_, phase)| *phase <= mbarrier.completed_phases);
        }
        is_complete
    }
}
