//! Packs trees for an all-reduce, which loads both directions of a link alike and may have any roots.
//!
//! No theorem gives the best such packing with switches. So each tree in turn is taken out and grown
//! again under prices that rise exponentially with a link's time, more steeply in each pass.

use super::growth::{Branch, Guide, Tree};
use super::outcome::{Progress, Report, SynthesisError};
use crate::graph::{Edge, LinkGraph};

const STEEPNESSES: [f64; 5] = [4.0, 8.0, 16.0, 32.0, 64.0];
/// Every link costs at least this much of the busiest one's price, so that routes stay short.
const LEAST_PRICE: f64 = 1e-3;
/// What each level of depth adds to a branch's price, relatively, so that trees stay shallow.
const DEPTH_PRICE: f64 = 0.05;

/// The best packing of `count` trees that any pass ends with. `bound` is the most GB/s that they could carry.
pub fn pack(
    graph: &LinkGraph,
    count: usize,
    bound: f64,
    report: &mut Report,
) -> Result<Vec<Tree>, SynthesisError> {
    let mut loads = Loads {
        graph,
        chunks: vec![0; graph.links().len()],
        taken: Vec::new(),
        scale: count as f64 / bound,
        steepness: 0.0,
    };
    let (mut links, mut best) = (
        vec![Vec::<usize>::new(); count],
        (f64::INFINITY, Vec::new()),
    );
    for (pass, steepness) in STEEPNESSES.into_iter().enumerate() {
        loads.steepness = steepness;
        let mut trees = Vec::with_capacity(count);
        for (index, links) in links.iter_mut().enumerate() {
            let (done, all) = (pass * count + index, STEEPNESSES.len() * count);
            report(Progress::Packing { done, all })?;
            for &link in links.iter() {
                loads.chunks[link] -= 1;
            }
            let mut tree = Tree::new((index * graph.gpus() as usize / count) as u32, graph.gpus());
            tree.grow(graph, 1, &mut loads);
            *links = std::mem::take(&mut loads.taken);
            trees.push(tree);
        }
        let times = (graph.links().iter().zip(&loads.chunks))
            .map(|(link, &chunks)| f64::from(chunks) / link.rate);
        loads.scale = times.fold(0.0, f64::max);
        if loads.scale < best.0 {
            best = (loads.scale, trees);
        }
    }
    best.1.sort_unstable();
    Ok(best.1)
}

struct Loads<'a> {
    graph: &'a LinkGraph,
    /// By link, in each direction.
    chunks: Vec<u32>,
    /// The links of the growing tree.
    taken: Vec<usize>,
    /// The busiest link's time.
    scale: f64,
    steepness: f64,
}

impl Guide for Loads<'_> {
    fn price(&self, branch: &Branch) -> f64 {
        let of_edge = |&edge: &Edge| {
            let step = 1.0 / (self.graph.rate(edge) * self.scale);
            let time = f64::from(self.chunks[edge.link()] + 1) * step;
            let rise = (self.steepness * (time - 1.0)).min(300.0).exp()
                * -(-self.steepness * step).exp_m1();
            rise + LEAST_PRICE * self.steepness * step
        };
        branch.edges.iter().map(of_edge).sum::<f64>()
            * (1.0 + DEPTH_PRICE * f64::from(branch.depth))
    }

    fn allows(&mut self, _: &Branch) -> bool {
        true
    }

    fn take(&mut self, edges: &[Edge], _: u32) {
        for edge in edges {
            self.chunks[edge.link()] += 1;
            self.taken.push(edge.link());
        }
    }
}
