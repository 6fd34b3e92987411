//! Makes the schedule with the best bandwidth on a link graph.
//!
//! Each GPU's share is cut into k chunks, and each chunk spreads along a spanning tree of its own.
//! [`capacities`] finds the least k for which the links, counted in whole chunks, come close to the
//! optimum. [`packing`] fits the trees into those capacities, and [`undirected`] packs others for an
//! all-reduce. [`choice`] picks among packings, and [`lower`] writes the trees as a schedule.
//! The bound and the use of trees are ForestColl's (Zhao et al., arXiv 2402.06787).

mod capacities;
mod choice;
mod cuts;
mod growth;
mod lower;
mod outcome;
mod packing;
mod undirected;

use std::num::NonZeroU32;
use std::ops::ControlFlow;

use self::capacities::{CLOSE, Fit};
use self::choice::AllReduceChoice;
use self::growth::Tree;
use self::outcome::{MOST_GPUS, MOST_TRANSFERS, Report};
pub use self::outcome::{Progress, SynthesisError};
use crate::graph::LinkGraph;
use crate::ir::{Collective, Rank};
use crate::verify::Verified;

/// A synthesized schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Synthesized {
    /// The schedule, for both placements.
    pub schedule: Verified,
    /// The chunks of each GPU's share.
    pub chunks: u32,
    /// The longest chain of transfers.
    pub hops: u32,
    /// What a limit of one chunk would give, if there was no limit and the schedule has more.
    pub with_one_chunk: Option<OneChunk>,
}

/// The figures of the best schedule with one chunk for each GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OneChunk {
    /// Its GB/s if each pair keeps to its fastest route.
    pub algbw: f64,
    /// Its longest chain of transfers.
    pub hops: u32,
}

/// A schedule within 1% of an all-gather's optimum on `graph`, with the fewest chunks that fit each link whole.
/// If that takes more than `most_chunks` for each GPU, it is the best with so many or fewer.
///
/// A reduce-scatter runs the trees backwards. An all-reduce runs trees backwards and then forwards,
/// and gets at least half of the all-gather's bandwidth. `progress` is called often, and may stop the work.
///
/// ```
/// use oxccl_algorithms::graph::{Link, LinkGraph};
/// use oxccl_algorithms::{Collective, synthesize};
/// use std::ops::ControlFlow::Continue;
///
/// let around = |gpu| Link { ends: [gpu, (gpu + 1) % 5], rate: 20.0 };
/// let ring = LinkGraph::new(5, 0, (0..5).map(around).collect())?;
/// let made = synthesize(&ring, Collective::AllGather, None, |_| Continue(()))?;
/// let algbw = ring.route(made.schedule.schedule().traffic()).algbw().unwrap();
/// assert_eq!((made.chunks, algbw.round()), (1, 50.0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn synthesize(
    graph: &LinkGraph,
    collective: Collective,
    most_chunks: Option<NonZeroU32>,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Synthesized, SynthesisError> {
    let mut report = |now| match progress(now) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(SynthesisError::Stopped),
    };
    let phases = match collective {
        Collective::AllGather | Collective::ReduceScatter => 1,
        Collective::AllReduce => 2,
        _ => return Err(SynthesisError::Collective(collective)),
    };
    // Parallel links lose less to whole chunks as one.
    let (gpus, graph) = (graph.gpus(), &graph.merged());
    let best = |collective| {
        let optimum = (gpus <= MOST_GPUS).then(|| graph.optimum(collective, Rank(0)));
        (optimum.flatten().map(|it| it.algbw)).ok_or(SynthesisError::Gpus(gpus))
    };
    let optimum = best(Collective::AllGather)?;

    let limit = (MOST_TRANSFERS / u64::from(phases * gpus * (gpus - 1))) as u32;
    let allowed = most_chunks.map_or(u32::MAX, NonZeroU32::get);
    let fit = capacities::search(graph, optimum, allowed.min(limit), &mut report)?;
    if allowed > limit && fit.share < CLOSE {
        return Err(SynthesisError::Transfers(limit));
    }
    let mut all_reduce = match collective {
        Collective::AllReduce => Some(AllReduceChoice::new(graph, best(collective)?)),
        _ => None,
    };
    let mut choose = |fit: &Fit, most_chunks, report: &mut Report| {
        let trees = choice::for_all_gather(graph, optimum, fit, report)?;
        match &mut all_reduce {
            Some(choice) => choice.choose(trees, most_chunks, report),
            None => Ok(trees),
        }
    };
    let hops = |trees: &[Tree]| phases * trees.iter().map(Tree::depth).max().unwrap_or(0);
    let trees = choose(&fit, allowed.min(limit), &mut report)?;
    let chunks = trees.len() as u32 / gpus;

    let mut with_one_chunk = None;
    if most_chunks.is_none() && chunks > 1 {
        let fit = capacities::search(graph, optimum, 1, &mut report)?;
        let short = choose(&fit, 1, &mut report)?;
        with_one_chunk = Some(OneChunk {
            algbw: choice::unspread_algbw(graph, &short, collective),
            hops: hops(&short),
        });
    }

    report(Progress::Verifying)?;
    Ok(Synthesized {
        schedule: lower::schedule(&trees, collective, gpus)?,
        chunks,
        hops: hops(&trees),
        with_one_chunk,
    })
}
