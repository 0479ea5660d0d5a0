//! The submissions that the host has not waited for. They are bounded, so that a loop which never reads
//! cannot fill the host.

use std::collections::VecDeque;

/// Each takes a handful of the 4,096 command buffers that Metal allows.
const MOST_SUBMISSIONS: usize = 256;
const MOST_BYTES: usize = 512 << 20;

/// From the oldest, each with the host's bytes that it holds until it has run.
pub(super) struct Flight<T>(VecDeque<(T, usize)>);

impl<T> Flight<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Past a bound, gives the submission to wait for. That frees half, so waits are rare and the device
    /// keeps work meanwhile.
    pub fn add(&mut self, submission: T, bytes: usize) -> Option<T> {
        self.0.push_back((submission, bytes));
        let mut awaited = None;
        while self.exceeds(if awaited.is_some() { 2 } else { 1 }) {
            awaited = self.0.pop_front().map(|(submission, _)| submission);
        }
        awaited
    }

    fn exceeds(&self, fraction: usize) -> bool {
        self.0.len() > MOST_SUBMISSIONS / fraction
            || self.0.iter().map(|(_, bytes)| bytes).sum::<usize>() > MOST_BYTES / fraction
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_rare_and_bound_both_the_submissions_and_their_bytes() {
        for (bytes, most) in [(1, MOST_SUBMISSIONS), (MOST_BYTES / 16, 16), (MOST_BYTES + 1, 0)] {
            let (mut flight, mut done, mut waits) = (Flight::new(), 0, 0);
            for number in 1..=1000 {
                if let Some(awaited) = flight.add(number, bytes) {
                    (done, waits) = (awaited, waits + 1);
                }
                assert!(number - done <= most);
            }
            assert!(waits <= 1000 / (most / 2 + 1), "{waits} waits");
        }
    }
}
