//! Pass: finds chunks with the same data flow, so that one task serves them all.
//!
//! Chunk c of a share only ever meets chunk c of other shares, so the data flow falls apart into
//! *columns*. Neighbouring columns that are alike merge into a *class*, and the classes' pattern
//! may repeat. No byte changes its chunk, so every element keeps the schedule's order of reduction.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashMapExt};
use oxccl_algorithms::dataflow::{Dataflow, Origin, Value, ValueId};
use oxccl_algorithms::{Collective, Rank};

use crate::plan::graph::Classes;

pub(crate) fn find(flow: &Dataflow, merge: bool) -> Classes {
    let custom = flow.collective == Collective::Custom;
    let shares = match custom {
        true => flow.chunks,
        false => flow.collective.shares(flow.outputs.len()) as u32,
    };
    let columns = flow.chunks / shares;
    // An idle transfer belongs to no column, so merging would change how often it is made.
    let (run, count) = match merge && flow.idle_transfers.is_empty() && may_merge(flow, columns) {
        true => factor(&kinds_of_column(flow, columns)),
        false => (1, columns),
    };
    Classes {
        run,
        count,
        repeats: columns / (run * count),
        shares,
        custom,
    }
}

/// The column of each value.
pub(crate) fn columns_of(flow: &Dataflow, columns: u32) -> Vec<u32> {
    let mut column: Vec<u32> = Vec::with_capacity(flow.values.len());
    for value in &flow.values {
        column.push(match value.origin {
            Origin::Input(chunk) | Origin::PriorOutput(chunk) => chunk % columns,
            Origin::Undefined => 0,
            Origin::Received(from) | Origin::Sum(from, _) => column[from.index()],
        });
    }
    column
}

/// The data flow of each class, as that of a schedule with one column.
pub(crate) fn split(flow: &Dataflow, classes: &Classes) -> Vec<Dataflow> {
    let columns = classes.columns();
    let mut values = vec![Vec::new(); classes.count as usize];
    let mut ids = vec![ValueId(0); flow.values.len()];
    for (index, column) in columns_of(flow, columns).into_iter().enumerate() {
        let Some(class) = classes.led_by(column) else {
            continue;
        };
        let (Value { rank, origin }, values) = (flow.values[index], &mut values[class as usize]);
        let origin = match origin {
            Origin::Input(chunk) => Origin::Input(chunk / columns),
            Origin::PriorOutput(chunk) => Origin::PriorOutput(chunk / columns),
            made => made.renumbered(&ids),
        };
        ids[index] = ValueId(values.len() as u32);
        values.push(Value { rank, origin });
    }
    let flow_of = |(class, values): (u32, _)| {
        let outputs = flow.outputs.iter().map(|chunks| {
            let own = chunks[(class * classes.run) as usize..].iter();
            let renumbered = |output: &Option<ValueId>| output.map(|value| ids[value.index()]);
            own.step_by(columns as usize).map(renumbered).collect()
        });
        Dataflow {
            collective: flow.collective,
            chunks: classes.shares,
            values,
            outputs: outputs.collect(),
            idle_transfers: match class {
                0 => flow.idle_transfers.clone(),
                _ => Vec::new(),
            },
        }
    };
    (0..).zip(values).map(flow_of).collect()
}

/// A value with its column left out.
#[derive(PartialEq, Eq, Hash)]
enum Pattern {
    Input(u32),
    PriorOutput(u32),
    Undefined,
    Received(usize),
    Sum(usize, usize),
}

fn intern<K: Eq + std::hash::Hash>(known: &mut HashMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}

/// Whether columns are alike by their hashes. That spares `patterns` its table where none are.
fn may_merge(flow: &Dataflow, columns: u32) -> bool {
    let hashes = number(flow, columns, |key| {
        FixedState::default().hash_one(key) as usize
    });
    let mut kinds = vec![0usize; columns as usize];
    for (hash, column) in hashes.into_iter().zip(columns_of(flow, columns)) {
        kinds[column as usize] = kinds[column as usize].wrapping_add(hash);
    }
    factor(&kinds) != (1, columns)
}

