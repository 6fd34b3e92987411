//! What a built-in sends between nodes, known without generating it.

use super::oneshot::sums_nodes_first;
use super::{Algorithm, Nodes, Request};
use crate::ir::Collective;

impl Algorithm {
    /// What all nodes together send beyond the least that the collective needs, in lengths of the
    /// larger buffer. The least is one copy or sum of each element for each further node.
    #[doc(hidden)]
    pub fn network_surplus(self, request: &Request, nodes: &Nodes) -> f64 {
        let (ranks, further_nodes) = (f64::from(nodes.ranks()), (nodes.count() - 1) as f64);
        let outside = |own: &[u32]| ranks - own.len() as f64;
        let remote_pairs = |own: &Vec<u32>| own.len() as f64 * outside(own);
        let pairs: f64 = nodes.members().iter().map(remote_pairs).sum();
        match (self, request.collective) {
            (Self::OneShot, _) if sums_nodes_first(nodes) => further_nodes * (further_nodes - 1.0),
            (Self::OneShot, _) => pairs - 2.0 * further_nodes,
            (Self::AllPairs, Collective::AllReduce) => 2.0 * (pairs / ranks - further_nodes),
            (Self::AllPairs, Collective::AllGather | Collective::ReduceScatter) => {
                pairs / ranks - further_nodes
            }
            (Self::AllPairs, Collective::Broadcast | Collective::Reduce) => {
                outside(nodes.ranks_of(nodes.home(request.root.0).0)) - further_nodes
            }
            _ => 0.0,
        }
    }

    /// Whether a rank talks only to those in its own place on other nodes, if `nodes` are equal.
    #[doc(hidden)]
    pub fn keeps_rails(self, nodes: &Nodes) -> bool {
        match self {
            Self::OneShot if sums_nodes_first(nodes) => true,
            Self::AllPairs | Self::OneShot => !nodes.have_two_levels(),
            _ => true,
        }
    }
}
