//! Numbers for sums, equal exactly where the sums are the same expression of the ranks' inputs.

use foldhash::HashMap;
use oxccl_algorithms::Rank;

use crate::plan::Term;
use crate::plan::graph::{Source, TaskGraph};

/// What one value is made of.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    /// The number of its tree of sums, and of that tree with its roundings.
    pub(super) order: u32,
    pub(super) bits: u32,
    /// The most of each on the way from any input.
    pub(super) additions: u32,
    pub(super) roundings: u32,
}

#[derive(PartialEq, Eq, Hash)]
enum Node {
    Zero,
    Input(Rank),
    /// Addition commutes, so the lower number is first.
    Sum(u32, u32),
    Rounded(u32),
}

#[derive(Default)]
pub(super) struct Formulas(HashMap<Node, u32>);

impl Formulas {
    /// What each task of one class stores.
    pub(super) fn of_tasks(&mut self, graph: &TaskGraph) -> Vec<Formula> {
        let mut stored: Vec<Formula> = Vec::with_capacity(graph.tasks.len());
        let mut stack = Vec::new();
        for task in &graph.tasks {
            let mut sources = task.sources.iter();
            for &term in &task.shape.0 {
                if term == Term::Source {
                    stack.extend(sources.next().map(|&source| match source {
                        Source::Buffer(input) => self.leaf(Node::Input(input.rank)),
                        Source::Staged(from) | Source::Delivered(from, _) => stored[from.0],
                    }));
                } else if let Some((a, b)) = stack.pop().zip(stack.pop()) {
                    stack.push(self.sum(a, b));
                }
            }
            let mut result = stack.pop().unwrap_or_else(|| self.leaf(Node::Zero));
            if task.sources.len() > 1 {
                result.bits = self.number(Node::Rounded(result.bits));
                result.roundings += 1;
            }
            stored.push(result);
        }
        stored
    }

    fn number(&mut self, node: Node) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(node).or_insert(next)
    }

    fn leaf(&mut self, node: Node) -> Formula {
        let number = self.number(node);
        Formula {
            order: number,
            bits: number,
            additions: 0,
            roundings: 0,
        }
    }

    fn sum(&mut self, a: Formula, b: Formula) -> Formula {
        let mut number = |a: u32, b: u32| self.number(Node::Sum(a.min(b), a.max(b)));
        Formula {
            order: number(a.order, b.order),
            bits: number(a.bits, b.bits),
            additions: a.additions.max(b.additions) + 1,
            roundings: a.roundings.max(b.roundings),
        }
    }
}
