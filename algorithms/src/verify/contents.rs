//! Which initial chunks a value is the sum of.
//!
//! No set is kept for each value. Most sums are of neighbouring ranks, which a first rank and a
//! count describe. Any other is walked, if it has a term for each rank, and only once if several
//! ranks make it alike.

use std::collections::BTreeMap;

use crate::ir::Rank;
use crate::ir::dataflow::{Origin, Value, ValueId};

#[derive(Clone, Copy)]
struct Summary {
    /// The first value known to be equal to it: an initial chunk or a sum.
    source: ValueId,
    /// How many initial chunks it adds up, counting repeats.
    terms: u32,
    /// The value's span, if its terms are one chunk of the inputs of neighbouring ranks, each once.
    span: Option<Span>,
}

#[derive(Clone, Copy)]
struct Span {
    chunk: u32,
    /// The first rank. The last rank's neighbour is rank 0.
    first: u32,
}

impl Summary {
    /// The span of both, if that of `next` begins where this one ends.
    fn joined(self, next: Self, ranks: u32) -> Option<Span> {
        let (span, other) = (self.span?, next.span?);
        let is_next = span.chunk == other.chunk && (span.first + self.terms) % ranks == other.first;
        (is_next && self.terms + next.terms <= ranks).then_some(span)
    }
}

pub struct Contents<'a> {
    values: &'a [Value],
    summaries: Vec<Summary>,
    pub ranks: u32,
}

impl<'a> Contents<'a> {
    /// Summarises all values. `None` if that would visit more than `budget` terms.
    pub fn new(values: &'a [Value], ranks: usize, mut budget: usize) -> Option<Self> {
        let mut contents = Self {
            values,
            summaries: Vec::with_capacity(values.len()),
            ranks: ranks as u32,
        };
        let mut counted_in = vec![None; ranks];
        let mut stack = Vec::new();
        // For each source, the first sum of it and an earlier source.
        let mut first_sums = vec![None; values.len()];
        for (id, value) in (0..).map(ValueId).zip(values) {
            let (source, terms, span) = match value.origin {
                Origin::Received(sent) => (sent, contents.terms(sent), None),
                Origin::Input(chunk) => {
                    let first = value.rank.0;
                    (id, 1, Some(Span { chunk, first }))
                }
                Origin::Sum(a, b) => {
                    let [a, b] = [a, b].map(|operand| contents.summaries[operand.index()]);
                    let (earlier, later) = (a.source.min(b.source), a.source.max(b.source));
                    let (with, first) = *first_sums[later.index()].get_or_insert((earlier, id));
                    let source = if with == earlier { first } else { id };
                    let span = (a.joined(b, contents.ranks)).or(b.joined(a, contents.ranks));
                    (source, a.terms.saturating_add(b.terms), span)
                }
                _ => (id, 1, None),
            };
            if source != id {
                contents.summaries.push(contents.summaries[source.index()]);
                continue;
            }
            contents.summaries.push(Summary {
                source: id,
                terms,
                span,
            });
            if span.is_none() && terms == contents.ranks {
                budget = budget.checked_sub(ranks)?;
                let chunk = contents.common_chunk(id, &mut counted_in, &mut stack);
                contents.summaries[id.index()].span = chunk.map(|chunk| Span { chunk, first: 0 });
            }
        }
        Some(contents)
    }

    pub fn terms(&self, value: ValueId) -> u32 {
        self.summaries[value.index()].terms
    }

    /// The chunk, if `value` adds up that chunk of each rank's input exactly once.
    pub fn full_sum_of(&self, value: ValueId) -> Option<u32> {
        let Summary { terms, span, .. } = self.summaries[value.index()];
        (terms == self.ranks).then_some(span?.chunk)
    }

    /// The rank and the chunk, if `value` is a plain copy of an input chunk.
    pub fn copy_of(&self, value: ValueId) -> Option<(Rank, u32)> {
        let source = self.source(value);
        match source.origin {
            Origin::Input(chunk) => Some((source.rank, chunk)),
            _ => None,
        }
    }

    /// The initial chunks in `value`, each with how often it is added.
    pub fn expand(&self, value: ValueId) -> Vec<(Value, u32)> {
        let mut initial = Vec::new();
        // Taking the latest value first visits each once, however many paths lead to it.
        let mut pending = BTreeMap::from([(value, 1u32)]);
        while let Some((id, times)) = pending.pop_last() {
            let value = self.values[id.index()];
            let mut operands = value.origin.operands().peekable();
            if operands.peek().is_none() {
                initial.push((value, times));
            }
            for operand in operands {
                let total = pending.entry(operand).or_default();
                *total = total.saturating_add(times);
            }
        }
        initial
    }

    fn source(&self, value: ValueId) -> Value {
        self.values[self.summaries[value.index()].source.index()]
    }

    /// The chunk that all terms of `sum` are, if they are inputs of different ranks.
    fn common_chunk(
        &self,
        sum: ValueId,
        counted_in: &mut [Option<ValueId>],
        stack: &mut Vec<ValueId>,
    ) -> Option<u32> {
        let mut common = None;
        stack.clear();
        stack.push(sum);
        while let Some(id) = stack.pop() {
            let term = self.source(id);
            match term.origin {
                Origin::Sum(a, b) => stack.extend([a, b]),
                Origin::Input(chunk)
                    if *common.get_or_insert(chunk) == chunk
                        && counted_in[term.rank.index()].replace(sum) != Some(sum) => {}
                _ => return None,
            }
        }
        common
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sums_out_of_order_spend_the_budget() {
        let is_right = |order: [u32; 4], budget| {
            let mut values = Vec::from(order.map(|rank| (rank, Origin::Input(0))));
            let sums = [(0, 1), (4, 2), (5, 3)];
            values.extend(sums.map(|(a, b)| (0, Origin::Sum(ValueId(a), ValueId(b)))));
            let values = values.into_iter().map(|(rank, origin)| Value {
                rank: Rank(rank),
                origin,
            });
            let values: Vec<_> = values.collect();
            Some(Contents::new(&values, 4, budget)?.full_sum_of(ValueId(6)) == Some(0))
        };
        assert_eq!(is_right([2, 3, 0, 1], 0), Some(true));
        assert_eq!(is_right([0, 2, 1, 3], 4), Some(true));
        assert_eq!(is_right([0, 1, 2, 0], 4), Some(false));
        assert_eq!(is_right([0, 2, 1, 3], 3), None);
    }
}
