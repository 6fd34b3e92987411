//! What passes between the proxy and its TCP connections.

use std::ops::Range;
use std::time::Duration;

use crate::Failure;

/// What a [`Network`] carries. Offsets count from the start of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Parcel {
    /// These bytes of our outbox, for the same place in the peer's inbox.
    Bytes(Range<u64>),
    /// A word for the peer's inbox, which must not be seen before any earlier parcel.
    Flag { offset: u64, value: u64 },
    /// The communicator is aborted, because this rank failed if any did.
    Alarm(Option<(usize, Failure)>),
    /// Nothing follows. The peer hangs up, which tells us that it has had everything.
    Farewell,
}

/// What a [`Network`] tells the proxy.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// A peer's [`Parcel::Alarm`].
    Alarm(Option<(usize, Failure)>),
    /// The way to this peer ended without a farewell, or carried something that makes no sense.
    Broken(usize),
}

/// Ordered writes to the links of some peers, whose [`Images`] it was made with.
pub(crate) trait Network: Send + 'static {
    /// Queues a parcel behind the earlier ones for `peer`. The links' own credits bound the queue,
    /// and keep an outbox's bytes unchanged until they have arrived.
    fn post(&mut self, peer: usize, parcel: Parcel);

    /// Forgets the bytes and flags that have not begun to leave.
    fn cancel(&mut self);

    /// Sends and receives what it can, waiting at most `patience` for the chance. Returns whether
    /// anything moved.
    fn progress(&mut self, patience: Duration, events: &mut Vec<Event>) -> bool;

    /// Whether every peer has hung up, or said farewell.
    fn is_closed(&self) -> bool;
}
