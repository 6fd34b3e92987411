//! Chooses among packings of trees, by how their traffic routes.

use super::capacities::{CLOSE, Fit};
use super::growth::Tree;
use super::outcome::{Progress, Report, SynthesisError};
use super::{packing, undirected};
use crate::graph::{LinkGraph, Routing};

/// An all-reduce tries no more trees than this, or than two for each GPU.
const MOST_UNDIRECTED: usize = 256;

/// The chunks' ways down from their roots, and also up if `is_both_ways`, on each pair's first route.
fn route<'a>(graph: &'a LinkGraph, trees: &[Tree], is_both_ways: bool) -> Routing<'a> {
    let (branches, chunk) = (
        trees.iter().flat_map(Tree::members),
        1.0 / trees.len() as f64,
    );
    let transfers = branches.flat_map(|(gpu, node)| {
        let up = is_both_ways.then_some((gpu, node.parent, chunk));
        up.into_iter().chain([(node.parent, gpu, chunk)])
    });
    graph.route_directly(transfers)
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
    let routing = route(graph, &trees, false);
    if algbw(&routing) >= optimum * CLOSE.min(fit.share * (1.0 - 1e-6)) {
        return Ok(trees);
    }
    let wanted = algbw(&routing.balanced()).min(CLOSE * optimum);
    let counts = std::iter::successors(Some(1), |chunks| Some(chunks + 1 + chunks / 16));
    for chunks in counts.take_while(|&chunks| chunks < fit.chunks) {
        report(Progress::Trying(chunks))?;
        let fewer = packing::pack(graph, &Fit::best(graph, optimum, chunks), report)?;
        if algbw(&route(graph, &fewer, false).balanced()) >= wanted {
            return Ok(fewer);
        }
    }
    Ok(trees)
}

/// An all-gather's trees, or others with up to `most_chunks` for each GPU that come closer to `bound`.
///
/// An all-gather's bottleneck may leave most links idle, and its trees need not spare them.
pub fn for_all_reduce(
    graph: &LinkGraph,
    bound: f64,
    all_gather: Vec<Tree>,
    most_chunks: u32,
    report: &mut Report,
) -> Result<Vec<Tree>, SynthesisError> {
    let rated = |trees: Vec<Tree>| {
        let routing = route(graph, &trees, true);
        let unspread = algbw(&routing);
        (algbw(&routing.balanced()), unspread, trees)
    };
    let (gpus, mut best) = (graph.gpus() as usize, rated(all_gather));
    let most_chunks = most_chunks.min(2.max(MOST_UNDIRECTED / gpus) as u32);
    let counts = std::iter::successors(Some(1), |chunks| Some(chunks + 1 + chunks / 2));
    for chunks in counts.take_while(|&chunks| chunks <= most_chunks) {
        if best.0 >= CLOSE * bound {
            break;
        }
        report(Progress::Trying(chunks))?;
        let other = rated(undirected::pack(
            graph,
            gpus * chunks as usize,
            bound,
            report,
        )?);
        // The library keeps a pair to one kind of link, so a gain must not cost bandwidth there.
        if CLOSE * other.0 > best.0 && other.1 >= best.1 {
            best = other;
        }
    }
    Ok(best.2)
}
