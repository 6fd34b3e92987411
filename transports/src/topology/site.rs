//! Which ranks share a host, and so which kind of link each pair can have.

use cudarc::driver::CudaContext;

use crate::bootstrap::Bootstrap;
use crate::mesh::pairs;
use crate::topology::{Level, Topology};
use crate::{Error, LinkKind, NetworkSettings, Paths};

/// Where the ranks of a bootstrap are, and the ways between them that the user allows.
#[derive(Clone)]
pub struct Site {
    /// Their hosts and GPUs.
    pub topology: Topology,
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
        Ok(Self {
            topology: Topology::of_nodes(&hosts),
            paths,
            network,
        })
    }

    /// Adds the ranks' GPUs, with `NCCL_P2P_LEVEL`. All ranks must call this.
    pub fn with_gpus(
        mut self,
        bootstrap: &Bootstrap,
        context: &CudaContext,
        p2p_level: Option<Level>,
    ) -> Result<Self, Error> {
        self.topology = self.topology.survey_gpus(bootstrap, context, p2p_level)?;
        Ok(self)
    }

    fn ranks(&self) -> usize {
        self.topology.gpus().len()
    }

    /// Whether some ranks will have a network link, however well peer access turns out to work.
    pub fn needs_network(&self) -> bool {
        let may_have_p2p = |a, b| self.paths.p2p && self.topology.p2p_obstacle(a, b).is_none();
        pairs(self.ranks()).any(|(a, b)| self.kind(a, b, may_have_p2p(a, b)) == LinkKind::Tcp)
    }

    pub(crate) fn leader(&self, rank: usize) -> usize {
        self.topology.leader(rank)
    }

    pub(crate) fn are_near(&self, a: usize, b: usize) -> bool {
        self.leader(a) == self.leader(b)
    }

    /// The ranks on the host of `rank`, in order.
    pub(crate) fn near(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(move |&other| self.are_near(rank, other))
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
