//! Chooses the number of chunks, and how many of them each edge may carry.
//!
//! An edge carries whole chunks, so part of its rate is lost, and the less the more chunks there are.
//! By Edmonds' theorem the trees fit exactly if every GPU can get a flow of all chunks.

use super::outcome::{Progress, Report, SynthesisError};
use crate::graph::LinkGraph;
use crate::graph::flow::narrow_cuts;

/// The share of the optimum at which the search ends.
pub const CLOSE: f64 = 0.99;
/// Shares that differ by less, relatively, count as equal.
const RESOLUTION: f64 = 1e-4;

/// Capacities in which the trees fit.
pub struct Fit {
    /// The trees from each GPU.
    pub chunks: u32,
    /// By edge.
    pub capacities: Vec<i64>,
    /// Of the optimum, if the busiest edge is full.
    pub share: f64,
}

impl Fit {
    /// The best fit with so many chunks.
    pub fn best(graph: &LinkGraph, optimum: f64, chunks: u32) -> Self {
        // At a share that is low enough, each edge can carry all transfers.
        let mut share = 0.5;
        loop {
            match Self::new(graph, optimum, chunks, share) {
                Some(fit) => return fit.tightened(graph, optimum),
                None => share /= 2.0,
            }
        }
    }

    /// The capacities at which a call gets `share` of `optimum`, if the trees fit them.
    fn new(graph: &LinkGraph, optimum: f64, chunks: u32, share: f64) -> Option<Self> {
        let trees = i64::from(graph.gpus()) * i64::from(chunks);
        let chunk_rate = share * optimum / trees as f64;
        // A quotient that is whole must not be rounded down for an error in its last bit.
        let capacity = |edge| (graph.rate(edge) / chunk_rate * (1.0 + 1e-9)) as i64;
        let transfers = trees * i64::from(graph.gpus());
        let capacities = Vec::from_iter(graph.edges().map(|edge| capacity(edge).min(transfers)));
        let mut supplies = vec![0; graph.vertices()];
        supplies[..graph.gpus() as usize].fill(i64::from(chunks));
        let cuts = narrow_cuts(graph, capacities.clone(), supplies, trees, 0..graph.gpus());
        cuts.is_empty().then_some(Self {
            chunks,
            capacities,
            share,
        })
    }

    /// The best fit with the same chunks, by bisection.
    fn tightened(mut self, graph: &LinkGraph, optimum: f64) -> Self {
        let (mut too_high, mut share) = (1.0, 1.0);
        while too_high > self.share * (1.0 + RESOLUTION) {
            match Self::new(graph, optimum, self.chunks, share) {
                Some(better) => self = better,
                None => too_high = share,
            }
            share = (self.share + too_high) / 2.0;
        }
        self
    }
}

/// The fit with the fewest chunks that is close to `optimum`, or else the best with up to `most`.
pub fn search(
    graph: &LinkGraph,
    optimum: f64,
    most: u32,
    report: &mut Report,
) -> Result<Fit, SynthesisError> {
    let fit =
        |chunks, share| Some(Fit::new(graph, optimum, chunks, share)?.tightened(graph, optimum));
    for chunks in 1..=most {
        report(Progress::Trying(chunks))?;
        if let Some(close) = fit(chunks, CLOSE) {
            return Ok(close);
        }
    }
    let mut best = Fit::best(graph, optimum, 1);
    for chunks in 2..=most {
        report(Progress::Trying(chunks))?;
        best = fit(chunks, best.share * (1.0 + 2.0 * RESOLUTION)).unwrap_or(best);
    }
    Ok(best)
}
