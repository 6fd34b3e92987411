//! Fits all trees into the capacities.
//!
//! A maximum flow for each branch would tell whether the other trees can still be completed, but that
//! is too slow for hundreds of GPUs. So trees grow by the few cuts that are known, and flows check a
//! batch of them at once. If they find cuts with too little room, those become known and the batch
//! is grown again. Each retry learns a new cut, so this ends.
//!
//! A branch takes as much into each switch as out of it. So the theorem on splitting off edges holds
//! throughout: while all cuts have room, some branch keeps it so. The switches need not be removed first.

use super::capacities::Fit;
use super::cuts::{Budget, KnownCuts};
use super::growth::{Branch, Guide, Tree};
use super::outcome::{Progress, Report, SynthesisError};
use crate::graph::flow::{UNLIMITED, narrow_cuts};
use crate::graph::{Edge, LinkGraph};

/// All trees, by root, with equal ones side by side, where the compiler merges their chunks.
pub fn pack(
    graph: &LinkGraph,
    fit: &Fit,
    report: &mut Report,
) -> Result<Vec<Tree>, SynthesisError> {
    let gpus = graph.gpus() as usize;
    let all = gpus * fit.chunks as usize;
    let mut roots = vec![0; graph.vertices()];
    roots[..gpus].fill(i64::from(fit.chunks));
    let mut checked = Budget::new(fit.capacities.clone(), roots);
    let mut packer = Packer {
        graph,
        capacities: &fit.capacities,
        least_times: (0..graph.gpus())
            .map(|from| least_times(graph, from))
            .collect(),
        cuts: KnownCuts::new(graph),
        budget: checked.clone(),
    };
    let (mut trees, mut batch) = (Vec::new(), 1);
    while trees.len() < all {
        let done = trees.len();
        report(Progress::Packing { done, all })?;
        match packer.batch((done..all.min(done + batch)).map(|index| (index % gpus) as u32)) {
            Ok(grown) => {
                trees.extend(grown);
                checked.clone_from(&packer.budget);
                batch = gpus.min(2 * batch);
            }
            Err(narrow) => {
                for set in narrow {
                    packer.cuts.learn(graph, &set, &mut checked);
                }
                packer.budget.clone_from(&checked);
                batch = batch.div_ceil(2);
            }
        }
    }
    trees.sort_unstable();
    Ok(trees)
}

fn time_of_a_byte(graph: &LinkGraph, edges: &[Edge]) -> f64 {
    edges.iter().map(|&edge| 1.0 / graph.rate(edge)).sum()
}

/// For each GPU, the time of a byte on its first route from `from`.
fn least_times(graph: &LinkGraph, from: u32) -> Vec<f64> {
    let routing = graph.route_directly((0..graph.gpus()).map(|to| (from, to, 1.0)));
    let first = |to| {
        routing
            .routes(from, to)
            .first()
            .map_or(&[][..], |route| &route.edges)
    };
    (0..graph.gpus())
        .map(|to| time_of_a_byte(graph, first(to)))
        .collect()
}

struct Packer<'a> {
    graph: &'a LinkGraph,
    /// By edge, before the first tree.
    capacities: &'a [i64],
    /// By sender and receiver.
    least_times: Vec<Vec<f64>>,
    cuts: KnownCuts,
    budget: Budget,
}

/// Sets of vertices with too little room.
type Narrow = Vec<Vec<u32>>;

impl Packer<'_> {
    fn batch(&mut self, roots: impl Iterator<Item = u32>) -> Result<Vec<Tree>, Narrow> {
        let trees = roots
            .map(|root| self.tree(root))
            .collect::<Result<_, _>>()?;
        self.check(None)?;
        Ok(trees)
    }

    fn tree(&mut self, root: u32) -> Result<Tree, Narrow> {
        self.cuts.begin_tree(root, &mut self.budget);
        let (mut tree, mut breadth) = (Tree::new(root, self.graph.gpus()), 1_usize);
        while !tree.is_complete() {
            if !tree.grow(self.graph, breadth, self) {
                self.check(None)?;
                self.check(Some(&tree))?;
                // There is a branch, on a path through the switches that the search left out.
                breadth = breadth.saturating_mul(2);
            }
        }
        Ok(tree)
    }

    /// Checks the room of all sets, or of those that a `growing` tree has yet to enter.
    fn check(&self, growing: Option<&Tree>) -> Result<(), Narrow> {
        let mut supplies = self.budget.roots.clone();
        let demand = supplies.iter().sum::<i64>() + i64::from(growing.is_some());
        for (gpu, _) in growing.into_iter().flat_map(Tree::members) {
            supplies[gpu as usize] = UNLIMITED;
        }
        let (capacities, gpus) = (self.budget.capacities.clone(), 0..self.graph.gpus());
        let narrow = narrow_cuts(self.graph, capacities, supplies, demand, gpus);
        if narrow.is_empty() {
            Ok(())
        } else {
            Err(narrow)
        }
    }
}

impl Guide for Packer<'_> {
    /// Shallow branches come first, and of those the ones on the emptier edges. One that is slower
    /// than its pair's first route comes last, since a library has one link for each pair.
    fn price(&self, branch: &Branch) -> f64 {
        let least = |to: u32| self.least_times[branch.sender as usize][to as usize] * (1.0 + 1e-9);
        let is_detour = (branch.receiver)
            .is_some_and(|to| time_of_a_byte(self.graph, branch.edges) > least(to));
        let fullness = |edge: &Edge| {
            let (all, left) = (
                self.capacities[edge.index()],
                self.budget.capacities[edge.index()],
            );
            (all - left) as f64 / (all + 1) as f64
        };
        let fullest = branch.edges.iter().map(fullness).fold(0.0, f64::max);
        f64::from(branch.depth + u32::from(is_detour) * self.graph.gpus()) + fullest
    }

    fn allows(&mut self, branch: &Branch) -> bool {
        self.cuts
            .allows(branch.edges, branch.receiver, &mut self.budget)
    }

    fn take(&mut self, edges: &[Edge], receiver: u32) {
        self.cuts.take(edges, receiver, &mut self.budget);
    }
}
