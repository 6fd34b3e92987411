//! The graph itself, and what makes one valid.

use std::ops::RangeInclusive;

use foldhash::{HashMap, HashMapExt};

const MOST_VERTICES: u64 = 1 << 14;
const MOST_LINKS: usize = 1 << 20;
/// From a kilobyte to a petabyte a second.
const RATES: RangeInclusive<f64> = 1e-6..=1e6;

/// A cable between two vertices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The vertices that it joins.
    pub ends: [u32; 2],
    /// GB/s in each direction.
    pub rate: f64,
}

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Edge(u32);

impl Edge {
    /// The direction from the first end of the link with this index to its second.
    pub fn along(link: usize) -> Self {
        Self(2 * link as u32)
    }

    /// The index of its link.
    pub fn link(self) -> usize {
        self.index() / 2
    }

    /// Its place in [`LinkGraph::edges`].
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The other direction of its link.
    pub fn reversed(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// Why a graph is refused. Links count from 0.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum GraphError {
    #[error("a graph needs at least one GPU")]
    NoGpus,
    #[error("{0} GPUs and switches are above the limit of {MOST_VERTICES}")]
    TooManyVertices(u64),
    #[error("{0} links are above the limit of {MOST_LINKS}")]
    TooManyLinks(usize),
    #[error("link {link} names vertex {vertex}, but the GPUs and switches are 0 to {last}")]
    NoSuchVertex { link: usize, vertex: u32, last: u32 },
    #[error("link {link} joins vertex {vertex} to itself")]
    Loop { link: usize, vertex: u32 },
    #[error("link {link} has the rate {rate:?}, but a rate is GB/s, from {} to {}", RATES.start(), RATES.end())]
    Rate { link: usize, rate: f64 },
    #[error("the graph is disconnected: no links lead from GPU 0 to {0}")]
    Disconnected(String),
}

/// A connected graph. GPUs are the first vertices, in the order of their ranks, and switches follow.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkGraph {
    gpus: u32,
    links: Vec<Link>,
    /// For each vertex, the edges that leave it and where they lead.
    outgoing: Vec<Vec<(Edge, u32)>>,
    /// For each link, its direction in the first link between the same vertices.
    bundles: Vec<Edge>,
    /// For each such first link, the rate of all of them.
    bundle_rates: Vec<f64>,
}

impl LinkGraph {
    /// Checks a graph. Several links may join the same two vertices, and are then a *bundle*.
    pub fn new(gpus: u32, switches: u32, links: Vec<Link>) -> Result<Self, GraphError> {
        let vertices = u64::from(gpus) + u64::from(switches);
        if gpus == 0 {
            return Err(GraphError::NoGpus);
        } else if vertices > MOST_VERTICES {
            return Err(GraphError::TooManyVertices(vertices));
        } else if links.len() > MOST_LINKS {
            return Err(GraphError::TooManyLinks(links.len()));
        }
        let last = vertices as u32 - 1;
        for (link, &Link { ends: [a, b], rate }) in links.iter().enumerate() {
            let vertex = a.max(b);
            if vertex > last {
                return Err(GraphError::NoSuchVertex { link, vertex, last });
            } else if a == b {
                return Err(GraphError::Loop { link, vertex });
            } else if !RATES.contains(&rate) {
                return Err(GraphError::Rate { link, rate });
            }
        }
        let graph = Self::unchecked(gpus, vertices as usize, links);
        let components = graph.components(0.0);
        let apart = Vec::from_iter((0..=last).filter(|&vertex| components[vertex as usize] != 0));
        match apart.is_empty() {
            true => Ok(graph),
            false => Err(GraphError::Disconnected(graph.names(&apart))),
        }
    }

    fn unchecked(gpus: u32, vertices: usize, links: Vec<Link>) -> Self {
        let mut outgoing = vec![Vec::new(); vertices];
        let (mut bundles, mut bundle_rates) = (Vec::new(), vec![0.0; links.len()]);
        let mut firsts = HashMap::with_capacity(links.len());
        for (link, &Link { ends: [a, b], rate }) in links.iter().enumerate() {
            outgoing[a as usize].push((Edge::along(link), b));
            outgoing[b as usize].push((Edge::along(link).reversed(), a));
            let first = *firsts.entry([a.min(b), a.max(b)]).or_insert(link);
            bundles.push(match links[first].ends[0] == a {
                true => Edge::along(first),
                false => Edge::along(first).reversed(),
            });
            bundle_rates[first] += rate;
        }
        Self {
            gpus,
            links,
            outgoing,
            bundles,
            bundle_rates,
        }
    }

