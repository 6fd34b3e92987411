//! Grows one spanning tree, always by the cheapest branch that is allowed.
//!
//! A branch is a path from a GPU of the tree through switches to a new GPU.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::graph::{Edge, LinkGraph};

/// Where a GPU is in a tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    /// The root is its own.
    pub parent: u32,
    pub depth: u32,
}

/// The way of one chunk to the GPUs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tree {
    pub root: u32,
    /// By GPU. `None` until the tree reaches it.
    nodes: Vec<Option<Node>>,
}

/// A branch, or its beginning.
pub struct Branch<'a> {
    pub sender: u32,
    /// From the last to the first.
    pub edges: &'a [Edge],
    /// The GPU at its end, unless it has only come to a switch.
    pub receiver: Option<u32>,
    /// The depth that it gives a receiver.
    pub depth: u32,
}

/// Steers a tree's growth.
pub trait Guide {
    /// Not negative. It never falls as a branch gets longer or the tree grows.
    fn price(&self, branch: &Branch) -> f64;
    fn allows(&mut self, branch: &Branch) -> bool;
    fn take(&mut self, edges: &[Edge], receiver: u32);
}

impl Tree {
    pub fn new(root: u32, gpus: u32) -> Self {
        let mut nodes = vec![None; gpus as usize];
        nodes[root as usize] = Some(Node {
            parent: root,
            depth: 0,
        });
        Self { root, nodes }
    }

    /// The GPUs that it has reached.
    pub fn members(&self) -> impl Iterator<Item = (u32, Node)> {
        (0..)
            .zip(&self.nodes)
            .filter_map(|(gpu, node)| Some((gpu, (*node)?)))
    }

    pub fn depth(&self) -> u32 {
        self.members()
            .map(|(_, node)| node.depth)
            .max()
            .unwrap_or(0)
    }

    pub fn is_complete(&self) -> bool {
        self.nodes.iter().all(Option::is_some)
    }

    /// Adds branches while it finds any, and tells whether it found one. At most `breadth` paths go
    /// on from each edge into a switch.
    pub fn grow(&mut self, graph: &LinkGraph, breadth: usize, guide: &mut impl Guide) -> bool {
        let (mut search, mut missing) = (Search::default(), self.nodes.len());
        for (gpu, _) in self.members() {
            search.start_at(gpu);
            missing -= 1;
        }
        let (missing_before, mut edges) = (missing, Vec::new());
        let mut passes = vec![0; 2 * graph.links().len()];
        let mut may_pass = |edge: Edge| {
            passes[edge.index()] += 1;
            passes[edge.index()] <= breadth
        };
        while let Some(Reverse((price, index))) = search.pending.pop().filter(|_| missing > 0) {
            let Path { sender, end, last } = search.paths[index];
            let receiver = (last.is_some() && graph.is_gpu(end)).then_some(end);
            if receiver.is_some_and(|gpu| self.nodes[gpu as usize].is_some()) {
                continue;
            }
            let steps = std::iter::successors(last, |&(_, before)| search.paths[before].last);
            edges.clear();
            edges.extend(steps.map(|(edge, _)| edge));
            let depth = 1 + self.nodes[sender as usize].map_or(0, |node| node.depth);
            let branch = Branch {
                sender,
                edges: &edges,
                receiver,
                depth,
            };
            let price_now = ordered(guide.price(&branch));
            if price_now > price {
                search.pending.push(Reverse((price_now, index)));
            } else if !guide.allows(&branch) {
                continue;
            } else if receiver.is_some() {
                guide.take(&edges, end);
                self.nodes[end as usize] = Some(Node {
                    parent: sender,
                    depth,
                });
                search.start_at(end);
                missing -= 1;
            } else if last.is_none_or(|(edge, _)| may_pass(edge)) {
                edges.insert(0, Edge::along(0));
                for &(edge, end) in graph.outgoing(end) {
                    edges[0] = edge;
                    let is_new = match self.nodes.get(end as usize) {
                        Some(node) => node.is_none(),
                        None => edges[1..].iter().all(|&it| graph.ends(it)[1] != end),
                    };
                    if is_new {
                        let (receiver, last) =
                            (graph.is_gpu(end).then_some(end), Some((edge, index)));
                        let longer = Branch {
                            sender,
                            edges: &edges,
                            receiver,
                            depth,
                        };
                        search.push(guide.price(&longer), Path { sender, end, last });
                    }
                }
            }
        }
        missing < missing_before
    }
}

/// An integer that is ordered as the price is. An empty sum is -0.0.
fn ordered(price: f64) -> u64 {
    price.abs().to_bits()
}

#[derive(Clone, Copy)]
struct Path {
    sender: u32,
    end: u32,
    /// The last edge, and the index of the path before it.
    last: Option<(Edge, usize)>,
}

#[derive(Default)]
struct Search {
    paths: Vec<Path>,
    /// A path's price when it was last asked, and its index.
    pending: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Search {
    fn start_at(&mut self, gpu: u32) {
        let (sender, end, last) = (gpu, gpu, None);
        self.push(0.0, Path { sender, end, last });
    }

    fn push(&mut self, price: f64, path: Path) {
        self.pending
            .push(Reverse((ordered(price), self.paths.len())));
        self.paths.push(path);
    }
}
