//! Tells whether one task waits for another, through any chain of producers.

use std::ops::Range;

use crate::plan::graph::{TaskGraph, TaskId};

/// How many consumers a task's data may pass before it joins a spine: the height of any tree.
const HOPS_TO_A_SPINE: usize = 32;

/// A search through the producers takes as long as there are ranks, and there can be one for each
/// pair of them. So most answers come from *spines*: the forest in which each task hangs from its
/// deepest producer.
pub(crate) struct Ancestry<'a> {
    graph: &'a TaskGraph,
    depths: &'a [u32],
    /// For each task, the numbers of its subtree in that forest, of which its own is the first.
    subtrees: Vec<Range<usize>>,
    /// One consumer of each task.
    consumers: Vec<Option<TaskId>>,
    /// The search that last saw each task.
    seen_in: Vec<usize>,
    searches: usize,
}

impl<'a> Ancestry<'a> {
    pub(crate) fn new(graph: &'a TaskGraph, depths: &'a [u32]) -> Self {
        let count = depths.len();
        let (mut parents, mut consumers) = (vec![None; count], vec![None; count]);
        let mut sizes = vec![1; count];
        // Producers come before their consumers.
        for (index, task) in graph.tasks.iter().enumerate().rev() {
            let producers = || task.sources.iter().filter_map(|source| source.producer());
            producers().for_each(|producer| consumers[producer.0] = Some(TaskId(index)));
            parents[index] = producers().max_by_key(|producer| depths[producer.0]);
            if let Some(parent) = parents[index] {
                sizes[parent.0] += sizes[index];
            }
        }
        // The next free number below each task, and last that of the roots.
        let mut free = vec![0; count + 1];
        let number = |index: usize| {
            let below = parents[index].map_or(count, |parent| parent.0);
            let start = free[below];
            (free[below], free[index]) = (start + sizes[index], start + 1);
            start..start + sizes[index]
        };
        Self {
            graph,
            depths,
            subtrees: (0..count).map(number).collect(),
            consumers,
            seen_in: vec![0; count],
            searches: 0,
        }
    }

    pub(crate) fn leads_to(&mut self, ancestor: TaskId, task: TaskId) -> bool {
        let number = self.subtrees[task.0].start;
        let onward = std::iter::successors(Some(ancestor), |next| self.consumers[next.0]);
        let is_on_spine = |next: TaskId| self.subtrees[next.0].contains(&number);
        onward.take(HOPS_TO_A_SPINE).any(is_on_spine) || self.search(ancestor, task)
    }

    fn search(&mut self, ancestor: TaskId, task: TaskId) -> bool {
        self.searches += 1;
        let mut open = vec![task];
        while let Some(task) = open.pop() {
            if task == ancestor {
                return true;
            }
            let fresh =
                std::mem::replace(&mut self.seen_in[task.0], self.searches) != self.searches;
            if fresh && self.depths[task.0] > self.depths[ancestor.0] {
                let sources = self.graph[task].sources.iter();
                open.extend(sources.filter_map(|source| source.producer()));
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Nodes, Request, verify};

    use super::super::{classes, depth::depths, fuse::fuse};
    use super::*;

    #[test]
    fn spines_agree_with_the_search() {
        let request = Request::new(Collective::AllReduce, 7);
        for algorithm in Algorithm::ALL {
            let schedule = algorithm.generate_on(&request, &Nodes::consecutive(7, 3).unwrap());
            let verified = verify(schedule.unwrap()).unwrap();
            let flow = verified.dataflow();
            let graph = fuse(flow, &classes::find(flow, true), Some(3));
            let depths = depths(&graph);
            let (mut ancestry, tasks) = (
                Ancestry::new(&graph, &depths),
                (0..depths.len()).map(TaskId),
            );
            for (a, b) in tasks
                .clone()
                .flat_map(|a| tasks.clone().map(move |b| (a, b)))
            {
                assert_eq!(ancestry.leads_to(a, b), ancestry.search(a, b));
            }
        }
    }
}
