//! Pass: keeps a store to an output behind every read of the input that it may overlay.
//!
//! Ranks choose their placements alone, so one plan must serve any mix of them.

use foldhash::{HashMap, HashMapExt};
use oxccl_algorithms::Rank;
use smallvec::{SmallVec, smallvec};

use super::ancestry::Ancestry;
use super::depth::depths;
use crate::plan::graph::{FlowProperties, ShareClass, Source, Task, TaskGraph, TaskId};
use crate::plan::table::place;

/// What a rank must do for its reads to come before the stores that overlay them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Safety {
    /// Nothing: each such store waits for data that has passed through the read.
    Free,
    /// In place, finish each tick before starting the next.
    OrderedInPlace,
    /// Finish each tick before the next in either placement, because the schedule reads its own output.
    Ordered,
    /// The form cannot run in place.
    Unsafe,
}

/// Gives the same for locations that are the same memory in place.
fn memory_of(flow: &FlowProperties, location: ShareClass, class: u32) -> (Rank, u32, u32) {
    let (input, output) = flow.collective.in_place_starts(location.rank.index());
    let start = if location.place == place::INPUT {
        input
    } else {
        output
    };
    (location.rank, class, start as u32 + location.share)
}

/// A store, and the other tasks' reads of its memory that it does not wait for.
struct Hazard {
    writer: TaskId,
    output: ShareClass,
    readers: Vec<TaskId>,
}

/// Makes a staged graph safe in place. A store that comes too early waits in a cell.
pub(crate) fn repair(graph: &mut TaskGraph, flow: &FlowProperties) -> Safety {
    let depths = depths(graph);
    let hazards = hazards(graph, &depths, flow);
    for hazard in &hazards {
        let after_reads = hazard.readers.iter().map(|reader| depths[reader.0] + 1);
        let earliest = after_reads.fold(0, u32::max);
        if depths[hazard.writer.0] < earliest {
            let writer = &mut graph[hazard.writer];
            writer.outputs.retain(|output| *output != hazard.output);
            let late_store = Task {
                outputs: smallvec![hazard.output],
                earliest,
                ..Task::copy(writer.rank, writer.class, Source::Staged(hazard.writer))
            };
            graph.add(late_store);
        }
    }
    match (hazards.is_empty(), flow.reads_output) {
        (true, _) => Safety::Free,
        (false, false) => Safety::OrderedInPlace,
        (false, true) => Safety::Ordered,
    }
}

/// Says whether a direct graph is safe in place as it stands.
pub(crate) fn judge(graph: &TaskGraph, depths: &[u32], flow: &FlowProperties) -> Safety {
    let safety_of = |hazard: &Hazard| {
        let writer = hazard.writer;
        let comes_first = |reader: &TaskId| {
            graph[*reader].rank == graph[writer].rank && depths[reader.0] < depths[writer.0]
        };
        match hazard.readers.iter().all(comes_first) {
            true => Safety::OrderedInPlace,
            false => Safety::Unsafe,
        }
    };
    let hazards = hazards(graph, depths, flow);
    hazards.iter().map(safety_of).max().unwrap_or(Safety::Free)
}

fn hazards(graph: &TaskGraph, depths: &[u32], flow: &FlowProperties) -> Vec<Hazard> {
    let mut readers: HashMap<_, SmallVec<[TaskId; 2]>> = HashMap::new();
    for (index, task) in graph.tasks.iter().enumerate() {
        for source in &task.sources {
            if let Source::Buffer(location) = source {
                let memory = memory_of(flow, *location, task.class);
                readers.entry(memory).or_default().push(TaskId(index));
            }
        }
    }
    let mut ancestry = Ancestry::new(graph, depths);
    let mut hazards = Vec::new();
    for (index, task) in graph.tasks.iter().enumerate() {
        for &output in &task.outputs {
            let memory = memory_of(flow, output, task.class);
            // In place, a copy onto itself is skipped when it runs.
            let onto_itself = matches!(task.copied(), Some(Source::Buffer(location))
                if memory_of(flow, location, task.class) == memory);
            if onto_itself && !flow.reduces && !flow.reads_output {
                continue;
            }
            let writer = TaskId(index);
            let readers = (readers.get(&memory).into_iter().flatten().copied())
                .filter(|&reader| !ancestry.leads_to(reader, writer));
            let readers: Vec<TaskId> = readers.collect();
            if !readers.is_empty() {
                hazards.push(Hazard {
                    writer,
                    output,
                    readers,
                });
            }
        }
    }
    hazards
}
