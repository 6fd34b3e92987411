//! The sizes at which a plan's pipelines are checked, and the note that names them.
//!
//! A *credit* lets one pipeline run a round ahead of another, and so can hide a fault at small
//! sizes. Sizes grow until all credits are used up. That is no proof for the sizes that are left out.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::plan::{CounterId, Kind, Op, Plan};
use super::sizes::Sizes;
use crate::ir::{Finding, Rank, Refusal};

/// Calls `check`, which fails when its budget ends, at each size. Gives the note.
pub fn sweep(
    plan: &Plan,
    sizes: &mut Sizes,
    budget: &Budget,
    mut check: impl FnMut(&mut Sizes, u64, &mut Budget) -> Result<(), Refusal>,
) -> Option<Finding> {
    if sizes.pipelines.is_empty() {
        return None;
    }
    let (least, most) = sizes.served.clone().into_inner();
    let last = most.min(least.saturating_add(span(plan, sizes).div_ceil(plan.alignment)));
    let (mut done, mut share) = (least, budget.share());
    while done < last {
        let next = last.min(next_half_round(plan, sizes, done));
        let mut remainders = next..=most.min(next + sizes.period);
        if remainders.any(|units| check(sizes, units, &mut share).is_err()) {
            break;
        }
        done = next;
    }
    let [from, to, wanted] = [least, done, last].map(|units| sizes.bytes(units));
    let mut text = format!(
        "its pipelines are checked only at each whole and half round from {from} to {to} bytes"
    );
    // Most faults stay as sizes grow, so what is left is crossed by doubling.
    let (mut further, mut share) = (Vec::new(), budget.share());
    sizes.forget();
    while done < last && check(sizes, last.min(2 * done), &mut share).is_ok() {
        done = last.min(2 * done);
        further.push(sizes.bytes(done).to_string());
    }
    if !further.is_empty() {
        text += &format!(", and at {} bytes", further.join(", "));
    }
    if done < last {
        text += &format!("; faults may first show at up to {wanted}, beyond the limit of work");
    }
    Some(Finding::new(0, text))
}

/// The next size that holds a whole number of half rounds of some pipeline, rounded down.
fn next_half_round(plan: &Plan, sizes: &Sizes, after: u64) -> u64 {
    let next = sizes.pipelines.iter().map(|pipeline| {
        let scale = 2 * u128::from(pipeline.chunks) * u128::from(plan.alignment);
        let unit = u128::from(pipeline.unit);
        ((u128::from(after + 1) * scale).div_ceil(unit) * unit / scale) as u64
    });
    next.min().unwrap_or(u64::MAX)
}

/// The bytes by which a chunk must grow to use up all credits and two rounds more: both within
/// the least part of a chunk that block groups cut, and in the lead of one pipeline over another.
fn span(plan: &Plan, sizes: &Sizes) -> u64 {
    let pipelines = sizes.pipelines.iter();
    let unit = pipelines.clone().map(|it| it.unit).max().unwrap_or(0);
    let mut rates = Vec::from_iter(pipelines.map(|it| f64::from(it.chunks) / it.unit as f64));
    rates.sort_by(f64::total_cmp);
    rates.dedup();
    let leads = (rates.windows(2)).map(|two| (two[1] - two[0]).recip().round() as u64);
    let per_round = leads.fold(unit * sizes.period, u64::max);
    per_round.saturating_mul(credits(plan) + 2)
}

/// What blocks keep pace through.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Pacer {
    Counter(CounterId),
    Barrier(Rank, u32),
}

/// Each pacer that an operation uses, and whether it waits there.
fn pacers(op: &Op) -> Vec<(Pacer, bool)> {
    match &op.kind {
        Kind::Signal { counters, .. } | Kind::Wait { counters, .. } => {
            let waits = matches!(op.kind, Kind::Wait { .. });
            Vec::from_iter(counters.iter().map(|&it| (Pacer::Counter(it), waits)))
        }
        Kind::Barrier { id, .. } => vec![(Pacer::Barrier(op.name.rank, *id), true)],
        _ => (op.flows().iter())
            .filter_map(|flow| flow.port.filter(|port| port.signals))
            .map(|port| (Pacer::Counter(port.channel), false))
            .collect(),
    }
}

/// The initial values of the pacers that pipelines use, and their uses outside pipelines. All are
/// summed, since leads add up along a chain of blocks.
fn credits(plan: &Plan) -> u64 {
    let (mut inside, mut outside) = (BTreeSet::new(), BTreeMap::<_, [u64; 2]>::new());
    for op in plan.ops() {
        for (pacer, waits) in pacers(op) {
            if op.name.inner.is_some() {
                inside.insert(pacer);
            } else {
                outside.entry(pacer).or_default()[usize::from(waits)] += 1;
            }
        }
    }
    let credit = |pacer: &Pacer| {
        let [signals, waits] = outside.get(pacer).copied().unwrap_or_default();
        match *pacer {
            Pacer::Counter(id) => signals.max(waits) + u64::from(plan.counters[id].initial),
            Pacer::Barrier(..) => waits,
        }
    };
    inside.iter().map(credit).sum()
}
