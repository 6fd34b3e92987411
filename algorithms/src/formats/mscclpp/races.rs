//! Finds the accesses to one piece that nothing orders.

use foldhash::HashSet;

use super::budget::Budget;
use super::call::Call;
use super::graph::Order;
use super::memory::{Access, Mode};
use super::replay::Replay;
use crate::ir::{Culprit, Faults, Finding, Refusal, Verdict};

/// Gives a note if the plan needs relaxed signals to make its multicasts visible.
pub fn check(
    call: &Call,
    replay: &Replay,
    budget: &mut Budget,
) -> Result<Option<Finding>, Refusal> {
    let accesses = &replay.memory.accesses;
    let conflicts = replay.memory.conflicts.iter();
    let mut conflicts =
        Vec::from_iter(conflicts.map(|&(a, b)| (&accesses[a as usize], &accesses[b as usize])));

    // Most pairs from different calls are settled by the return of the first, which many share.
    let from_return = |&(a, b): &(&Access, &Access)| match a.step {
        Some(step) if a.number < b.number && !a.is_by_proxy => {
            let rank = call.steps[step as usize].op.name.rank;
            Some((
                replay.entries[a.number as usize + 1][rank.index()],
                b.start,
                Order::Relaxed,
            ))
        }
        _ => None,
    };
    let pairs = Vec::from_iter(conflicts.iter().filter_map(from_return));
    let mut orders = replay.graph.orders(&pairs, budget)?.into_iter();
    conflicts.retain(|pair| from_return(pair).is_none() || orders.next() == Some(Order::None));

    let enough = |a: &Access| {
        if a.mode == Mode::Read {
            Order::Relaxed
        } else {
            Order::Fenced
        }
    };
    let pairs = Vec::from_iter(conflicts.iter().map(|(a, b)| (a.end, b.start, enough(a))));
    let orders = replay.graph.orders(&pairs, budget)?;
    let (mut faults, mut named, mut note) = (Faults::default(), HashSet::default(), None);
    let op_of = |access: &Access| access.step.map(|step| call.steps[step as usize].op.name);
    for ((a, b), order) in conflicts.into_iter().zip(orders) {
        match (order, a.mode) {
            // With one start, the two are parts of one move.
            _ if order >= enough(a) || a.start == b.start => {}
            (Order::Relaxed, Mode::Multicast) => {
                let text = "has no fence behind it: \
                            MSCCL++ relies on a relaxed signal to publish its multicast";
                note = note.or_else(|| Some(op_of(a)?.finding(text)));
            }
            _ if named.insert((op_of(a), op_of(b))) => {
                faults.add(Culprit::default(), || describe(call, a, b, order));
            }
            _ => {}
        }
    }
    faults.refuse_as(Verdict::Race).map_err(|mut refusal| {
        refusal.findings.extend(surpluses(call).take(4));
        refusal
    })?;
    Ok(note)
}

fn describe(call: &Call, a: &Access, b: &Access, order: Order) -> Finding {
    let step = |access: &Access| access.step.map(|step| &call.steps[step as usize]);
    let verb = |access: &Access| match (access.mode, access.is_by_proxy) {
        (Mode::Read, false) => "reads",
        (Mode::Read, true) => "has the proxy read",
        (_, false) => "writes",
        (_, true) => "has the proxy write",
    };
    let place =
        |access: &Access| format!("{} GPU {}'s {}", verb(access), access.rank, access.chunk);
    let (line, text) = match (step(a), step(b)) {
        (Some(first), Some(second)) => {
            let when = match b.number - a.number {
                0 => String::new(),
                1 => "in the next call ".into(),
                calls => format!("{calls} calls later "),
            };
            let object = match a.chunk == b.chunk {
                true => "it".into(),
                false => format!("it as {}", b.chunk),
            };
            let text = format!(
                "{first} {}, and {when}{second:#} {} {object}",
                place(a),
                verb(b)
            );
            (first.op.name.line, text)
        }
        (Some(only), _) => {
            let text = format!(
                "{only} {}, and GPU {} returns to its caller",
                place(a),
                a.rank
            );
            (only.op.name.line, text)
        }
        (None, only) => {
            let (line, only) =
                only.map_or_else(Default::default, |it| (it.op.name.line, it.to_string()));
            (
                line,
                format!("{only} {}, and GPU {} enters the call", place(b), b.rank),
            )
        }
    };
    let reason = match order {
        Order::Relaxed => {
            "only relaxed signals or packet flags order the two, and those publish no other data"
        }
        _ => "nothing orders the two",
    };
    Finding::new(line, format!("{text}; {reason}"))
}

/// The counters whose waits were taken to order nothing.
fn surpluses(call: &Call) -> impl Iterator<Item = Finding> {
    let counters = call.plan.counters.iter().enumerate();
    let counters = counters.filter(|&(id, _)| call.has_surplus(id));
    counters.filter_map(|(id, counter)| {
        let (signals, waits) = (call.signals[id].count, call.waits[id].count);
        let (step, _) = call.signals[id].last?;
        Some(call.steps[step].op.name.finding(format!(
            "leaves signals over for later calls: \
             each call adds {signals} to {counter}, and takes {waits}"
        )))
    })
}
