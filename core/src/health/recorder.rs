//! One rank's entries in the ledger, where it compares each call with its peers' before the launch.

use std::sync::atomic::Ordering;

use oxccl_transports::{CallDescriptor, Entry, Mesh, Sequence};

use crate::{Call, Direction, Transfer, terms};

/// The rank's latest entry in each of its books. A conflict aborts the mesh.
pub(crate) struct Register {
    rank: usize,
    collective: Entry,
    /// By peer, then by direction.
    transfers: Vec<[Entry; 2]>,
}

impl Register {
    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        Self {
            rank,
            collective: Entry::default(),
            transfers: vec![Default::default(); ranks],
        }
    }

    /// How many collectives it has entered.
    pub(crate) fn calls(&self) -> u64 {
        self.collective.number
    }

    /// Enters a checked call.
    pub(crate) fn enter_call(&mut self, mesh: &Mesh, call: &Call) -> Entry {
        self.collective = self.collective.next(self.rank, terms::of(call));
        (mesh.health().calls(self.rank)).store(self.collective.number, Ordering::Relaxed);
        mesh.health()
            .check_call(self.rank, Sequence::Collectives, &self.collective);
        self.collective
    }

    /// Adds a checked call to the hash that the next entry carries, and enters nothing.
    pub(crate) fn remember(&mut self, call: &Call) {
        let number = self.collective.number;
        self.collective = self.collective.next(self.rank, terms::of(call));
        self.collective.number = number;
    }

    /// Enters a checked group, whose transfers within the rank pair up already.
    pub(crate) fn enter_group(&mut self, mesh: &Mesh, group: &[Transfer]) {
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
            mesh.health()
                .check_call(self.rank, Sequence::Transfers { from, to }, &entry);
        }
    }
}
