//! The health and the ledger of a host whose ranks have a process each, and the news that keeps
//! them in step with other hosts'.

use std::sync::Arc;

use crate::bootstrap::{Bootstrap, Notice};
use crate::memory::host::HostMemory;
use crate::{CallLog, Entry, Health, Mesh, Presence, Sequence};

/// One rank's share of them, for its threads.
#[derive(Clone)]
pub(crate) struct SharedHealth {
    memory: Arc<HostMemory>,
    pub(crate) ledger: CallLog,
    pub(crate) rank: usize,
    ranks: usize,
}

impl SharedHealth {
    /// From now on it hears from all ranks. Those that are `near` share the memory.
    ///
    /// # Safety
    ///
    /// `memory` must start with the [`Health`], and have the [`CallLog`] at `ledger_offset`.
    pub(crate) unsafe fn open(
        bootstrap: &Bootstrap,
        (memory, ledger_offset): (&Arc<HostMemory>, u64),
        near: Vec<usize>,
    ) -> Self {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let shared = Self {
            memory: memory.clone(),
            // SAFETY: the caller's promise.
            ledger: unsafe { CallLog::within(memory.clone(), ledger_offset, ranks) },
            rank,
            ranks,
        };
        let own = shared.clone();
        bootstrap.listen(move |from, notice| match notice {
            Notice::Lost => own.health().lose(from),
            Notice::Left(_) => own.health().set_presence(from, Presence::Left),
            _ if near.contains(&from) => {}
            Notice::Testimony(words) => own.health().adopt(from, words),
            Notice::Calls(entries) => {
                (entries.iter()).for_each(|entry| own.check(Sequence::Collectives, entry));
            }
        });
        shared
    }

    pub(crate) fn health(&self) -> Health<'_> {
        // SAFETY: promised to `open`.
        unsafe { Health::at(self.memory.address, self.memory.address, self.ranks) }
    }

    /// Enters a call that was made on another host.
    pub(crate) fn check(&self, book: Sequence, entry: &Entry) {
        if let Err(conflict) = self.ledger.enter(book, entry) {
            self.health().disagree(self.rank, book, conflict);
        }
    }
}

/// What a rank has told other hosts through its bootstrap.
#[derive(Default)]
pub struct HealthPublisher {
    testimony: Vec<u64>,
    calls: u64,
}

impl HealthPublisher {
    /// Tells all ranks of the abort, and what this rank's report says, if that is new.
    pub fn publish_report(&mut self, mesh: &Mesh, bootstrap: &Bootstrap) {
        let testimony = mesh.health().testimony(bootstrap.rank());
        if testimony != self.testimony {
            bootstrap.notify(Notice::Testimony(testimony.clone()));
            self.testimony = testimony;
        }
    }

    /// Has its neighbours in the tree check the latest collectives. Links do that before they carry
    /// a call's data, but ranks that differ may have no link that does.
    pub fn publish_calls(&mut self, mesh: &Mesh, bootstrap: &Bootstrap) {
        const LATEST: usize = 16;
        let mut entries: Vec<_> =
            (mesh.ledger().after(Sequence::Collectives, &mut self.calls)).collect();
        entries.drain(..entries.len().saturating_sub(LATEST));
        if !entries.is_empty() {
            bootstrap.notify(Notice::Calls(entries));
        }
    }
}
