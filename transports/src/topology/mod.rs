//! Which ranks share a node or a GPU, and how a node's GPUs and network devices are joined.

mod file;
mod gpu;
pub mod inventory;
mod level;
mod locate;
mod nvml;
mod pci;
mod rails;
mod tour;

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use cudarc::driver::CudaContext;

pub use file::TopologyFile;
pub use gpu::{Gpu, Probe};
pub use inventory::Inventory;
pub use level::Level;
pub use nvml::FabricManager;
pub use pci::PciPlace;
pub use rails::Rails;

use crate::Error;

/// Where each rank is. All ranks of a communicator hold the same.
#[derive(Clone, Debug)]
pub struct Topology {
    /// For each rank, the first rank on its node.
    leaders: Vec<usize>,
    /// The ranks of each node in order, by the first of them.
    members: BTreeMap<usize, Vec<usize>>,
    /// For each rank, the first rank on its GPU. CPU ranks of one node count as sharing one.
    first_sharers: Vec<usize>,
    gpus: Vec<Gpu>,
    /// `NCCL_P2P_LEVEL`, if it is set.
    pub(crate) p2p_level: Option<Level>,
}

/// For each item, the index of the first that is equal to it.
pub fn firsts<T: Eq + Hash>(items: &[T]) -> Vec<usize> {
    let mut seen = HashMap::new();
    let first = |(index, item)| *seen.entry(item).or_insert(index);
    items.iter().enumerate().map(first).collect()
}

/// Each pair of different ranks, the lower first.
pub(crate) fn pairs(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).flat_map(move |a| (a + 1..ranks).map(move |b| (a, b)))
}

impl Topology {
    /// CPU ranks, each on the node that its item of `nodes` names.
    pub fn of_nodes<H: Eq + Hash>(nodes: &[H]) -> Self {
        let (leaders, mut members) = (firsts(nodes), BTreeMap::<_, Vec<_>>::new());
        for (rank, &leader) in leaders.iter().enumerate() {
            members.entry(leader).or_default().push(rank);
        }
        Self {
            first_sharers: leaders.clone(),
            leaders,
            members,
            gpus: vec![Gpu::default(); nodes.len()],
            p2p_level: Some(Level::Sys),
        }
    }

    /// The same ranks on GPUs that `ids` tell apart. Only if a node has several is `describe` asked
    /// for each rank's GPU. Peer access will be allowed as far as `p2p_level`, or NCCL's default.
    pub fn with_gpus<I: Eq + Hash>(
        mut self,
        ids: &[I],
        p2p_level: Option<Level>,
        describe: impl FnOnce() -> Result<Vec<Gpu>, Error>,
    ) -> Result<Self, Error> {
        self.first_sharers = firsts(&self.leaders.iter().zip(ids).collect::<Vec<_>>());
        if self.first_sharers != self.leaders {
            self.gpus = describe()?;
        }
        Ok(Self { p2p_level, ..self })
    }

    /// Ranks of this process, one in each of `contexts`.
    pub fn of_contexts(
        contexts: &[Arc<CudaContext>],
        p2p_level: Option<Level>,
    ) -> Result<Self, Error> {
        let devices: Vec<_> = contexts.iter().map(|context| context.cu_device()).collect();
        let gpu = |&device| Probe::system().cuda_gpu(device);
        let describe = || Ok(devices.iter().map(gpu).collect());
        Self::of_nodes(&vec![(); devices.len()]).with_gpus(&devices, p2p_level, describe)
    }

    /// The first rank on the node of `rank`.
    pub fn leader(&self, rank: usize) -> usize {
        self.leaders[rank]
    }

    /// The ranks on the node of `rank`, in order.
    pub fn on_node_of(&self, rank: usize) -> &[usize] {
        &self.members[&self.leaders[rank]]
    }

