//! The cheapest paths from one GPU to others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::links::{Edge, LinkGraph};

/// The GPUs that a path crosses, and then its price. Positive floats are ordered as their bits are.
type Distance = (u32, u64);

/// For each vertex, the last edge of its cheapest path among those that cross the fewest GPUs.
pub struct Paths<'a> {
    graph: &'a LinkGraph,
    last_edges: Vec<Option<Edge>>,
}

impl<'a> Paths<'a> {
    /// Dijkstra's algorithm, until it has reached all `targets`. `prices` are by edge.
    pub fn new(graph: &'a LinkGraph, source: u32, targets: &[u32], prices: &[f64]) -> Self {
        let mut last_edges = vec![None; graph.vertices()];
        let mut distances: Vec<Distance> = vec![(u32::MAX, 0); graph.vertices()];
        distances[source as usize] = (0, 0);
        let mut pending = BinaryHeap::from([Reverse(((0, 0), source))]);
        let mut open_targets = targets.iter().peekable();
        while let Some(Reverse((onward, vertex))) = pending.pop() {
            let is_settled = |target: &&u32| distances[**target as usize] <= onward;
            while open_targets.next_if(is_settled).is_some() {}
            if open_targets.peek().is_none() {
                break;
            }
            for &(edge, to) in graph.outgoing(vertex) {
                let edge = graph.bundle(edge);
                let price = (f64::from_bits(onward.1) + prices[edge.index()]).to_bits();
                if (onward.0, price) < distances[to as usize] {
                    distances[to as usize] = (onward.0, price);
                    last_edges[to as usize] = Some(edge);
                    let crossed = onward.0 + u32::from(graph.is_gpu(to));
                    pending.push(Reverse(((crossed, price), to)));
                }
            }
        }
        Self { graph, last_edges }
    }

    /// The edges to one of the targets, from the last to the first.
    pub fn backwards(&self, target: u32) -> impl Iterator<Item = Edge> {
        let before = |edge: &Edge| self.last_edges[self.graph.ends(*edge)[0] as usize];
        std::iter::successors(self.last_edges[target as usize], before)
    }
}
