//! The link graph of equal nodes, whose GPUs are the ranks.

use oxccl_algorithms::cost::{PathKind, Place};

use super::equal_nodes::EqualLayout;
use crate::selection::simulation::constants::GIGABYTES;
use crate::selection::simulation::fabric::{CableKind, Draft};

/// The GB/s of memory that the cost model takes to be no limit.
const UNLIMITED: f64 = 1e4;

/// A rank, and its place.
type Member = (u32, Place);

impl EqualLayout {
    pub(super) fn draft(&self) -> Draft {
        let members = Vec::from_iter((0..).zip(self.places.iter().copied()));
        let mut draft = Draft::new(members.len() as u32);
        let (network, mut nodes) = (draft.switch("network"), Vec::new());
        for node in members.chunk_by(|a, b| a.1.node == b.1.node) {
            self.add_node(&mut draft, node, network);
            nodes.push(Vec::from_iter(node.iter().map(|member| member.0)));
        }
        draft.nodes = Some(nodes);
        draft.simplified()
    }

    fn add_node(&self, draft: &mut Draft, node: &[Member], network: u32) {
        let prefix = match self.hardware.has_network {
            true => format!("node {} ", node[0].1.node),
            false => String::new(),
        };
        let switch = |draft: &mut Draft, name: &str| draft.switch(&format!("{prefix}{name}"));
        let [nvlink, pcie] = [self.speeds.nvlink, self.speeds.pcie].map(|it| it / GIGABYTES);
        // A transfer reads each byte and writes it.
        let memory = (self.hardware.machine().memory_rate / GIGABYTES / 2.0).min(UNLIMITED);
        let centre = match self.local_route {
            PathKind::Memory => switch(draft, "memory"),
            PathKind::NvSwitch(_) => switch(draft, "NVSwitch"),
            _ => switch(draft, "CPU"),
        };
        // For each rank, where its traffic for the network turns off.
        let mut exits = Vec::new();
        for island in node.chunk_by(|a, b| a.1.island == b.1.island) {
            let (number, share) = (island[0].1.island, 1.0 / island.len() as f64);
            let bridge = switch(draft, &format!("PCIe switch {number}"));
            draft.link([bridge, centre], pcie, CableKind::Pcie);
            for sharers in island.chunk_by(|a, b| a.1.gpu == b.1.gpu) {
                let mut join = |vertex, rate, kind| {
                    (sharers.iter()).for_each(|member| draft.link([member.0, vertex], rate, kind));
                    vertex
                };
                let exit = match self.local_route {
                    PathKind::Memory => join(centre, memory * share, CableKind::Memory),
                    // All data passes host memory, so neighbours get no shorter way.
                    PathKind::Host => join(centre, pcie * share, CableKind::Pcie),
                    route => {
                        let name = format!("{prefix}memory of GPU {}", sharers[0].1.gpu);
                        let gpu = shared_gpu(draft, sharers, memory, &name);
                        if route == PathKind::Pcie {
                            draft.link([gpu, bridge], pcie, CableKind::Pcie);
                            bridge
                        } else {
                            draft.link([gpu, centre], nvlink, CableKind::NvLink);
                            gpu
                        }
                    }
                };
                exits.extend(sharers.iter().map(|member| (member.1.device, exit)));
            }
        }
        if !self.hardware.has_network {
            return;
        }
        exits.dedup();
        for users in exits.chunk_by(|a, b| a.0 == b.0) {
            let device = switch(draft, &format!("network device {}", users[0].0));
            let (rate, kind) = (
                self.speeds.network / GIGABYTES,
                CableKind::of_network(self.network),
            );
            draft.link([device, network], rate, kind);
            match (self.local_route, users) {
                (PathKind::NvSwitch(_), _) => {
                    (users.iter())
                        .for_each(|user| draft.link([user.1, device], pcie, CableKind::Pcie));
                }
                (_, [(_, exit)]) => draft.link([*exit, device], rate, CableKind::Pcie),
                _ => draft.link([centre, device], rate, CableKind::Pcie),
            }
        }
    }
}

/// The vertex of a GPU: its one rank, or the memory that its ranks share.
fn shared_gpu(draft: &mut Draft, sharers: &[Member], memory: f64, name: &str) -> u32 {
    if let [(rank, _)] = sharers {
        return *rank;
    }
    let (vertex, rate) = (draft.switch(name), memory / sharers.len() as f64);
    (sharers.iter()).for_each(|member| draft.link([member.0, vertex], rate, CableKind::Memory));
    vertex
}
