//! Pass: drops staging copies by touching the peer's buffers.
//!
//! A transfer that ends in an output becomes a store into that output (a *push*). One that starts
//! in an input becomes a load from that input (a *pull*). Only partial results, and transfers over
//! a network, keep their cells. Each transfer still crosses the same pair of ranks, once.

use oxccl_algorithms::cost::Hop;

use crate::plan::graph::{Source, TaskGraph, TaskId};

/// Transfers that each rank sends, and receives.
pub(crate) struct TransferCounts {
    sent: Vec<usize>,
    received: Vec<usize>,
}

impl TransferCounts {
    pub(crate) fn new(ranks: usize, hops: &[Hop]) -> Self {
        let (mut sent, mut received) = (vec![0; ranks], vec![0; ranks]);
        for hop in hops {
            sent[hop.from as usize] += 1;
            received[hop.to as usize] += 1;
        }
        Self { sent, received }
    }
}

pub(crate) fn skip_staging(
    graph: &mut TaskGraph,
    TransferCounts { sent, received }: &TransferCounts,
) {
    let cells_before = graph.cells_filled();
    let mut pushed = vec![false; graph.tasks.len()];
    for consumer in (0..graph.tasks.len()).map(TaskId) {
        for position in 0..graph[consumer].sources.len() {
            let Source::Staged(producer) = graph[consumer].sources[position] else {
                continue;
            };
            if graph[consumer].is_remote(position) {
                continue;
            }
            let (from, to) = (graph[producer].rank, graph[consumer].rank);
            // A relay that itself pulls has nothing in its own memory to be pulled from.
            let pull = graph[producer].copied().filter(
                |source| matches!(source, Source::Buffer(location) if location.rank == from),
            );
            let can_push =
                graph[consumer].copied().is_some() && !graph[consumer].outputs.is_empty();
            // Where either would do, the less busy rank copies: a root should not serve everyone.
            let sender_is_busier = sent[from.index()] > received[to.index()];
            if let Some(input) = pull.filter(|_| !can_push || sender_is_busier) {
                graph[consumer].sources[position] = input;
            } else if can_push && let Some(output) = graph[consumer].outputs.pop() {
                graph[producer].outputs.push(output);
                graph[consumer].sources[position] = Source::Delivered(producer, output);
                pushed[consumer.0] = true;
            }
        }
    }
    drop_emptied(graph, |task| pushed[task] || cells_before[task] > 0);
}

/// Removes tasks that have lost all their sinks. The end of an idle transfer never had one.
fn drop_emptied(graph: &mut TaskGraph, had_sinks: impl Fn(usize) -> bool) {
    let cells = graph.cells_filled();
    let mut renumbered = Vec::with_capacity(graph.tasks.len());
    for (index, mut task) in std::mem::take(&mut graph.tasks).into_iter().enumerate() {
        renumbered.push(TaskId(graph.tasks.len()));
        if had_sinks(index) && cells[index] == 0 && task.outputs.is_empty() {
            continue;
        }
        for source in &mut task.sources {
            if let Source::Staged(producer) | Source::Delivered(producer, _) = source {
                *producer = renumbered[producer.0];
            }
        }
        graph.add(task);
    }
}
