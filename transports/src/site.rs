//! Which ranks share a host, and so which kind of link each pair can have.

use crate::bootstrap::Bootstrap;
use crate::{Error, LinkKind, NetworkSettings, Paths};

/// Where the ranks of a bootstrap are, and the ways between them that the user allows.
#[derive(Clone)]
pub struct Site {
    /// For each rank, the first rank on its host.
    leaders: Vec<usize>,
    pub(crate) paths: Paths,
    pub(crate) network: NetworkSettings,
}

impl Site {
    /// Ranks that give the same `host` are on one host. All ranks must call this.
    pub fn survey(
        bootstrap: &Bootstrap,
        host: String,
        paths: Paths,
        network: NetworkSettings,
    ) -> Result<Self, Error> {
        let hosts = bootstrap.gather("to name its host", &host)?;
        let leader = |host| hosts.iter().take_while(|&other| other != host).count();
        Ok(Self {
            leaders: hosts.iter().map(leader).collect(),
            paths,
            network,
        })
    }

    /// Whether some ranks will have a network link, however well peer access turns out to work.
    pub fn needs_network(&self) -> bool {
        (1..self.leaders.len()).any(|rank| self.kind(0, rank, self.paths.p2p) == LinkKind::Tcp)
    }

    pub(crate) fn leader(&self, rank: usize) -> usize {
        self.leaders[rank]
    }

    pub(crate) fn are_near(&self, a: usize, b: usize) -> bool {
        self.leaders[a] == self.leaders[b]
    }

    /// The ranks on the host of `rank`, in order.
    pub(crate) fn near(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.leaders.len()).filter(move |&other| self.are_near(rank, other))
    }

    /// The kind of link between two different ranks, given whether peer access works if they are near.
    pub(crate) fn kind(&self, a: usize, b: usize, has_p2p: bool) -> LinkKind {
        match (self.are_near(a, b), has_p2p, self.paths.host) {
            (true, true, _) => LinkKind::P2p,
            (true, false, true) => LinkKind::Host,
            _ => LinkKind::Tcp,
        }
    }
}
