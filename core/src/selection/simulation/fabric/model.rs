//! What the library would find out about a fabric: nodes, NVLinks and network devices, but no rate.

use std::collections::BTreeSet;

use oxccl_algorithms::cost::Wiring;
use oxccl_transports::LinkKind;
use oxccl_transports::topology::{Gpu, Level, PciPlace, Topology};

use super::{CableKind, Fabric};
use crate::selection::HardwareModel;
use crate::selection::simulation::constants::{CACHE_BYTES, GIGABYTES, MULTIPROCESSORS};
use crate::selection::topology::{TopologyModel, speeds};

impl Fabric {
    /// The models that selection would have, with a rank on each GPU and peer access within nodes.
    pub(crate) fn models(&self) -> (HardwareModel, TopologyModel) {
        let ranks = Vec::from_iter(0..self.graph.gpus());
        let mut node_of = vec![0; ranks.len()];
        for (node, members) in self.nodes.iter().enumerate() {
            (members.iter()).for_each(|&rank| node_of[rank as usize] = node);
        }
        let mut hardware = HardwareModel {
            gpus: self.graph.gpus(),
            sm_budget: MULTIPROCESSORS,
            sharing_processes: 0,
            cache_bytes: CACHE_BYTES,
            lines_are_atomic: true,
            has_network: self.nodes.len() > 1,
        };
        // All nodes agree on one kind, which the slowest decides.
        let kinds = self.cables.iter().map(|cable| cable.kind);
        let network = (kinds.max().and_then(CableKind::network)).unwrap_or(LinkKind::Verbs);
        let nvlink = speeds(hardware, network).nvlink / GIGABYTES;
        let describe = || Ok(ranks.iter().map(|&rank| self.gpu(rank, nvlink)).collect());
        let topology = Topology::of_nodes(&node_of).with_gpus(&ranks, Some(Level::Sys), describe);
        let topology = topology.expect("describing these GPUs cannot fail");
        hardware.lines_are_atomic = topology.suits_ll128();
        let devices = Vec::from_iter(ranks.iter().map(|&rank| [self.network_device(rank)]));
        let devices = Vec::from_iter(devices.iter().map(|names| &names[..]));
        let kind = |a: usize, b: usize| match node_of[a] == node_of[b] {
            true => LinkKind::P2p,
            false => network,
        };
        (
            hardware,
            TopologyModel::new(&topology, hardware, kind, &devices),
        )
    }

    /// The library's `wiring`, with these links for its wires.
    pub(crate) fn wiring(&self, wiring: Wiring) -> Wiring {
        let latencies = self.cables.iter().map(|cable| cable.latency).collect();
        wiring.over(self.graph.clone(), latencies)
    }

    /// A GPU as sysfs and NVML would show it, if each NVLink had the rate `nvlink`.
    fn gpu(&self, rank: u32, nvlink: f64) -> Gpu {
        let mut gpu = Gpu {
            address: rank.to_string(),
            ..Gpu::default()
        };
        for &(edge, to) in self.graph.outgoing(rank) {
            let kind = self.cables[edge.link()].kind;
            if kind == CableKind::Pcie && !self.graph.is_gpu(to) {
                // Places are ordered by their text.
                let [switch, device] = [to, rank].map(|vertex| format!("{vertex:05}"));
                gpu.place = Some(PciPlace::on_switch(&switch, &device));
            } else if kind <= CableKind::NvLink {
                let count = match self.graph.is_gpu(to) {
                    true => gpu.direct_links.entry(to.to_string()).or_default(),
                    false => &mut gpu.switch_links,
                };
                *count =
                    count.saturating_add((self.graph.rate(edge) / nvlink).round().max(1.0) as u8);
            }
        }
        gpu
    }

    /// Names the network link nearest to a rank. Neighbours take turns at those that are equally near.
    fn network_device(&self, rank: u32) -> String {
        let (mut seen, mut front) = (BTreeSet::from([rank]), vec![rank]);
        while !front.is_empty() {
            let onward = Vec::from_iter(front.iter().flat_map(|&it| self.graph.outgoing(it)));
            let links = onward.iter().map(|it| it.0.link());
            let exits =
                Vec::from_iter(links.filter(|&it| self.cables[it].kind.network().is_some()));
            if !exits.is_empty() {
                return format!("link {}", exits[rank as usize % exits.len()]);
            }
            let switches = onward
                .iter()
                .map(|it| it.1)
                .filter(|&it| !self.graph.is_gpu(it));
            front = switches.filter(|&switch| seen.insert(switch)).collect();
        }
        format!("GPU {rank}")
    }
}
