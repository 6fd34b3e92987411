//! The graph of nodes that are all like one inventory. Each gap that is filled becomes an assumption.

use std::collections::BTreeMap;

use oxccl_transports::topology::Inventory;
use oxccl_transports::topology::inventory::{Device, GpuDetails, LinkEnd, Nic, Role};

use super::rates;
use crate::selection::simulation::fabric::{CableKind, Draft};

/// The most devices of all nodes together. Most drop out of the graph, which allows fewer.
const MOST_DEVICES: usize = 1 << 18;

/// The GPUs with their indices among the devices, in the order of their ranks.
fn ordered_gpus(inventory: &Inventory) -> Vec<(usize, &GpuDetails)> {
    let devices = inventory.devices.iter().enumerate();
    let mut gpus = Vec::from_iter(devices.filter_map(|(index, device)| match &device.role {
        Role::Gpu(details) => Some((index, details)),
        _ => None,
    }));
    gpus.sort_by_key(|&(index, gpu)| {
        let address = &inventory.devices[index].address;
        (gpu.number.is_none(), gpu.number, address)
    });
    gpus
}

/// Ranks fill the nodes in order, each up to `per_node` or its GPUs.
pub(super) fn draft(
    inventory: &Inventory,
    ranks: u32,
    per_node: Option<u32>,
) -> Result<Draft, String> {
    let (gpus, mut draft) = (ordered_gpus(inventory), Draft::new(ranks));
    let (all, per_node) = (gpus.len(), per_node.map_or(gpus.len(), |it| it as usize));
    let members = Vec::from_iter(0..ranks);
    let members = Vec::from_iter(members.chunks(per_node).map(Vec::from));
    if per_node > all {
        return Err(format!(
            "a node has {all} GPUs, too few for {per_node} ranks"
        ));
    } else if members.len() * inventory.devices.len() > MOST_DEVICES {
        return Err(format!(
            "{ranks} ranks need more than {MOST_DEVICES} of its devices"
        ));
    }
    inventory.remarks.iter().for_each(|it| draft.assume(it));
    if gpus.iter().any(|(_, gpu)| gpu.number.is_none()) {
        draft.assume("GPUs without a number take ranks in the order of their PCI addresses");
    }
    if members[0].len() < all {
        let used = members[0].len();
        draft.assume(format!(
            "ranks take the first {used} of a node's {all} GPUs"
        ));
    }
    let network = (members.len() > 1).then(|| draft.switch("network"));
    for (number, ranks) in members.iter().enumerate() {
        let mut node = Node {
            inventory,
            prefix: network.map_or(String::new(), |_| format!("node {number} ")),
            draft: &mut draft,
            vertices: vec![None; inventory.devices.len()],
        };
        for (&(index, _), &rank) in gpus.iter().zip(ranks) {
            node.vertices[index] = Some(rank);
        }
        node.add_tree();
        node.add_nvlinks(&gpus[..ranks.len()]);
        if let Some(network) = network {
            node.add_network(network)?;
        }
    }
    if network.is_some() {
        let nodes = members.len();
        draft.assume(format!(
            "{nodes} such nodes share one network switch without limits"
        ));
    }
    draft.nodes = Some(members);
    Ok(draft.simplified())
}

/// One node on its way into a draft.
struct Node<'a> {
    inventory: &'a Inventory,
    /// What the names of its switches begin with.
    prefix: String,
    draft: &'a mut Draft,
    /// For each device. A GPU without a rank has none.
    vertices: Vec<Option<u32>>,
}

