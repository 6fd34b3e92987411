//! Pass: gives each task its depth.

use crate::plan::graph::TaskGraph;

/// The smallest depths at which every task comes after its producers.
pub(crate) fn depths(graph: &TaskGraph) -> Vec<u32> {
    let mut depths: Vec<u32> = Vec::with_capacity(graph.tasks.len());
    for task in &graph.tasks {
        let producers = task.sources.iter().filter_map(|source| source.producer());
        let after = producers.map(|producer| depths[producer.0] + 1);
        depths.push(after.fold(task.earliest, u32::max));
    }
    depths
}
