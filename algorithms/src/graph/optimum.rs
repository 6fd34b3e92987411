//! The best algorithm bandwidth that a graph allows a collective.
//!
//! What the GPUs on one side of a cut hold must cross it. For the collectives that pipelined trees
//! serve, the narrowest cut is also reached (Edmonds' theorem on packing arborescences).

use std::ops::Range;

use super::flow::narrow_cuts;
use super::links::LinkGraph;
use crate::ir::{Collective, Rank};

/// The most that any schedule gets from a graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimum {
    /// The larger buffer's length over the call's time, in GB/s.
    pub algbw: f64,
    /// Whether some schedule gets it. If not, it is only known to be a bound.
    pub is_reachable: bool,
    /// The links that set it, unless those are the borders of many parts at once.
    pub cut: Option<Cut>,
}

/// The links between two sides of a graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    /// The vertices of the side with fewer GPUs, in ascending order.
    pub vertices: Vec<u32>,
    /// The indices of the links that leave it.
    pub links: Vec<usize>,
    /// Their GB/s together, in each direction.
    pub rate: f64,
}

impl LinkGraph {
    /// The optimum of a collective. A `custom` one has none, nor has a single GPU or a `root` beyond
    /// the GPUs.
    pub fn optimum(&self, collective: Collective, root: Rank) -> Option<Optimum> {
        if self.gpus() < 2 || !self.is_gpu(root.0) {
            return None;
        }
        // Links are symmetric, so a collective and its reverse have one optimum.
        let (all, root) = (0..self.gpus(), root.0..root.0 + 1);
        match collective {
            Collective::AllGather | Collective::ReduceScatter => self.narrowest(all.clone(), all),
            Collective::Broadcast | Collective::Reduce => self.narrowest(root, all),
            Collective::Gather | Collective::Scatter => self.narrowest(all, root),
            Collective::AllReduce | Collective::AllToAll => {
                let bounds = self.partitions().map(|parts| match collective {
                    Collective::AllReduce => Some(gossip_bound(&parts)),
                    _ => self.exchange_bound(&parts),
                });
                let by_cut = match collective {
                    Collective::AllReduce => self.narrowest(root, all),
                    _ => None,
                };
                let best = least(by_cut.into_iter().chain(bounds.flatten()))?;
                Some(Optimum {
                    is_reachable: false,
                    ..best
                })
            }
            Collective::Custom => None,
        }
    }

    /// The optimum if `sources` hold equal shares, and each of `sinks` needs all of them.
    ///
    /// Each round assumes the best bandwidth so far, and looks for a cut that does not allow it.
    fn narrowest(&self, sources: Range<u32>, sinks: Range<u32>) -> Option<Optimum> {
        const SHARE: i64 = 1 << 32;
        let shares = sources.len() as i64;
        let limited_by = |side: Vec<u32>| {
            let inside = side.iter().filter(|it| sources.contains(it)).count() as i64;
            let cut = self.cut(&side);
            (inside < shares).then(|| Optimum {
                algbw: cut.rate * shares as f64 / (shares - inside) as f64,
                is_reachable: true,
                cut: Some(cut),
            })
        };
        let mut best = least((sinks.clone().take(2)).filter_map(|sink| limited_by(vec![sink])))?;
        loop {
            let (demand, mut supplies) = (shares * SHARE, vec![0; self.vertices()]);
            supplies[sources.start as usize..sources.end as usize].fill(SHARE);
            let capacity = |edge| ((self.rate(edge) / best.algbw).min(1.0) * demand as f64).ceil();
            let capacities = self.edges().map(|edge| capacity(edge) as i64).collect();
            let cuts = narrow_cuts(self, capacities, supplies, demand, sinks.clone());
            match least(cuts.into_iter().filter_map(limited_by)) {
                Some(narrower) if narrower.algbw < best.algbw => best = narrower,
                _ => return Some(best),
            }
        }
    }

    fn cut(&self, side: &[u32]) -> Cut {
        let mut is_inside = vec![false; self.vertices()];
        for &vertex in side {
            is_inside[vertex as usize] = true;
        }
        let leaving = side.iter().flat_map(|&vertex| self.outgoing(vertex));
        let leaving = leaving.filter(|&&(_, to)| !is_inside[to as usize]);
        let mut links = Vec::from_iter(leaving.map(|(edge, _)| edge.link()));
        links.sort_unstable();
        let gpus = side.iter().filter(|&&vertex| self.is_gpu(vertex)).count();
        let is_smaller = 2 * gpus <= self.gpus() as usize;
        let vertices = (0..).zip(is_inside).filter(|it| it.1 == is_smaller);
        Cut {
            vertices: vertices.map(|it| it.0).collect(),
            rate: links.iter().map(|&link| self.links()[link].rate).sum(),
            links,
        }
    }

    /// The graph's parts with GPUs once the links up to some rate are gone, for a number of rates.
    /// Those are single GPUs, nodes, racks and so on.
    fn partitions(&self) -> impl Iterator<Item = Vec<Part>> {
        const MOST_RATES: usize = 32;
        let mut rates = Vec::from_iter(self.links().iter().map(|link| link.rate));
        rates.sort_by(|a, b| b.total_cmp(a));
        rates.dedup();
        let step = rates.len().div_ceil(MOST_RATES);
        let partitions = rates.into_iter().step_by(step).map(|rate| {
            let components = self.components(rate);
            let mut parts = vec![Part::default(); self.vertices()];
            for (vertex, &component) in (0..).zip(&components) {
                let part = &mut parts[component as usize];
                part.vertices.push(vertex);
                part.gpus += u32::from(self.is_gpu(vertex));
                let edges = self.outgoing(vertex).iter();
                let leaving = edges.filter(|it| components[it.1 as usize] != component);
                part.rate += leaving.map(|it| self.rate(it.0)).sum::<f64>();
            }
            parts.retain(|part| part.gpus > 0);
            parts
        });
        partitions.filter(|parts| parts.len() > 1)
    }

    /// In an all-to-all, each GPU of a part sends a share to each GPU outside it.
    fn exchange_bound(&self, parts: &[Part]) -> Option<Optimum> {
        let (all, pairs) = (self.gpus(), |part: &Part| {
            part.gpus * (self.gpus() - part.gpus)
        });
        let algbw = |part: &Part| part.rate * f64::from(all) / f64::from(pairs(part));
        let part = parts.iter().min_by(|a, b| algbw(a).total_cmp(&algbw(b)))?;
        Some(Optimum {
            algbw: algbw(part),
            is_reachable: false,
            cut: Some(self.cut(&part.vertices)),
        })
    }
}

#[derive(Clone, Default)]
struct Part {
    vertices: Vec<u32>,
    gpus: u32,
    /// Of the links that leave it.
    rate: f64,
}

/// Telling each of m parts what all others know takes 2 (m - 1) messages.
fn gossip_bound(parts: &[Part]) -> Optimum {
    Optimum {
        algbw: parts.iter().map(|part| part.rate).sum::<f64>() / (2 * (parts.len() - 1)) as f64,
        is_reachable: false,
        cut: None,
    }
}

fn least(bounds: impl Iterator<Item = Optimum>) -> Option<Optimum> {
    bounds.min_by(|a, b| a.algbw.total_cmp(&b.algbw))
}