impl Node<'_> {
    fn switch(&mut self, name: &str) -> u32 {
        self.draft.switch(&format!("{}{name}", self.prefix))
    }

    fn link(&mut self, devices: [usize; 2], rate: f64, kind: CableKind) {
        if let [Some(a), Some(b)] = devices.map(|device| self.vertices[device]) {
            self.draft.link([a, b], rate, kind);
        }
    }

    /// The CPUs, all linked to each other, and the PCI trees below them.
    fn add_tree(&mut self) {
        let mut cpus = Vec::new();
        for (index, device) in self.inventory.devices.iter().enumerate() {
            let name = match &device.role {
                Role::Cpu(cpu) => Some(format!("CPU {}", cpu.numa_node.unwrap_or(0))),
                Role::Switch => Some(format!("PCIe {}", device.address)),
                Role::Nic(_) => Some(format!("NIC {}", device.address)),
                Role::Gpu(_) => None,
            };
            if let Some(name) = name {
                self.vertices[index] = Some(self.switch(name.trim_end()));
            }
            if let Role::Cpu(cpu) = &device.role {
                let rate = rates::between_cpus(cpu);
                for &other in &cpus {
                    self.link([other, index], rate, CableKind::Pcie);
                    (self.draft).assume(format!("each pair of NUMA nodes has {rate} GB/s"));
                }
                cpus.push(index);
            } else if let Some(parent) = device.parent {
                let rate = self.rate_to_parent(device);
                self.link([index, parent], rate, CableKind::Pcie);
            }
        }
    }

    fn rate_to_parent(&mut self, device: &Device) -> f64 {
        if device.address.is_empty() {
            return rates::UNLIMITED;
        }
        if device.lane_speed.is_none() || device.lanes.is_none() {
            (self.draft)
                .assume("a PCIe link without a speed has 8 GT/s, and without a width 16 lanes");
        }
        rates::pcie(device)
    }

    fn cpu_of(&self, device: usize) -> usize {
        let above = std::iter::successors(Some(device), |&it| self.inventory.devices[it].parent);
        above.last().unwrap_or(device)
    }

    fn add_nvlinks(&mut self, gpus: &[(usize, &GpuDetails)]) {
        let inventory = self.inventory;
        let (mut switches, mut has_links) = (None, false);
        // The rate that each GPU gives for its links to each other one.
        let mut pairs = BTreeMap::<[usize; 2], f64>::new();
        for &(index, gpu) in gpus {
            let mut to_switches = 0.0;
            for (end, count) in gpu.links.iter().filter(|(_, count)| *count > 0) {
                let rate = rates::nvlink(gpu) * f64::from(*count);
                let is_gpu = |&it: &usize| matches!(inventory.devices[it].role, Role::Gpu(_));
                match end {
                    LinkEnd::Switches => to_switches += rate,
                    LinkEnd::Cpu => self.link([index, self.cpu_of(index)], rate, CableKind::NvLink),
                    LinkEnd::Gpu(address) => match inventory.find(address).filter(is_gpu) {
                        Some(peer) if peer != index => {
                            *pairs.entry([index, peer]).or_default() += rate
                        }
                        _ => {
                            self.draft
                                .assume("NVLinks that lead to no other GPU are left out");
                            continue;
                        }
                    },
                }
                has_links = true;
                if gpu.sm.is_none() && gpu.gcn.is_empty() {
                    (self.draft).assume("a GPU of unknown model has the NVLinks of an A100");
                }
            }
            if let (Some(rank), true) = (self.vertices[index], to_switches > 0.0) {
                let switches = *switches.get_or_insert_with(|| self.switch("NVSwitch"));
                (self.draft).link([rank, switches], to_switches, CableKind::NvLink);
            }
            if let Some(megabytes) = gpu.chip_to_chip.filter(|&it| it > 0.0) {
                self.link(
                    [index, self.cpu_of(index)],
                    megabytes / 1e3,
                    CableKind::NvLink,
                );
            }
        }
        for (&[a, b], &rate) in &pairs {
            match pairs.get(&[b, a]) {
                Some(_) if b < a => {}
                back => self.link(
                    [a, b],
                    back.map_or(rate, |it| it.min(rate)),
                    CableKind::NvLink,
                ),
            }
        }
        if !has_links && gpus.len() > 1 {
            self.draft
                .assume("the GPUs have only PCIe, since no NVLink is known");
        }
    }

    /// As in a run, cards without RDMA serve only if there is no other.
    fn add_network(&mut self, network: u32) -> Result<(), String> {
        let devices = self.inventory.devices.iter().enumerate();
        let mut cards: Vec<(usize, &Device, &Nic)> =
            Vec::from_iter(devices.filter_map(|(index, device)| match &device.role {
                Role::Nic(nic) if self.vertices[index].is_some() => Some((index, device, nic)),
                _ => None,
            }));
        let has_rdma = cards.iter().any(|card| card.2.has_rdma);
        cards.retain(|card| card.2.has_rdma == has_rdma);
        if cards.is_empty() {
            return Err("the ranks need several nodes, and it has no network device".into());
        }
        for (index, device, nic) in cards {
            let mut megabits = |port: Option<u32>| {
                f64::from(port.unwrap_or_else(|| {
                    self.draft
                        .assume("a network port without a speed has 10 Gb/s");
                    rates::UNKNOWN_PORT_MEGABITS
                }))
            };
            let rate = match (&nic.ports[..], device.address.is_empty()) {
                ([], true) => megabits(None) / 8e3,
                ([], false) => {
                    (self.draft).assume("a network card without <net> is as fast as its PCIe link");
                    rates::pcie(device)
                }
                (ports, _) => ports.iter().map(|&port| megabits(port)).sum::<f64>() / 8e3,
            };
            let kind = if has_rdma {
                CableKind::Verbs
            } else {
                CableKind::Tcp
            };
            if let Some(card) = self.vertices[index] {
                self.draft.link([card, network], rate, kind);
            }
        }
        Ok(())
    }
}
