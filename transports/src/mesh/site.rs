//! Which ranks share a node, and so which kind of link each pair can have.

use cudarc::driver::CudaContext;

use crate::Error;
use crate::bootstrap::Bootstrap;
use crate::link::{LinkKind, Paths};
use crate::memory::cuda;
use crate::net::NetworkSettings;
use crate::topology::{Level, Probe, Topology, pairs};

/// Where the ranks of a bootstrap are, and the kinds of link that the user allows.
#[derive(Clone)]
pub struct Site {
    /// The ranks' nodes and GPUs.
    pub topology: Topology,
    pub(super) paths: Paths,
    pub(super) network: NetworkSettings,
}

impl Site {
    /// Ranks that give the same `node` are on one node. All ranks must call this.
    pub fn gather(
        bootstrap: &Bootstrap,
        node: String,
        paths: Paths,
        network: NetworkSettings,
    ) -> Result<Self, Error> {
        let nodes = bootstrap.gather("to name its node", &node)?;
        Ok(Self {
            topology: Topology::of_nodes(&nodes),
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
        let device = context.cu_device();
        let ids = bootstrap.gather("to name its GPU", &cuda::uuid(device)?)?;
        let gpu = || Probe::system().cuda_gpu(device);
        let describe = || bootstrap.gather("to say where its GPU sits", &gpu());
        self.topology = self.topology.with_gpus(&ids, p2p_level, describe)?;
        Ok(self)
    }

    fn ranks(&self) -> usize {
        self.topology.gpus().len()
    }

    /// Whether some ranks will have a network link, however well peer access turns out to work.
    pub fn needs_network(&self) -> bool {
        let may_have_p2p = |a, b| self.paths.p2p && self.topology.p2p_obstacle(a, b).is_none();
        let has_p2p = |a, b| self.share_node(a, b) && may_have_p2p(a, b);
        let mut pairs = self.telling_pairs().into_iter();
        pairs.any(|(a, b)| self.kind(a, b, has_p2p(a, b)) == LinkKind::Tcp)
    }

    /// Each pair of different ranks on one node, the lower first.
    pub(super) fn local_pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let mut nodes = vec![Vec::new(); self.ranks()];
        (0..self.ranks()).for_each(|rank| nodes[self.topology.leader(rank)].push(rank));
        let within = |node: Vec<usize>| pairs(node.len()).map(move |(a, b)| (node[a], node[b]));
        nodes.into_iter().flat_map(within)
    }

    /// Pairs that have every kind of link among them: one between nodes, and all within nodes.
    pub(super) fn telling_pairs(&self) -> Vec<(usize, usize)> {
        let remote = (0..self.ranks()).find(|&rank| !self.share_node(0, rank));
        let remote = remote.map(|rank| (0, rank));
        remote.into_iter().chain(self.local_pairs()).collect()
    }

    fn share_node(&self, a: usize, b: usize) -> bool {
        self.topology.leader(a) == self.topology.leader(b)
    }

    /// The ranks on the node of `rank`, in order.
    pub fn on_node_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(move |&other| self.share_node(rank, other))
    }

    /// The kind of link between two different ranks, given whether peer access would work.
    /// It is `Tcp` for any network, since the proxy chooses that later.
    pub(super) fn kind(&self, a: usize, b: usize, has_p2p: bool) -> LinkKind {
        match (self.share_node(a, b), has_p2p, self.paths.host) {
            (true, true, _) => LinkKind::P2p,
            (true, false, true) => LinkKind::Host,
            _ => LinkKind::Tcp,
        }
    }
}
