//! The links in GPU memory. Graphs hold their addresses, so those stay while the pages come and go.

use std::collections::BTreeMap;

use crate::Error;
use crate::bootstrap::{Bootstrap, Secret};
use crate::memory::cuda::idle;
use crate::memory::pieces::Pieces;
use crate::memory::releasable::Releasable;

/// The memory of the links that ranks read, as one process sees it. CPU ranks have none.
#[derive(Default)]
pub(super) struct Inboxes {
    /// That of each local rank.
    pub(super) own: Vec<Releasable>,
    /// That of each other process's rank that has a `p2p` link with ours.
    pub(super) theirs: BTreeMap<usize, Pieces>,
    /// The contents of `own` while it is released. They hold the counters, and sends that have yet to
    /// be received.
    pub(super) saved: Option<Vec<Vec<u8>>>,
}

impl Inboxes {
    pub(super) fn new(own: Vec<Releasable>, theirs: BTreeMap<usize, Pieces>) -> Self {
        let saved = None;
        Self { own, theirs, saved }
    }

    pub(super) fn contents(&self) -> Result<Vec<Vec<u8>>, Error> {
        self.own.iter().map(Releasable::contents).collect()
    }

    /// Unmaps all pages. No rank may have a call running.
    pub(super) fn release(&mut self) {
        self.theirs.values_mut().for_each(Pieces::unmap);
        self.own.iter_mut().for_each(Releasable::release);
    }

    pub(super) fn restore_own(&mut self) -> Result<(), Error> {
        let saved = self.saved.iter().flatten();
        (self.own.iter_mut().zip(saved)).try_for_each(|(own, contents)| own.restore(contents))
    }
}

/// Maps the inboxes that `peer` offers under `secret`.
pub(super) fn import(
    bootstrap: &Bootstrap,
    (peer, secret): (usize, Secret),
    inboxes: &mut Pieces,
) -> Result<(), Error> {
    inboxes.import(|| Ok((bootstrap.take_offer(peer, secret)?, u64::MAX)))
}

impl Drop for Inboxes {
    /// Pages last until the last process has unmapped them, so a rank need not wait for its peers.
    fn drop(&mut self) {
        let (own, theirs) = (
            std::mem::take(&mut self.own),
            std::mem::take(&mut self.theirs),
        );
        if !own.is_empty() {
            idle::when_idle(move || drop((own, theirs)));
        }
    }
}
