//! The cuts that are known to limit the trees.
//!
//! Each tree whose root is outside a set of vertices must enter it. The set's *room* is its incoming
//! capacity, less one for each such tree that is not yet begun. All trees can be completed exactly if
//! no set with a GPU has a negative room, nor none while the growing tree has yet to enter it.

use crate::graph::{Edge, LinkGraph};

/// What is left for the trees.
#[derive(Clone)]
pub struct Budget {
    /// By edge.
    pub capacities: Vec<i64>,
    /// By vertex, the trees from it that are not yet begun.
    pub roots: Vec<i64>,
    /// By known cut, its room less what the growing tree needs.
    spare: Vec<i64>,
    /// By known cut, whether the growing tree has a GPU in it.
    is_entered: Vec<bool>,
}

impl Budget {
    pub fn new(capacities: Vec<i64>, roots: Vec<i64>) -> Self {
        Self {
            capacities,
            roots,
            spare: Vec::new(),
            is_entered: Vec::new(),
        }
    }
}

/// Sets of vertices that a tree has once been seen to leave too little room.
pub struct KnownCuts {
    /// By edge, the sets that it enters.
    entered_by: Vec<Vec<u32>>,
    /// By vertex, the sets that hold it, in ascending order.
    holding: Vec<Vec<u32>>,
}

impl KnownCuts {
    pub fn new(graph: &LinkGraph) -> Self {
        Self {
            entered_by: vec![Vec::new(); graph.edges().count()],
            holding: vec![Vec::new(); graph.vertices()],
        }
    }

    /// Adds a set, between two trees.
    pub fn learn(&mut self, graph: &LinkGraph, set: &[u32], budget: &mut Budget) {
        let cut = budget.spare.len() as u32;
        let mut room = -budget.roots.iter().sum::<i64>();
        for &vertex in set {
            self.holding[vertex as usize].push(cut);
            room += budget.roots[vertex as usize];
        }
        for &(edge, neighbour) in set.iter().flat_map(|&vertex| graph.outgoing(vertex)) {
            if self.holding[neighbour as usize].last() != Some(&cut) {
                self.entered_by[edge.reversed().index()].push(cut);
                room += budget.capacities[edge.reversed().index()];
            }
        }
        budget.spare.push(room);
        budget.is_entered.push(true);
    }

    pub fn begin_tree(&self, root: u32, budget: &mut Budget) {
        budget.roots[root as usize] -= 1;
        budget.is_entered.fill(false);
        for &cut in &self.holding[root as usize] {
            budget.is_entered[cut as usize] = true;
        }
    }

    /// Whether the growing tree may take `path`, which ends at `gpu`, or else goes on from a switch.
    pub fn allows(&self, path: &[Edge], gpu: Option<u32>, budget: &mut Budget) -> bool {
        if path.iter().any(|edge| budget.capacities[edge.index()] == 0) {
            return false;
        }
        let entries = || path.iter().flat_map(|edge| &self.entered_by[edge.index()]);
        let holds_end =
            |cut| gpu.is_none_or(|gpu| self.holding[gpu as usize].binary_search(cut).is_ok());
        let mut counted = 0;
        let is_allowed = entries().all(|cut| {
            counted += 1;
            let spare = &mut budget.spare[*cut as usize];
            *spare -= 1;
            *spare >= 0 || (*spare == -1 && !budget.is_entered[*cut as usize] && holds_end(cut))
        });
        for &cut in entries().take(counted) {
            budget.spare[cut as usize] += 1;
        }
        is_allowed
    }

    /// Extends the growing tree by a path to `gpu`.
    pub fn take(&self, path: &[Edge], gpu: u32, budget: &mut Budget) {
        for edge in path {
            budget.capacities[edge.index()] -= 1;
            for &cut in &self.entered_by[edge.index()] {
                budget.spare[cut as usize] -= 1;
            }
        }
        for &cut in &self.holding[gpu as usize] {
            let was_entered = std::mem::replace(&mut budget.is_entered[cut as usize], true);
            budget.spare[cut as usize] += i64::from(!was_entered);
        }
    }
}
