//! A link graph with what a topology says besides: nodes, names, and each link's kind and latency.

mod draft;
mod model;
mod usage;

use std::sync::Arc;

use oxccl_algorithms::graph::{Edge, LinkGraph};
use oxccl_transports::LinkKind;
use serde::{Deserialize, Serialize};

pub(super) use draft::Draft;
pub use usage::{Best, Bottleneck, CableLoad, LinkUse};

/// What a link is made of. The later kinds cross a network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum CableKind {
    Memory,
    #[default]
    #[serde(alias = "xgmi")]
    NvLink,
    Pcie,
    Verbs,
    Plugin,
    Tcp,
}

impl CableKind {
    /// Its word in a topology file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::NvLink => "nvlink",
            Self::Pcie => "pcie",
            Self::Verbs => "verbs",
            Self::Plugin => "plugin",
            Self::Tcp => "tcp",
        }
    }

    pub(super) fn of_network(kind: LinkKind) -> Self {
        match kind {
            LinkKind::Verbs => Self::Verbs,
            LinkKind::Plugin => Self::Plugin,
            LinkKind::Tcp | LinkKind::P2p | LinkKind::Host => Self::Tcp,
        }
    }

    /// The kind of network that it is part of.
    fn network(self) -> Option<LinkKind> {
        match self {
            Self::Memory | Self::NvLink | Self::Pcie => None,
            Self::Verbs => Some(LinkKind::Verbs),
            Self::Plugin => Some(LinkKind::Plugin),
            Self::Tcp => Some(LinkKind::Tcp),
        }
    }
}

/// One link of a topology.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Cable {
    /// The vertices that it joins.
    pub ends: [u32; 2],
    /// GB/s in each direction.
    pub rate: f64,
    /// What it is made of.
    pub kind: CableKind,
    /// The microseconds that it adds to a hop, if the topology says.
    pub latency: Option<f64>,
}

/// A topology with ranks on it. The ranks are its graph's GPUs.
#[derive(Clone, Debug)]
pub struct Fabric {
    graph: Arc<LinkGraph>,
    /// In the order of the graph's links.
    cables: Vec<Cable>,
    /// Of the switches. It is empty if they go by their numbers.
    names: Vec<String>,
    nodes: Vec<Vec<u32>>,
    assumptions: Vec<String>,
}

impl Fabric {
    /// The vertices, links and rates.
    pub fn graph(&self) -> &LinkGraph {
        &self.graph
    }

    /// The graph's links, in its order.
    pub fn cables(&self) -> &[Cable] {
        &self.cables
    }

    /// The ranks of each node.
    pub fn nodes(&self) -> &[Vec<u32>] {
        &self.nodes
    }

    /// What the topology did not say, and was taken for it.
    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    /// A vertex in words.
    pub fn name(&self, vertex: u32) -> String {
        let switch = vertex.checked_sub(self.graph.gpus());
        let own = switch.and_then(|switch| self.names.get(switch as usize));
        own.cloned().unwrap_or_else(|| self.graph.names(&[vertex]))
    }

    /// One direction of a link in words.
    pub(super) fn edge_name(&self, edge: Edge) -> String {
        let [from, to] = self.graph.ends(edge).map(|vertex| self.name(vertex));
        format!("the link from {from} to {to}")
    }

    /// Ascending vertices in words.
    fn names(&self, vertices: &[u32]) -> String {
        let is_gpu = |&vertex: &u32| self.graph.is_gpu(vertex);
        let (gpus, switches) = vertices.split_at(vertices.partition_point(is_gpu));
        match switches {
            _ if self.names.is_empty() || switches.is_empty() => self.graph.names(vertices),
            [only] => format!("{} and {}", self.graph.names(gpus), self.name(*only)),
            _ => format!("{} and {} switches", self.graph.names(gpus), switches.len()),
        }
    }
}