    /// Each pair of different ranks on one node, the lower first.
    pub fn node_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.members.values())
            .flat_map(|ranks| pairs(ranks.len()).map(|(a, b)| (ranks[a], ranks[b])))
    }

    /// The first rank on the GPU of `rank`.
    pub fn first_sharer(&self, rank: usize) -> usize {
        self.first_sharers[rank]
    }

    /// Each rank's GPU.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The path between two ranks of one node, if it is known.
    fn distance(&self, a: usize, b: usize) -> Option<Level> {
        match self.first_sharers[a] == self.first_sharers[b] {
            true => Some(Level::Loc),
            false => self.gpus[a].distance(&self.gpus[b]),
        }
    }

    /// NCCL's `NCCL_P2P_LEVEL` on the node of `rank`. NCCL trusts a CPU to forward peers' writes
    /// only if the CPU is AMD's and the node has at most two GPUs.
    fn default_level(&self, rank: usize) -> Level {
        let near = self.on_node_of(rank).iter().copied();
        let gpus = near.filter(|&other| self.first_sharers[other] == other);
        match self.gpus[self.leaders[rank]].has_amd_cpu && gpus.count() <= 2 {
            true => Level::Sys,
            false => Level::Pxb,
        }
    }

    /// Why `NCCL_P2P_LEVEL` denies two ranks of one node a `p2p` link, if it does.
    pub fn p2p_obstacle(&self, a: usize, b: usize) -> Option<String> {
        let level = self.p2p_level.unwrap_or_else(|| self.default_level(a));
        let distance = self.distance(a, b);
        (level == Level::Loc || distance.unwrap_or(Level::Sys) > level).then(|| {
            let path = distance.map_or("unknown".into(), |distance| distance.to_string());
            let advice = match self.p2p_level {
                None => " by default (`oxccl doctor` measures whether SYS is faster)",
                Some(_) => "",
            };
            format!("the path between their GPUs is {path}, and NCCL_P2P_LEVEL is {level}{advice}")
        })
    }

    /// Whether NCCL would trust LL128 within each node: all GPUs have NVLinks to each other, and are
    /// of one architecture or all of sm_90 or later.
    pub fn suits_ll128(&self) -> bool {
        let suits = |(a, b): (usize, usize)| {
            let (ours, theirs) = (&self.gpus[a], &self.gpus[b]);
            self.first_sharers[a] == self.first_sharers[b]
                || (ours.nvlinks_to(theirs) > 0
                    && (ours.sm == theirs.sm || ours.sm.min(theirs.sm) >= 90))
        };
        self.node_pairs().all(suits)
    }

    /// Each node's ranks, in an order that keeps a ring's hops short.
    pub fn nodes(&self) -> Vec<Vec<u32>> {
        let is_alone = self.members.len() == 1;
        // Nodes are mostly alike, so one search serves many.
        let mut tours = HashMap::new();
        let node = |members: &Vec<usize>| {
            let ranks = || members.iter().copied();
            let mut stops: Vec<_> = ranks()
                .filter(|&rank| self.first_sharers[rank] == rank)
                .collect();
            // The same place in each node's order then has the same network device.
            if !is_alone {
                stops.sort_by_key(|&rank| &self.gpus[rank].place);
            }
            let lengths_from = |&a| stops.iter().map(|&b| self.length(a, b)).collect();
            let lengths: Vec<Vec<_>> = stops.iter().map(lengths_from).collect();
            let tour = (tours.entry(lengths)).or_insert_with_key(|it| tour::shortest(it));
            let sharers = |first| ranks().filter(move |&rank| self.first_sharers[rank] == first);
            let order = tour.iter().flat_map(|&stop| sharers(stops[stop]));
            order.map(|rank| rank as u32).collect()
        };
        self.members.values().map(node).collect()
    }

    /// What a hop costs a ring. A farther level outweighs several nearer ones, and more NVLinks help.
    fn length(&self, a: usize, b: usize) -> u32 {
        match self.distance(a, b).unwrap_or(Level::Sys) {
            Level::Loc => 0,
            Level::Nvl => 64 / u32::from(self.gpus[a].nvlinks_to(&self.gpus[b]).max(1)),
            level => 16 << (2 * level as u32 - 2),
        }
    }
}
