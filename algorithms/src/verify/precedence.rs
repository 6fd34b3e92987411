//! Decides whether one step happens before another.
//!
//! Nearly every pair in a real schedule is joined by a short chain of waits, which a search from
//! both ends finds at once. The pairs that it leaves open are settled together, by sweeps over
//! the graph that carry one bit for each earlier step.

use super::graph::{Edges, WaitGraph};
use super::steps::{StepId, Steps};
use crate::ir::limits;

/// Edges that a search follows from each end before it gives up.
const SEARCH_EDGES: usize = 48;
/// Words of bits that a sweep carries: one cache line.
const SWEEP_WORDS: usize = 8;

/// The search from one end.
struct Frontier<'a> {
    edges: &'a Edges,
    /// Orients step numbers so that the smallest one in a block reaches all the others.
    sign: i64,
    /// For each block, the search that last reached it and the best step that it reached there.
    reached: Vec<(u32, i64)>,
    queue: Vec<StepId>,
    expanded: usize,
    unfollowed: &'a [StepId],
}

impl<'a> Frontier<'a> {
    fn new(edges: &'a Edges, sign: i64, blocks: usize) -> Self {
        Self {
            edges,
            sign,
            reached: vec![(0, 0); blocks],
            queue: Vec::new(),
            expanded: 0,
            unfollowed: &[],
        }
    }

    fn restart(&mut self) {
        self.queue.clear();
        self.expanded = 0;
        self.unfollowed = &[];
    }

    fn next_step(&mut self) -> Option<StepId> {
        while self.unfollowed.is_empty() {
            self.unfollowed = self.edges.of(*self.queue.get(self.expanded)?);
            self.expanded += 1;
        }
        self.unfollowed.split_off_first().copied()
    }

    /// Takes in `step`, and tells whether block order now joins this frontier with `other`.
    fn meets(&mut self, other: &Self, search: u32, block: usize, step: StepId) -> bool {
        self.queue.push(step);
        let oriented = self.sign * i64::from(step);
        let mine = &mut self.reached[block];
        if mine.0 != search || oriented < mine.1 {
            *mine = (search, oriented);
        }
        let theirs = other.reached[block];
        theirs.0 == search && oriented + theirs.1 <= 0
    }
}

pub struct Search<'a> {
    steps: &'a Steps<'a>,
    graph: &'a WaitGraph,
    frontiers: [Frontier<'a>; 2],
    searches: u32,
}

impl<'a> Search<'a> {
    pub fn new(steps: &'a Steps<'a>, graph: &'a WaitGraph) -> Self {
        let blocks = steps.blocks.len();
        Self {
            steps,
            graph,
            frontiers: [
                Frontier::new(&graph.after, 1, blocks),
                Frontier::new(&graph.before, -1, blocks),
            ],
            searches: 0,
        }
    }

    /// Whether `early` is `late`, or a short chain leads from it to `late`.
    pub fn finds_chain(&mut self, early: StepId, late: StepId) -> bool {
        let steps = self.steps;
        if steps.owner(early) == steps.owner(late) {
            return early <= late;
        }
        self.searches += 1;
        let position = |step: StepId| self.graph.position[step as usize];
        let between = position(early)..=position(late);
        let [mut this, mut other] = self.frontiers.each_mut();
        for end in [early, late] {
            this.restart();
            this.meets(other, self.searches, steps.owner(end), end);
            (this, other) = (other, this);
        }
        for _ in 0..2 * SEARCH_EDGES {
            let Some(step) = this.next_step() else {
                return false;
            };
            if between.contains(&position(step))
                && this.meets(other, self.searches, steps.owner(step), step)
            {
                return true;
            }
            (this, other) = (other, this);
        }
        false
    }
}

/// Keeps the items whose first step does not happen before their second, which must be later in
/// the graph's order. `None` if finding out is beyond the limit.
pub fn keep_unordered<T: Copy>(
    graph: &WaitGraph,
    mut items: Vec<T>,
    pair: impl Fn(&T) -> [StepId; 2],
) -> Option<Vec<T>> {
    if items.is_empty() {
        return Some(items);
    }
    let span = |item: &T| pair(item).map(|step| graph.position[step as usize] as usize);
    items.sort_by_key(span);
    items.dedup_by_key(|item| pair(item));
    let groups: Vec<_> = items.chunk_by(|a, b| pair(a)[0] == pair(b)[0]).collect();
    let batches = groups.chunks(64 * SWEEP_WORDS).map(|batch| {
        let ends = batch.iter().copied().flatten().map(|item| span(item)[1]);
        (batch, span(&batch[0][0])[0]..ends.max().unwrap_or(0) + 1)
    });
    let swept = batches.clone().map(|(_, window)| window.len() as u64);
    if swept.sum::<u64>() > limits::SWEPT_STEPS {
        return None;
    }

    let waits = waits_by_position(graph);
    let mut unordered = Vec::new();
    let mut reached_by = Vec::new();
    for (batch, window) in batches {
        let start = window.start;
        reached_by.clear();
        reached_by.resize(window.len(), [0u64; SWEEP_WORDS]);
        for (bit, group) in batch.iter().enumerate() {
            reached_by[span(&group[0])[0] - start][bit / 64] |= 1 << (bit % 64);
        }
        for (index, awaited) in waits[window].iter().enumerate() {
            let mut bits = reached_by[index];
            for earlier in awaited
                .iter()
                .filter_map(|&at| (at as usize).checked_sub(start))
            {
                bits = std::array::from_fn(|word| bits[word] | reached_by[earlier][word]);
            }
            reached_by[index] = bits;
        }
        for (bit, group) in batch.iter().enumerate() {
            let bits = |item: &T| reached_by[span(item)[1] - start][bit / 64];
            unordered.extend(
                group
                    .iter()
                    .filter(|item| bits(item) >> (bit % 64) & 1 == 0),
            );
        }
    }
    Some(unordered)
}

/// For each position in the graph's order, the positions it waits for, padded with its own.
fn waits_by_position(graph: &WaitGraph) -> Vec<[u32; 3]> {
    let awaited = |step: &StepId| {
        let before = graph.before.of(*step);
        std::array::from_fn(|index| graph.position[*before.get(index).unwrap_or(step) as usize])
    };
    graph.order.iter().map(awaited).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Algorithm, Collective, Request};

    #[test]
    fn search_and_sweep_agree_with_the_transitive_closure() {
        let request = Request::new(Collective::AllReduce, 12);
        for algorithm in Algorithm::ALL {
            let schedule = algorithm.generate(&request).unwrap();
            let steps = Steps::new(&schedule);
            let graph = WaitGraph::new(&steps).unwrap();
            let mut search = Search::new(&steps, &graph);
            let (mut pairs, mut unordered) = (Vec::new(), Vec::new());
            for (index, &early) in graph.order.iter().enumerate() {
                let mut reached = vec![false; steps.len()];
                reached[early as usize] = true;
                for &late in &graph.order[index + 1..] {
                    let follows = graph.before.of(late).iter().any(|&id| reached[id as usize]);
                    reached[late as usize] = follows;
                    assert!(follows || !search.finds_chain(early, late));
                    pairs.push([early, late]);
                    unordered.extend((!follows).then_some([early, late]));
                }
            }
            assert!(keep_unordered(&graph, pairs, |pair| *pair) == Some(unordered));
        }
    }
}
