//! What each step does in one run. Only pages and traces need this, so the verifier keeps none of it.

use super::graph::WaitGraph;
use super::run::Execution;
use super::steps::Steps;
use super::{Verified, extract, structure};
use crate::ir::dataflow::{Origin, ValueId};
use crate::ir::{Buffer, Placement, Rank, Schedule};

/// When each step can run, and how chunks pass from step to step.
///
/// Steps are numbered through by rank, block and position.
#[derive(Debug)]
pub struct Moves {
    /// For each step, the longest chain of steps before it, or `None` if it never runs.
    pub times: Vec<Option<u32>>,
    /// For each step that receives, the one that sends to it.
    pub senders: Vec<Option<u32>>,
    /// What the steps do to single chunks. A move's sources come before it.
    pub moves: Vec<TracedMove>,
    /// For each rank and input chunk, the move that stands for it, if it is used.
    pub inputs: Vec<Vec<Option<u32>>>,
    /// For each rank and output chunk, the move that leaves its final value.
    pub outputs: Vec<Vec<Option<u32>>>,
}

/// One chunk's passage through one step. The moves of a step are in the order of its chunks.
#[derive(Debug)]
pub struct TracedMove {
    /// The step, or `None` for what a chunk of memory holds at the start.
    pub step: Option<u32>,
    /// The moves whose values it takes in.
    pub sources: Vec<u32>,
}

/// Traces a schedule as far as it runs. `None` if it is malformed.
pub fn trace(schedule: &Schedule, placement: Placement) -> Option<Moves> {
    structure::check(schedule).ok()?;
    let steps = Steps::new(schedule);
    let graph = WaitGraph::new(&steps).ok()?;
    let mut times = vec![None; steps.len()];
    for &step in &graph.order {
        let before = graph.before.of(step).iter();
        let latest = before.filter_map(|&id| times[id as usize]).max();
        times[step as usize] = Some(latest.map_or(0, |time: u32| time + 1));
    }

    let run = Execution::new(&steps, &graph, placement);
    let mut inputs = vec![vec![None; schedule.input_chunks() as usize]; schedule.ranks()];
    for (id, done) in (0..).zip(&run.moves) {
        let value = run.values[done.value.index()];
        if let (None, Origin::Input(chunk)) = (done.step, value.origin) {
            inputs[value.rank.index()][chunk as usize] = Some(id);
        }
    }
    let outputs = (0..schedule.ranks() as u32).map(|rank| {
        let cell = |chunk| run.memory.cell(Rank(rank), Buffer::Output.at(chunk));
        let chunks = 0..schedule.output_chunks();
        chunks.map(|c| run.writers[cell(c) as usize]).collect()
    });
    let moves = run.moves.iter().map(|done| TracedMove {
        step: done.step,
        sources: done.sources().collect(),
    });
    Some(Moves {
        times,
        moves: moves.collect(),
        inputs,
        outputs: outputs.collect(),
        senders: graph.senders,
    })
}

/// A value of the data flow that a step writes or sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handled {
    /// The step's rank.
    pub rank: Rank,
    /// Its block's id.
    pub block: u32,
    /// Its place in the block.
    pub step: u32,
    /// The value.
    pub value: ValueId,
}

/// Each chunk of each step that goes towards an output, in an order in which they can run.
pub fn handled(verified: &Verified) -> Vec<Handled> {
    let steps = Steps::new(verified.schedule());
    let graph = WaitGraph::new(&steps).expect("it is verified");
    let placement = steps.schedule.placements().next().expect("it is verified");
    let run = Execution::new(&steps, &graph, placement);
    let live = extract::live(&run, &extract::outputs(&run, verified.root()));
    let mut kept = (0..).map(ValueId);
    let ids: Vec<_> = (live.iter().map(|live| live.then(|| kept.next())?)).collect();
    let handled = run.moves.iter().filter_map(|done| {
        let name = steps.get(done.step?);
        Some(Handled {
            rank: name.rank,
            block: name.block,
            step: name.position,
            value: ids[done.value.index()]?,
        })
    });
    handled.collect()
}
