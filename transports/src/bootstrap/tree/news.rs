//! The messages that travel along the tree.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Something about one rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Message(pub(super) usize, pub(super) News);

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// Its part of a gather.
    Part {
        round: u64,
        value: Value,
    },
    Failed(String),
    /// It runs, and asks who else does.
    RollCall,
    /// It has taken up a connection that mends the tree. This goes no further.
    Here,
    /// It can do without this connection, one end of which is leaving. Nor does this. If a rank
    /// behind it has found none lower that stays, that is named as the *heir*.
    Release(Option<usize>),
    Event(RankEvent),
}

/// News for a working communicator.
#[derive(Serialize, Deserialize)]
pub(crate) enum RankEvent {
    /// It has bidden farewell, after this many gathers.
    Left(u64),
    /// It has ended without a farewell.
    Lost,
    /// It has seen an abort, and this is its report.
    Aborted(Vec<u64>),
    /// Its latest collectives. These alone go no further than to its neighbours.
    Status(Vec<u64>),
}

impl News {
    /// Whether a new neighbour must not miss it. Such news is passed on only the first time, since
    /// the tree has rings while it is being mended.
    pub(super) fn is_lasting(&self) -> bool {
        !matches!(
            self,
            Self::Part { .. } | Self::Here | Self::Release(_) | Self::Event(RankEvent::Status(_))
        )
    }
}
