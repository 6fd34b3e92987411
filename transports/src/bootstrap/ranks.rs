//! A rank's place among all, and in the binary tree that they form.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

/// The most ranks that a peer may claim there are.
pub(super) const MAX_RANKS: usize = 1 << 16;

/// A rank's place among all.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo {
    /// The rank's index.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    /// How long the rank waits for the others. [`Duration::MAX`] means for ever.
    pub timeout: Duration,
}

/// Where each of a rank's neighbours listens.
pub(super) type Neighbours = BTreeMap<usize, SocketAddr>;

impl RankInfo {
    /// This rank's place among `members`, which include it, and its neighbours there.
    pub(super) fn among(
        self,
        members: &[usize],
        address: impl Fn(usize) -> SocketAddr,
    ) -> (Self, Neighbours) {
        let rank = members.iter().take_while(|&&it| it != self.rank).count();
        let ranks = members.len();
        let neighbours = tree_neighbours(rank, ranks).map(|it| (it, address(members[it])));
        (
            Self {
                rank,
                ranks,
                ..self
            },
            neighbours.collect(),
        )
    }
}

pub(super) fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|previous| previous / 2)
}

/// The ranks that `rank` forwards messages to: its parent, then its children.
pub fn tree_neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (parent(rank).into_iter()).chain(2 * rank + 1..ranks.min(2 * rank + 3))
}
