//! A communicator's topology, as the generators and the cost model take it.

#[cfg(test)]
mod tests;

use oxccl_algorithms::Nodes;
use oxccl_algorithms::cost::{PathKind, Place, Speeds, Wiring};
use oxccl_transports::LinkKind;
use oxccl_transports::topology::{Level, PciPlace, Topology, firsts};

use super::hardware::HardwareModel;

/// A GPU's assumed NVLinks, if the driver reports NVLink's atomics and NVML reports no links.
const USUAL_NVLINKS: u8 = 18;

pub(crate) struct TopologyModel {
    pub(crate) nodes: Nodes,
    pub(crate) wiring: Wiring,
    /// Whether kernels read and write some links in host memory.
    pub(crate) stages_on_host: bool,
}

/// Estimates of what kernels get from NVLink 4, from PCIe 4 or 5, and from a network of this kind.
pub(crate) fn speeds(hardware: HardwareModel, network: LinkKind) -> Speeds {
    // A call's overhead is a message and a third, but that of verbs is fitted to the test wire.
    let [network, network_latency, message, call_overhead, proxy] = match network {
        LinkKind::Verbs => [23e3, 6.0, 0.5, 2.0, f64::INFINITY],
        LinkKind::Plugin => [23e3, 15.0, 1.0, 1.33, f64::INFINITY],
        // On loopback, one core of a Xeon sent 1.8 GB/s while it received as much.
        LinkKind::Tcp | LinkKind::Host | LinkKind::P2p => [2e3, 30.0, 5.0, 6.67, 3.6e3],
    };
    let pcie = match hardware.is_cpu() {
        false => 30e3,
        true => f64::INFINITY,
    };
    Speeds {
        nvlink: 20e3,
        pcie,
        network,
        network_latency,
        message,
        call_overhead,
        proxy,
        network_is_staged: proxy.is_finite(),
    }
}

impl TopologyModel {
    /// The model for ranks that all share one memory.
    pub(crate) fn flat(ranks: usize, hardware: HardwareModel) -> Self {
        Self {
            nodes: Nodes::consecutive(ranks as u32, ranks as u32).expect("there is a rank"),
            wiring: Wiring::flat(ranks, speeds(hardware, LinkKind::Tcp)),
            stages_on_host: false,
        }
    }

    /// The model for links of each pair's `kind`, with the names of each rank's network `devices`.
    pub(crate) fn new(
        topology: &Topology,
        hardware: HardwareModel,
        kind: impl Fn(usize, usize) -> LinkKind,
        devices: &[&[String]],
    ) -> Self {
        let gpus = topology.gpus();
        let route = |a: usize, b: usize| match kind(a, b) {
            LinkKind::Host if hardware.is_cpu() => PathKind::Memory,
            LinkKind::Host => PathKind::Host,
            LinkKind::P2p if topology.first_sharer(a) == topology.first_sharer(b) => {
                PathKind::Memory
            }
            LinkKind::P2p => match gpus[a].nvlinks_to(&gpus[b]) {
                0 if gpus[a].distance(&gpus[b]) == Some(Level::Nvl) => {
                    PathKind::NvSwitch(USUAL_NVLINKS)
                }
                0 => PathKind::Pcie,
                links if gpus[a].switch_links > 0 => PathKind::NvSwitch(links),
                links => PathKind::NvLink(links),
            },
            LinkKind::Tcp | LinkKind::Verbs | LinkKind::Plugin => PathKind::Network,
        };
        // All ranks of different nodes have one kind of link, so one such pair stands for them.
        let far = (0..gpus.len()).find(|&rank| topology.leader(rank) != 0);
        let pairs = || topology.node_pairs().chain(far.map(|rank| (0, rank)));
        let mut remote = pairs().filter(|&(a, b)| route(a, b) == PathKind::Network);
        let network = remote.next().map_or(LinkKind::Tcp, |(a, b)| kind(a, b));
        let is_on_host = |(a, b)| matches!(kind(a, b), LinkKind::Host | LinkKind::Tcp);
        Self {
            nodes: Nodes::new(topology.nodes()).expect("a topology has each rank once"),
            wiring: Wiring::new(places(topology, devices), speeds(hardware, network), route),
            stages_on_host: pairs().any(is_on_host),
        }
    }
}

/// Each rank's place. Nodes, islands, GPUs and devices are numbered by their first rank, and a GPU
/// at an unknown PCI address is an island of its own.
fn places(topology: &Topology, devices: &[&[String]]) -> Vec<Place> {
    let pci = |rank: usize| topology.gpus()[rank].place.as_ref();
    let ranks = || 0..topology.gpus().len();
    let island = |rank| {
        pci(rank)
            .map(PciPlace::root_port)
            .ok_or(topology.first_sharer(rank))
    };
    let islands = firsts(&ranks().map(island).collect::<Vec<_>>());
    let devices = firsts(devices);
    let place = |rank| Place {
        node: topology.leader(rank) as u32,
        socket: pci(rank).and_then(PciPlace::numa_node).unwrap_or(0),
        island: islands[rank] as u32,
        gpu: topology.first_sharer(rank) as u32,
        device: devices[rank] as u32,
    };
    ranks().map(place).collect()
}
