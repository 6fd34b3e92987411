//! A cluster of equal nodes, as a topology file of version 1 describes it.

use oxccl_algorithms::Nodes;
use oxccl_algorithms::cost::{PathKind, Place, Speeds, Wiring};
use oxccl_transports::LinkKind;
use serde::Deserialize;

use super::graph_file::in_words;
use crate::selection::HardwareModel;
use crate::selection::simulation::constants::{CACHE_BYTES, GIGABYTES, MULTIPROCESSORS};
use crate::selection::topology::{self, TopologyModel};

/// The tables of a topology file. `docs/simulate.md` gives each key's meaning and default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct EqualNodes {
    node: Node,
    network: Network,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Node {
    ranks: Option<u32>,
    gpus: Option<u32>,
    links: LocalLinks,
    nvlink: Option<f64>,
    pcie: Option<f64>,
    islands: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Network {
    links: NetworkLinks,
    devices: Option<u32>,
    rate: Option<f64>,
    latency: Option<f64>,
    gpudirect: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LocalLinks {
    #[default]
    P2p,
    Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum NetworkLinks {
    #[default]
    Tcp,
    Verbs,
    Plugin,
}

/// A cluster with ranks on it.
pub(crate) struct EqualLayout {
    pub(crate) hardware: HardwareModel,
    pub(super) places: Vec<Place>,
    pub(crate) speeds: Speeds,
    /// The route between two GPUs of a node.
    pub(super) local_route: PathKind,
    pub(super) network: LinkKind,
}

impl EqualNodes {
    pub(super) fn read(mut tables: toml::Table) -> Result<Self, String> {
        // The only words among the values name kinds of link, which may be in any letter case.
        for (_, table) in &mut tables {
            if let Some(toml::Value::String(kind)) = table.get_mut("links") {
                kind.make_ascii_lowercase();
            }
        }
        let nodes: Self = tables.try_into().map_err(in_words)?;
        nodes.check().map(|()| nodes)
    }

    /// The ranks on each node, unless one node takes all.
    pub(super) fn ranks(&self) -> Option<u32> {
        self.node.ranks
    }

    pub(super) fn set_ranks(&mut self, ranks: u32) {
        self.node.ranks = Some(ranks);
    }

    fn check(&self) -> Result<(), String> {
        let Self { node, network } = self;
        for (key, count) in [
            ("node.ranks", node.ranks),
            ("node.islands", node.islands),
            ("network.devices", network.devices),
        ] {
            if count == Some(0) {
                return Err(format!("{key} must be at least 1"));
            }
        }
        for (key, figure, least) in [
            ("node.nvlink", node.nvlink, 1e-6),
            ("node.pcie", node.pcie, 1e-6),
            ("network.rate", network.rate, 1e-6),
            ("network.latency", network.latency, 0.0),
        ] {
            if figure.is_some_and(|figure| !(least..=1e6).contains(&figure)) {
                return Err(format!("{key} must be from {least} to 1000000"));
            }
        }
        if node.gpus == Some(0) && (node.nvlink.or(node.pcie).is_some() || node.islands.is_some()) {
            return Err("a node with gpus = 0 has no nvlink, pcie or islands".into());
        }
        if network.gpudirect == Some(true) && network.links == NetworkLinks::Tcp {
            return Err("network.gpudirect needs verbs or plugin links".into());
        }
        Ok(())
    }

    /// Places ranks node by node. Neighbours share a GPU, an island or a device if they must.
    pub(super) fn lay_out(&self, ranks: u32) -> Result<EqualLayout, String> {
        self.check()?;
        let Self { node, network } = self;
        let per_node = node.ranks.unwrap_or(ranks).min(ranks);
        let gpus = node.gpus.unwrap_or(per_node).min(per_node);
        let all_devices = network.devices.unwrap_or(1);
        let devices = all_devices.min(per_node);
        let place = |rank: u32| {
            let local = rank % per_node;
            let gpu = local * gpus / per_node;
            Place {
                node: rank / per_node,
                socket: 0,
                island: gpu * node.islands.unwrap_or(gpus).min(gpus) / gpus.max(1),
                gpu,
                device: local * devices / per_node,
            }
        };
        let local_route = match (gpus, node.links, node.nvlink) {
            (0, ..) => PathKind::Memory,
            (_, LocalLinks::Host, _) => PathKind::Host,
            (.., Some(_)) => PathKind::NvSwitch(1),
            _ => PathKind::Pcie,
        };
        let hardware = match gpus {
            0 => HardwareModel::cpu(per_node < ranks),
            _ if per_node > gpus * MULTIPROCESSORS => {
                return Err(format!("at most {MULTIPROCESSORS} ranks can share a GPU"));
            }
            _ => HardwareModel {
                sharing_processes: 0,
                gpus: (ranks * gpus).div_ceil(per_node),
                sm_budget: MULTIPROCESSORS / per_node.div_ceil(gpus),
                cache_bytes: CACHE_BYTES,
                lines_are_atomic: node.links == LocalLinks::P2p
                    && (gpus == 1 || node.nvlink.is_some()),
                has_network: per_node < ranks,
            },
        };
        let kind = match network.links {
            NetworkLinks::Tcp => LinkKind::Tcp,
            NetworkLinks::Verbs => LinkKind::Verbs,
            NetworkLinks::Plugin => LinkKind::Plugin,
        };
        let usual = topology::speeds(hardware, kind);
        let rate = |given: Option<f64>, usual| given.map_or(usual, |rate| rate * GIGABYTES);
        Ok(EqualLayout {
            hardware,
            places: (0..ranks).map(place).collect(),
            speeds: Speeds {
                nvlink: rate(node.nvlink, usual.nvlink),
                pcie: rate(node.pcie, usual.pcie),
                network: rate(network.rate, usual.network) * f64::from(all_devices)
                    / f64::from(devices),
                network_latency: network.latency.unwrap_or(usual.network_latency),
                network_is_staged: usual.network_is_staged || network.gpudirect == Some(false),
                ..usual
            },
            local_route,
            network: kind,
        })
    }
}

impl EqualLayout {
    /// The cluster as the library would model it, which counts NVLinks and knows of GPUDirect, but measures
    /// no other wire.
    pub(crate) fn topology(&self) -> TopologyModel {
        let assumed = Speeds {
            nvlink: self.speeds.nvlink,
            network_is_staged: self.speeds.network_is_staged,
            ..topology::speeds(self.hardware, self.network)
        };
        let per_node = self.places.partition_point(|place| place.node == 0);
        TopologyModel {
            nodes: Nodes::consecutive(self.places.len() as u32, per_node as u32)
                .expect("the first node has a rank"),
            wiring: self.wiring(assumed),
            stages_on_host: self.local_route == PathKind::Host
                || (self.hardware.has_network && self.network == LinkKind::Tcp),
        }
    }

    /// Whether ranks can reach their peers' buffers.
    pub(crate) fn allows_direct(&self) -> bool {
        self.local_route != PathKind::Host && !(self.hardware.is_cpu() && self.hardware.has_network)
    }

    pub(crate) fn wiring(&self, speeds: Speeds) -> Wiring {
        let route = |from: usize, to: usize| {
            let (from, to) = (self.places[from], self.places[to]);
            match self.local_route {
                _ if from.node != to.node => PathKind::Network,
                PathKind::NvSwitch(_) | PathKind::Pcie if from.gpu == to.gpu => PathKind::Memory,
                route => route,
            }
        };
        Wiring::new(self.places.clone(), speeds, route)
    }
}
