//! Which events come before which, and whether what they wrote is visible by then.

use super::budget::Budget;
use crate::ir::Refusal;

/// An event. Its predecessors have lower numbers.
pub type Node = u32;

/// An index of an edge.
pub type EdgeId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    None,
    /// The earlier event has run, so its reads are over. Its writes may still be on their way.
    Relaxed,
    /// Its writes are visible too.
    Fenced,
}

#[derive(Default)]
pub struct Graph {
    /// The edges into each node, one node after another.
    edges: Vec<(Node, Order)>,
    /// For each node, where its edges end, and whether it lies between two calls of a rank.
    nodes: Vec<(u32, bool)>,
}

/// The sources of one sweep that reach a node, a bit for each.
#[derive(Clone, Copy, Default)]
struct Reach {
    any: u128,
    fenced: u128,
    /// Those fenced before the end of a call. A kernel's end makes them visible to all, so from
    /// there any chain will do.
    published: u128,
}

impl Graph {
    pub fn edges(&self) -> usize {
        self.edges.len()
    }

    /// Adds an edge into the node that is added next.
    pub fn edge(&mut self, from: Node, order: Order) -> EdgeId {
        self.edges.push((from, order));
        self.edges.len() - 1
    }

    /// Adds a node, with fenced edges from `after`.
    pub fn node(&mut self, after: impl IntoIterator<Item = Node>) -> Node {
        self.edges
            .extend(after.into_iter().map(|from| (from, Order::Fenced)));
        self.nodes.push((self.edges.len() as u32, false));
        self.nodes.len() as Node - 1
    }

    pub fn node_between_calls(&mut self, after: impl IntoIterator<Item = Node>) -> Node {
        let node = self.node(after);
        self.nodes[node as usize].1 = true;
        node
    }

    /// Says whether the edge was still there.
    pub fn remove(&mut self, edge: EdgeId) -> bool {
        std::mem::replace(&mut self.edges[edge].1, Order::None) != Order::None
    }

    fn edges_into(&self, node: Node) -> &[(Node, Order)] {
        let start = node
            .checked_sub(1)
            .map_or(0, |before| self.nodes[before as usize].0);
        &self.edges[start as usize..self.nodes[node as usize].0 as usize]
    }

    /// How the first node of each pair is ordered before the second. A node is before itself.
    pub fn orders(
        &self,
        pairs: &[(Node, Node)],
        budget: &mut Budget,
    ) -> Result<Vec<Order>, Refusal> {
        let mut orders = vec![Order::None; pairs.len()];
        let mut open = Vec::new();
        for (index, &(from, to)) in pairs.iter().enumerate() {
            let mut nearest = self.edges_into(to).iter().take(16);
            if from == to || nearest.any(|&edge| edge == (from, Order::Fenced)) {
                orders[index] = Order::Fenced;
            } else if from < to {
                open.push((from, to, index));
            }
        }
        open.sort_unstable();
        let by_source = Vec::from_iter(open.chunk_by(|a, b| a.0 == b.0));
        let mut reach = Vec::new();
        for batch in by_source.chunks(u128::BITS as usize) {
            let first = batch[0][0].0;
            let last = batch
                .iter()
                .map(|pairs| pairs[pairs.len() - 1].1)
                .fold(first, Node::max);
            reach.clear();
            reach.resize((last - first) as usize + 1, Reach::default());
            for (bit, pairs) in batch.iter().enumerate() {
                let own = &mut reach[(pairs[0].0 - first) as usize];
                (own.any, own.fenced) = (1 << bit, 1 << bit);
            }
            budget.spend(self.sweep(first, &mut reach))?;
            for (bit, pairs) in batch.iter().enumerate() {
                for &(_, to, index) in *pairs {
                    let found = reach[(to - first) as usize];
                    if (found.fenced | found.published) >> bit & 1 == 1 {
                        orders[index] = Order::Fenced;
                    } else if found.any >> bit & 1 == 1 {
                        orders[index] = Order::Relaxed;
                    }
                }
            }
        }
        Ok(orders)
    }

    /// Carries `reach`, which starts at the node `first`, along the edges. Gives the work done.
    fn sweep(&self, first: Node, reach: &mut [Reach]) -> u64 {
        let mut work = 0;
        for index in 0..reach.len() {
            let (node, mut own) = (first + index as Node, reach[index]);
            let edges = self.edges_into(node);
            work += 1 + edges.len() as u64;
            for &(from, order) in edges {
                if from >= first && order != Order::None {
                    let earlier = &reach[(from - first) as usize];
                    own.any |= earlier.any;
                    own.published |= earlier.published;
                    own.fenced |= if order == Order::Fenced {
                        earlier.fenced
                    } else {
                        0
                    };
                }
            }
            if self.nodes[node as usize].1 {
                own.published |= own.fenced;
            }
            reach[index] = own;
        }
        work
    }
}
