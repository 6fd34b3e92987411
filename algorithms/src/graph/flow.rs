//! Finds the cuts that keep a demand from reaching each of several sinks.
//!
//! As in Hao and Orlin's minimum cut, a sink that has been served becomes a source, and the residual
//! graph is kept. No cut is missed, since each is tested at the first sink within it. Later sinks
//! find sources close by, so all of them together cost little more than one maximum flow.

use super::links::{Edge, LinkGraph};

/// A supply that no demand uses up.
pub const UNLIMITED: i64 = i64::MAX;
const UNREACHED: u32 = u32::MAX;

/// Sets of vertices, each with a sink in it, whose own supply and incoming capacity are together
/// below `demand`. There are none only if every sink can get it. `capacities` are by edge.
pub fn narrow_cuts(
    graph: &LinkGraph,
    capacities: Vec<i64>,
    supplies: Vec<i64>,
    demand: i64,
    sinks: impl Iterator<Item = u32>,
) -> Vec<Vec<u32>> {
    let mut flow = Flow {
        graph,
        residuals: capacities,
        supplies,
        distances: vec![UNREACHED; graph.vertices()],
        tried: vec![0; graph.vertices()],
        reached: Vec::new(),
    };
    let mut cuts = Vec::new();
    for sink in sinks {
        let mut missing = demand;
        while missing > 0 && flow.search(sink, missing) {
            missing -= flow.pull(sink, missing);
        }
        if missing > 0 {
            cuts.push(flow.reached.clone());
        }
        flow.supplies[sink as usize] = UNLIMITED;
    }
    cuts
}

/// Dinic's algorithm, run backwards from the sink.
struct Flow<'a> {
    graph: &'a LinkGraph,
    residuals: Vec<i64>,
    supplies: Vec<i64>,
    /// Edges to the sink, for the vertices in `reached`.
    distances: Vec<u32>,
    /// How many of a vertex's edges bring nothing more in this phase.
    tried: Vec<usize>,
    reached: Vec<u32>,
}

impl Flow<'_> {
    /// Labels vertices by their distance to `sink`, until they supply `wanted`. Tells if any has a supply.
    fn search(&mut self, sink: u32, wanted: i64) -> bool {
        for vertex in self.reached.drain(..) {
            self.distances[vertex as usize] = UNREACHED;
            self.tried[vertex as usize] = 0;
        }
        self.distances[sink as usize] = 0;
        self.reached.push(sink);
        let (mut found, mut next) = (self.supplies[sink as usize], 0);
        while found < wanted && next < self.reached.len() && self.reached.len() < self.tried.len() {
            let vertex = self.reached[next];
            next += 1;
            for &(edge, from) in self.graph.outgoing(vertex) {
                let residual = self.residuals[edge.reversed().index()];
                if residual > 0 && self.distances[from as usize] == UNREACHED {
                    self.distances[from as usize] = self.distances[vertex as usize] + 1;
                    self.reached.push(from);
                    found = found.saturating_add(self.supplies[from as usize].min(residual));
                }
            }
        }
        found > 0
    }

    /// Moves up to `wanted` to `sink` along the labels, and tells how much.
    fn pull(&mut self, sink: u32, wanted: i64) -> i64 {
        let (mut pulled, mut vertex) = (0, sink);
        let mut path = Vec::<Edge>::new();
        while pulled < wanted {
            let supply = self.supplies[vertex as usize];
            if supply > 0 {
                let residuals = path.iter().map(|edge| self.residuals[edge.index()]);
                let amount = residuals.fold(supply.min(wanted - pulled), i64::min);
                for edge in path.drain(..) {
                    self.residuals[edge.index()] -= amount;
                    self.residuals[edge.reversed().index()] += amount;
                }
                self.supplies[vertex as usize] -= amount;
                (pulled, vertex) = (pulled + amount, sink);
            } else if let Some((edge, from)) = self.next_edge(vertex) {
                path.push(edge);
                vertex = from;
            } else if let Some(edge) = path.pop() {
                vertex = self.graph.ends(edge)[1];
                self.tried[vertex as usize] += 1;
            } else {
                break;
            }
        }
        pulled
    }

    /// The next edge with room that leads to `vertex` from one step further out, and its start.
    fn next_edge(&mut self, vertex: u32) -> Option<(Edge, u32)> {
        let tried = &mut self.tried[vertex as usize];
        loop {
            let &(edge, from) = self.graph.outgoing(vertex).get(*tried)?;
            if self.distances[from as usize] == self.distances[vertex as usize] + 1
                && self.residuals[edge.reversed().index()] > 0
            {
                return Some((edge.reversed(), from));
            }
            *tried += 1;
        }
    }
}
