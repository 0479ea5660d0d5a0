//! Which queued operations are ordered after which, and the races between the others.

use std::collections::{BTreeMap, VecDeque};

use super::Handle;
use crate::footprint::Footprint;

/// For each queue, the number of its last operation that comes before some point. A queue is a
/// stream or a branch of a graph.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<Handle, u64>);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        for (&queue, &number) in &other.0 {
            let own = self.0.entry(queue).or_default();
            *own = number.max(*own);
        }
    }

    /// How many of a queue's operations come before this point.
    fn passed(&self, queue: Handle, operations: &VecDeque<Operation>) -> usize {
        let last = self.0.get(&queue).copied().unwrap_or(0);
        operations.partition_point(|operation| operation.number <= last)
    }
}

struct Operation {
    number: u64,
    name: String,
    footprint: Footprint,
}

/// The operations that the host has not waited for. The others come before all that it queues.
#[derive(Default)]
pub struct Unfinished {
    queues: BTreeMap<Handle, VecDeque<Operation>>,
    count: u64,
}

impl Unfinished {
    /// Adds an operation at `clock`, which it advances. Describes a race that it takes part in.
    pub fn add(
        &mut self,
        queue: Handle,
        clock: &mut Clock,
        name: String,
        footprint: Footprint,
    ) -> Option<String> {
        let mut unordered = (self.queues.iter())
            .flat_map(|(&queue, operations)| operations.range(clock.passed(queue, operations)..));
        let race = unordered.find_map(|other| {
            let (address, touches) = footprint.conflict(&other.footprint)?;
            let ([own, theirs], other) = (touches.map(|touch| touch.verb()), &other.name);
            Some(format!(
                "{name} {own} {address:#x}, and is not ordered after {other}, which {theirs} it"
            ))
        });
        self.count += 1;
        clock.0.insert(queue, self.count);
        self.queues.entry(queue).or_default().push_back(Operation {
            number: self.count,
            name,
            footprint,
        });
        race
    }

    /// The host has waited for this point.
    pub fn finish(&mut self, clock: &Clock) {
        self.queues.retain(|&queue, operations| {
            operations.drain(..clock.passed(queue, operations));
            !operations.is_empty()
        });
    }

    /// Whether the work before `clock` has finished. Work lasts until it is asked about a second
    /// time, so a caller that trusts one look is caught, and one that polls gets on.
    pub fn poll(&mut self, clock: &Clock, last_asked: &mut Clock) -> bool {
        self.finish(&std::mem::replace(last_asked, clock.clone()));
        self.queues.iter().all(|(&queue, operations)| clock.passed(queue, operations) == 0)
    }
}
