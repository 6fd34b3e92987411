//! Records a rank's calls in the call log, which compares them with its peers' before the launch.

use std::sync::atomic::Ordering;

use oxccl_kernels::Rows;
use oxccl_transports::{CallDescriptor, Entry, Health, Sequence};

use super::descriptor;
use crate::{AllToAllV, Call, Direction, Transfer};

/// One rank's latest entry in each sequence of the call log. A mismatch aborts all ranks.
pub(crate) struct CallRecorder {
    rank: usize,
    collective: Entry,
    /// The entries of sends and receives, by peer and then by direction.
    transfers: Vec<[Entry; 2]>,
}

impl CallRecorder {
    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        Self {
            rank,
            collective: Entry::default(),
            transfers: vec![Default::default(); ranks],
        }
    }

    /// Records a checked call, with the `rows` of its norm. The entry has the choice that was `proposed`
    /// by the first rank to do so.
    pub(crate) fn record_call(
        &mut self,
        health: &Health,
        (call, rows): (&Call, Option<Rows>),
        proposed: u8,
    ) -> Entry {
        let descriptor = descriptor::with_rows(descriptor::of(call), rows);
        self.record(health, descriptor, proposed)
    }

    /// Records a checked all-to-all-v, which counts as a collective.
    pub(crate) fn record_all_to_all_v(&mut self, health: &Health, call: &AllToAllV) -> Entry {
        self.record(health, descriptor::of_all_to_all_v(call), 0)
    }

    fn record(&mut self, health: &Health, descriptor: CallDescriptor, proposed: u8) -> Entry {
        let entry = (self.collective.next(self.rank, descriptor)).choosing(proposed);
        health
            .calls(self.rank)
            .store(entry.number, Ordering::Relaxed);
        self.collective = health.check_call(self.rank, Sequence::Collectives, &entry);
        self.collective
    }

    /// Adds a checked call to the hash that the next entry carries, without an entry of its own.
    pub(crate) fn hash_only(&mut self, call: &Call) {
        let number = self.collective.number;
        self.collective = self.collective.next(self.rank, descriptor::of(call));
        self.collective.number = number;
    }

    /// Records a checked group. The rank's transfers to itself are already known to match.
    pub(crate) fn record_group(&mut self, health: &Health, group: &[Transfer]) {
        let rank = self.rank;
        for transfer in group.iter().filter(|transfer| transfer.peer != rank) {
            let (from, to) = match transfer.direction {
                Direction::Send => (rank, transfer.peer),
                Direction::Recv => (transfer.peer, rank),
            };
            let (size, kind) = (transfer.bytes as u64, 0);
            let latest = &mut self.transfers[transfer.peer][transfer.direction as usize];
            *latest = latest.next(rank, CallDescriptor { size, kind });
            let entry = *latest;
            health.check_call(self.rank, Sequence::Transfers { from, to }, &entry);
        }
    }
}