/// A number for each value, equal where only the column differs.
fn patterns(flow: &Dataflow, columns: u32) -> Vec<usize> {
    let mut known = HashMap::new();
    number(flow, columns, |key| intern(&mut known, key))
}

/// For each value, the number that `of` gives its rank and its pattern.
fn number(
    flow: &Dataflow,
    columns: u32,
    mut of: impl FnMut((Rank, Pattern)) -> usize,
) -> Vec<usize> {
    let mut patterns: Vec<usize> = Vec::with_capacity(flow.values.len());
    for value in &flow.values {
        let pattern = match value.origin {
            Origin::Input(chunk) => Pattern::Input(chunk / columns),
            Origin::PriorOutput(chunk) => Pattern::PriorOutput(chunk / columns),
            Origin::Undefined => Pattern::Undefined,
            Origin::Received(from) => Pattern::Received(patterns[from.index()]),
            Origin::Sum(a, b) => {
                let (a, b) = (patterns[a.index()], patterns[b.index()]);
                Pattern::Sum(a.min(b), a.max(b))
            }
        };
        patterns.push(of((value.rank, pattern)));
    }
    patterns
}

/// For each value, the matching one in the column that leads its class.
pub(crate) fn leaders(flow: &Dataflow, classes: &Classes) -> Vec<ValueId> {
    let columns = classes.columns();
    let (patterns, column) = (patterns(flow, columns), columns_of(flow, columns));
    let key = |index: usize| (column[index] / classes.run % classes.count, patterns[index]);
    let leads = |index: &usize| classes.led_by(column[*index]).is_some();
    let all = 0..flow.values.len();
    let leading: HashMap<_, _> = all.clone().filter(leads).map(|it| (key(it), it)).collect();
    let leader = |index| {
        if leads(&index) {
            index
        } else {
            leading[&key(index)]
        }
    };
    all.map(|index| ValueId(leader(index) as u32)).collect()
}

/// A number for each column, equal where the same ranks do the same things.
fn kinds_of_column(flow: &Dataflow, columns: u32) -> Vec<usize> {
    let patterns = patterns(flow, columns);
    let mut contents = vec![(Vec::new(), Vec::new()); columns as usize];
    for (&pattern, column) in patterns.iter().zip(columns_of(flow, columns)) {
        contents[column as usize].0.push(pattern);
    }
    for outputs in &flow.outputs {
        for (chunk, output) in outputs.iter().enumerate() {
            let pattern = output.map(|value| patterns[value.index()]);
            contents[chunk % columns as usize].1.push(pattern);
        }
    }
    let mut kinds = HashMap::new();
    let kind_of = |(mut values, outputs): (Vec<usize>, _)| {
        values.sort_unstable();
        intern(&mut kinds, (values, outputs))
    };
    contents.into_iter().map(kind_of).collect()
}

/// The longest run of equal kinds that tiles `kinds`, and the shortest period of those runs.
fn factor(kinds: &[usize]) -> (u32, u32) {
    let divisors = |n: usize| (1..=n).filter(move |&divisor| n.is_multiple_of(divisor));
    let uniform = |run: &[usize]| run.iter().all(|kind| *kind == run[0]);
    let run = divisors(kinds.len()).rfind(|&run| kinds.chunks(run).all(uniform));
    let run = run.unwrap_or(1);
    let runs: Vec<usize> = kinds.iter().step_by(run).copied().collect();
    let period = divisors(runs.len()).find(|&period| runs[period..] == runs[..runs.len() - period]);
    (run as u32, period.unwrap_or(1) as u32)
}

#[cfg(test)]
mod tests {
    use super::factor;

    #[test]
    fn runs_and_periods_are_found() {
        assert_eq!(factor(&[7, 7, 7, 7]), (4, 1));
        assert_eq!(factor(&[0, 0, 1, 1, 0, 0, 1, 1]), (2, 2));
        assert_eq!(factor(&[0, 1, 2, 0, 1, 2]), (1, 3));
        assert_eq!(factor(&[0, 0, 0, 1, 1, 0]), (1, 6));
    }
}
