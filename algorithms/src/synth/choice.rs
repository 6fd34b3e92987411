//! Chooses among packings of trees, by how their traffic routes.

use std::collections::btree_map::{BTreeMap, Entry};

use super::capacities::{CLOSE, Fit};
use super::growth::Tree;
use super::outcome::{Progress, Report, SynthesisError};
use super::{packing, undirected};
use crate::graph::{LinkGraph, Routing};
use crate::ir::Collective;

/// An all-reduce tries no more trees than this, or than two for each GPU.
const MOST_UNDIRECTED: usize = 256;

/// Puts the chunks on each pair's first route. They go down from the roots in an all-gather, up in a
/// reduce-scatter, and both ways in an all-reduce.
fn route<'a>(graph: &'a LinkGraph, trees: &[Tree], collective: Collective) -> Routing<'a> {
    let (branches, chunk) = (
        trees.iter().flat_map(Tree::members),
        1.0 / trees.len() as f64,
    );
    let transfers = branches.flat_map(|(gpu, node)| {
        let up = (collective != Collective::AllGather).then_some((gpu, node.parent, chunk));
        let down = (collective != Collective::ReduceScatter).then_some((node.parent, gpu, chunk));
        up.into_iter().chain(down)
    });
    graph.route_directly(transfers)
}

/// The GB/s of `trees` if each pair keeps to its first route.
pub fn unspread_algbw(graph: &LinkGraph, trees: &[Tree], collective: Collective) -> f64 {
    algbw(&route(graph, trees, collective))
}

fn algbw(routing: &Routing) -> f64 {
    routing.algbw().unwrap_or(0.0)
}

/// The trees of `fit`, or fewer that do as well.
///
/// The capacities count whole chunks on each edge. If the trees need several routes for a pair, then
/// a chunk may as well be spread over routes too, and fewer chunks can be enough.
pub fn for_all_gather(
    graph: &LinkGraph,
    optimum: f64,
    fit: &Fit,
    report: &mut Report,
) -> Result<Vec<Tree>, SynthesisError> {
    let trees = packing::pack(graph, fit, report)?;
    let routing = route(graph, &trees, Collective::AllGather);
    if algbw(&routing) >= optimum * CLOSE.min(fit.share * (1.0 - 1e-6)) {
        return Ok(trees);
    }
    let wanted = algbw(&routing.balanced()).min(CLOSE * optimum);
    let counts = std::iter::successors(Some(1), |chunks| Some(chunks + 1 + chunks / 16));
    for chunks in counts.take_while(|&chunks| chunks < fit.chunks) {
        report(Progress::Trying(chunks))?;
        let fewer = packing::pack(graph, &Fit::best(graph, optimum, chunks), report)?;
        if algbw(&route(graph, &fewer, Collective::AllGather).balanced()) >= wanted {
            return Ok(fewer);
        }
    }
    Ok(trees)
}

/// An all-reduce's trees, and their GB/s with and without spreading.
#[derive(Clone)]
struct Rated {
    trees: Vec<Tree>,
    spread: f64,
    unspread: f64,
}

impl Rated {
    fn new(graph: &LinkGraph, trees: Vec<Tree>) -> Self {
        let routing = route(graph, &trees, Collective::AllReduce);
        Self {
            unspread: algbw(&routing),
            spread: algbw(&routing.balanced()),
            trees,
        }
    }
}

/// Chooses an all-reduce's trees on one graph.
pub struct AllReduceChoice<'a> {
    graph: &'a LinkGraph,
    bound: f64,
    /// The undirected packings of earlier choices, by their chunks for each GPU.
    packed: BTreeMap<u32, Rated>,
}

impl<'a> AllReduceChoice<'a> {
    pub fn new(graph: &'a LinkGraph, bound: f64) -> Self {
        Self {
            graph,
            bound,
            packed: BTreeMap::new(),
        }
    }

    /// An all-gather's trees, or others with up to `most_chunks` for each GPU that come closer to the bound.
    ///
    /// An all-gather's bottleneck may leave most links idle, and its trees need not spare them.
    pub fn choose(
        &mut self,
        all_gather: Vec<Tree>,
        most_chunks: u32,
        report: &mut Report,
    ) -> Result<Vec<Tree>, SynthesisError> {
        let (graph, bound) = (self.graph, self.bound);
        let (gpus, mut best) = (graph.gpus() as usize, Rated::new(graph, all_gather));
        let most_chunks = most_chunks.min(2.max(MOST_UNDIRECTED / gpus) as u32);
        let counts = std::iter::successors(Some(1), |chunks| Some(chunks + 1 + chunks / 2));
        for chunks in counts.take_while(|&chunks| chunks <= most_chunks) {
            if best.spread >= CLOSE * bound {
                break;
            }
            let other = match self.packed.entry(chunks) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    report(Progress::Trying(chunks))?;
                    let trees = undirected::pack(graph, gpus * chunks as usize, bound, report)?;
                    place.insert(Rated::new(graph, trees))
                }
            };
            // The library keeps a pair to one kind of link, so a gain must not cost bandwidth there.
            if CLOSE * other.spread > best.spread && other.unspread >= best.unspread {
                best = other.clone();
            }
        }
        Ok(best.trees)
    }
}
