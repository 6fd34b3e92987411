//! The messages that travel along the tree.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A rank, and a payload about that rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Envelope(pub(super) usize, pub(super) Payload);

#[derive(Serialize, Deserialize)]
pub(super) enum Payload {
    /// The rank's value in a gather. It stays text until the gather ends, which takes far less memory.
    Contribution { round: u64, value: Box<RawValue> },
    /// Why the rank has failed.
    Failed(String),
    /// The rank runs, and asks every other rank to answer likewise.
    Ping,
    /// The rank has accepted a bridge. This message is not forwarded.
    Attached,
    /// The rank can do without this connection, one end of which is leaving. It names the new root,
    /// if that is behind it. This message is not forwarded.
    Release(Option<usize>),
    /// An event for the tree's listener.
    Event(RankEvent),
}

/// What happens to a rank of a working communicator. The bootstrap gives the words no meaning.
#[derive(Serialize, Deserialize)]
pub(crate) enum RankEvent {
    /// The rank has left in good order, after this many gathers.
    Left(u64),
    /// The rank has ended without leaving.
    Lost,
    /// The rank has seen an abort, and sends these words to all.
    Aborted(Vec<u64>),
    /// Words for the rank's neighbours. This event is not forwarded.
    Status(Vec<u64>),
}

impl Payload {
    /// Whether a new neighbour must not miss the message. Such a message is forwarded only the first
    /// time, since the tree has cycles during a repair.
    pub(super) fn is_replayed(&self) -> bool {
        !matches!(
            self,
            Self::Contribution { .. }
                | Self::Attached
                | Self::Release(_)
                | Self::Event(RankEvent::Status(_))
        )
    }
}