    /// How many GPUs it has.
    pub fn gpus(&self) -> u32 {
        self.gpus
    }

    /// How many switches it has.
    pub fn switches(&self) -> u32 {
        self.vertices() as u32 - self.gpus
    }

    /// Its GPUs and switches together.
    pub fn vertices(&self) -> usize {
        self.outgoing.len()
    }

    /// Its links, as they were given.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// Both directions of each link.
    pub fn edges(&self) -> impl Iterator<Item = Edge> + use<> {
        (0..2 * self.links.len() as u32).map(Edge)
    }

    /// Where an edge starts, and where it ends.
    pub fn ends(&self, edge: Edge) -> [u32; 2] {
        let [a, b] = self.links[edge.link()].ends;
        if edge.0.is_multiple_of(2) {
            [a, b]
        } else {
            [b, a]
        }
    }

    /// An edge's GB/s.
    pub fn rate(&self, edge: Edge) -> f64 {
        self.links[edge.link()].rate
    }

    /// Whether a vertex is a GPU.
    pub fn is_gpu(&self, vertex: u32) -> bool {
        vertex < self.gpus
    }

    /// The edges that leave a vertex, and where they lead.
    pub fn outgoing(&self, vertex: u32) -> &[(Edge, u32)] {
        &self.outgoing[vertex as usize]
    }

    /// The edge that stands for `edge` and all that are parallel to it, as in a route.
    pub fn bundle(&self, edge: Edge) -> Edge {
        Edge(self.bundles[edge.link()].0 ^ (edge.0 % 2))
    }

    /// The GB/s of an edge and all that are parallel to it.
    pub fn bundle_rate(&self, edge: Edge) -> f64 {
        self.bundle_rates[self.bundle(edge).link()]
    }

    /// The same graph with one link for each bundle.
    pub(crate) fn merged(&self) -> Self {
        let firsts = self
            .links
            .iter()
            .zip(&self.bundle_rates)
            .filter(|it| *it.1 > 0.0);
        let links = firsts.map(|(link, &rate)| Link { rate, ..*link });
        Self::unchecked(self.gpus, self.vertices(), links.collect())
    }

    /// Ascending vertices in words, such as `GPUs 0 to 7 and switch 16`. A long list is cut short.
    pub fn names(&self, vertices: &[u32]) -> String {
        let (gpus, switches) = vertices.split_at(vertices.partition_point(|&it| self.is_gpu(it)));
        let kinds = [(gpus, "GPU", "GPUs"), (switches, "switch", "switches")];
        let named = kinds.iter().filter_map(|&(list, one, many)| match list {
            [] => None,
            [only] => Some(format!("{one} {only}")),
            _ => Some(format!("{many} {}", ranges(list))),
        });
        Vec::from_iter(named).join(" and ")
    }

    /// For each vertex, the lowest one that it reaches over links faster than `rate`.
    pub(super) fn components(&self, rate: f64) -> Vec<u32> {
        let mut lowest = vec![u32::MAX; self.vertices()];
        for start in 0..self.vertices() as u32 {
            let mut pending = vec![start];
            while let Some(vertex) = pending.pop() {
                if lowest[vertex as usize] == u32::MAX {
                    lowest[vertex as usize] = start;
                    let fast = |&&(edge, _): &&(Edge, u32)| self.rate(edge) > rate;
                    pending.extend(self.outgoing(vertex).iter().filter(fast).map(|it| it.1));
                }
            }
        }
        lowest
    }
}

fn ranges(numbers: &[u32]) -> String {
    const MOST_RANGES: usize = 8;
    let mut runs = numbers.chunk_by(|a, b| a + 1 == *b);
    let shown = runs.by_ref().take(MOST_RANGES).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(u32::to_string)).join(", "),
    });
    let shown = Vec::from_iter(shown).join(", ");
    match runs.map(<[u32]>::len).sum() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
