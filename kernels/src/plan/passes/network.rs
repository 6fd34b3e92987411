//! Pass: marks the transfers that cross a network, and makes room for their latency.
//!
//! Such a transfer takes [`NETWORK_TICKS`], so a block works on while its slices are on their way.
//! Each task then runs as late as its consumers allow. Otherwise the cells of the quicker paths would
//! stay full meanwhile, and the FIFOs within a node would need more frames.

use oxccl_algorithms::Rank;
use oxccl_algorithms::cost::NETWORK_TICKS;

use crate::plan::graph::{Source, Task, TaskGraph};

/// Says whether two different ranks have a network link.
pub type IsRemote<'a> = &'a dyn Fn(Rank, Rank) -> bool;

/// Leaves a graph without such transfers as it is.
pub(crate) fn mark(graph: &mut TaskGraph, is_remote: IsRemote) {
    for index in 0..graph.tasks.len() {
        let task = &graph.tasks[index];
        let crosses = |source: &Source| {
            let from = source.producer().map(|producer| graph[producer].rank);
            from.is_some_and(|from| from != task.rank && is_remote(from, task.rank))
        };
        let bits = task.sources.iter().rev().map(crosses);
        graph.tasks[index].remote_sources = bits.fold(0, |mask, bit| mask << 1 | u32::from(bit));
    }
    if graph.tasks.iter().all(|task| task.remote_sources == 0) {
        return;
    }
    for index in 0..graph.tasks.len() {
        let ready =
            producers(&graph.tasks[index]).map(|(it, ticks)| graph.tasks[it].earliest + ticks);
        graph.tasks[index].earliest = ready.max().unwrap_or(0);
    }
    let mut due = vec![None; graph.tasks.len()];
    for (index, task) in graph.tasks.iter_mut().enumerate().rev() {
        task.earliest = due[index].unwrap_or(task.earliest);
        for (producer, ticks) in producers(task) {
            due[producer] = Some((task.earliest - ticks).min(due[producer].unwrap_or(u32::MAX)));
        }
    }
}

/// The index of each task whose result `task` uses, and the ticks that the result takes.
fn producers(task: &Task) -> impl Iterator<Item = (usize, u32)> {
    (task.sources.iter().enumerate()).filter_map(|(position, source)| {
        let ticks = if task.is_remote(position) {
            NETWORK_TICKS
        } else {
            1
        };
        Some((source.producer()?.0, ticks))
    })
}
