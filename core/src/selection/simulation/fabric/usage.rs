//! What a schedule puts on a fabric's links, and how near that comes to the best that they allow.

use oxccl_algorithms::graph::{Edge, Optimum, Routing};
use oxccl_algorithms::{Rank, Schedule};
use serde::Serialize;

use super::{Cable, Fabric};

/// A schedule's use of the links. Only their rates count, and no latency.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LinkUse {
    /// The call's bytes over the busiest link's time, in GB/s. There is none if nothing is sent.
    pub algbw: Option<f64>,
    /// The same if each pair keeps to its fastest route, and does not spread over all.
    pub single_route_algbw: Option<f64>,
    /// `algbw` over the optimum's.
    pub share: Option<f64>,
    /// There is none for a custom collective, or for one rank.
    pub optimum: Option<Best>,
    /// The direction of a link that takes the longest, in words.
    pub busiest: Option<String>,
    /// The ordered pairs that send, though only other GPUs join them.
    pub forwarded_pairs: usize,
    /// Each vertex in words.
    pub vertices: Vec<String>,
    /// Each link.
    pub links: Vec<CableLoad>,
}

/// The most that any schedule gets.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Best {
    /// In GB/s.
    pub algbw: f64,
    /// Whether some schedule gets it. If not, it is only known to be a bound.
    pub is_reachable: bool,
    /// The links that set it, unless those are the borders of many parts at once.
    pub cut: Option<Bottleneck>,
}

/// The links between two sides of a fabric.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Bottleneck {
    /// The side with fewer GPUs.
    pub vertices: Vec<u32>,
    /// That side in words.
    pub side: String,
    /// The indices of the links that leave it.
    pub links: Vec<usize>,
    /// Their GB/s together, in each direction.
    pub rate: f64,
}

/// A link, and what crosses it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CableLoad {
    /// The link.
    #[serde(flatten)]
    pub cable: Cable,
    /// The bytes from each of its ends to the other, over the call's bytes.
    pub loads: [f64; 2],
}

impl Fabric {
    /// Routes a schedule for these ranks, whose steps need only be well formed.
    pub fn link_use(&self, schedule: &Schedule, root: Rank) -> LinkUse {
        let graph = self.graph();
        let single = graph.route_directly(schedule.traffic());
        let is_forwarded = |&(from, to): &(u32, u32)| self.forwarders(&single, from, to) > 0;
        let mut pairs = Vec::from_iter(schedule.traffic().map(|(from, to, _)| (from, to)));
        pairs.sort_unstable();
        pairs.dedup();
        let forwarded_pairs = pairs.into_iter().filter(is_forwarded).count();
        let (single_route_algbw, routing) = (single.algbw(), single.balanced());
        let optimum = graph.optimum(schedule.collective, root);
        let loaded = |(index, &cable)| CableLoad {
            cable,
            loads: [Edge::along(index), Edge::along(index).reversed()].map(|it| routing.load(it)),
        };
        LinkUse {
            algbw: routing.algbw(),
            single_route_algbw,
            share: (routing.algbw().zip(optimum.as_ref())).map(|(own, best)| own / best.algbw),
            optimum: optimum.map(|optimum| self.best(optimum)),
            busiest: routing.busiest().map(|(edge, _)| self.edge_name(edge)),
            forwarded_pairs,
            vertices: Vec::from_iter((0..graph.vertices() as u32).map(|it| self.name(it))),
            links: self.cables.iter().enumerate().map(loaded).collect(),
        }
    }

    /// The most GPUs on a route from the first GPU. No route between others has much over twice as many.
    pub(crate) fn most_forwarders(&self) -> usize {
        let graph = self.graph();
        let routing = graph.route_directly((1..graph.gpus()).map(|to| (0, to, 1.0)));
        let counts = (1..graph.gpus()).map(|to| self.forwarders(&routing, 0, to));
        counts.max().unwrap_or(0)
    }

    /// The other GPUs on a pair's routes.
    fn forwarders(&self, routing: &Routing, from: u32, to: u32) -> usize {
        let edges = routing
            .routes(from, to)
            .iter()
            .flat_map(|it| &it.edges[1..]);
        let passed = edges.map(|&edge| self.graph.ends(edge)[0]);
        passed.filter(|&it| self.graph.is_gpu(it)).count()
    }

    fn best(&self, optimum: Optimum) -> Best {
        Best {
            algbw: optimum.algbw,
            is_reachable: optimum.is_reachable,
            cut: optimum.cut.map(|cut| Bottleneck {
                side: self.names(&cut.vertices),
                vertices: cut.vertices,
                links: cut.links,
                rate: cut.rate,
            }),
        }
    }
}
