//! Finds the rank at fault for a timeout. The peer that was waited for may itself be waiting.

use std::collections::BTreeSet;

use oxccl_transports::bootstrap::tree_neighbours;
use oxccl_transports::{Presence, Wait};

/// What is known of one rank after an abort.
#[derive(Clone, Copy)]
pub(crate) struct RankState {
    pub(crate) presence: Presence,
    /// The wait that the abort or its deadline ended.
    pub(crate) wait: Option<Wait>,
    /// How many collectives the rank has made.
    pub(crate) calls: u64,
}

/// Why a rank holds the others up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("does not answer, so it is stopped or cut off")]
    Silent,
    #[error("has dropped its communicator")]
    Left,
    /// The rank has made only this many collectives.
    #[error("has not made collective {}", .0 + 1)]
    Behind(u64),
    #[error("has not made its side of the call, or its stream is held up")]
    Idle,
    #[error("is waiting too, so the calls are in no order that can run")]
    Deadlocked,
}

/// Whether the culprit is certain: all ranks have reported, and at most one was not waiting.
pub(crate) fn is_clear(all: &[RankState]) -> bool {
    all.iter().all(|each| each.presence != Presence::Silent)
        && all.iter().filter(|each| each.wait.is_none()).count() <= 1
}

/// Whether `rank` is silent although a neighbour in the bootstrap tree answers. Reports travel
/// along that tree, so a rank behind a silent one may be healthy.
pub(crate) fn is_stopped(all: &[RankState], rank: usize) -> bool {
    let answers = |other: usize| all[other].presence == Presence::Answering;
    all[rank].presence == Presence::Silent && tree_neighbours(rank, all.len()).any(answers)
}

/// The rank at fault for `wait`.
pub(crate) fn culprit(all: &[RankState], wait: Wait) -> (usize, Fault) {
    let ranks = || 0..all.len();
    let is_stopped = |&rank: &usize| is_stopped(all, rank);
    let is_idle =
        |&rank: &usize| all[rank].presence != Presence::Silent && all[rank].wait.is_none();
    let lags = |rank: usize, wait: Wait| {
        let is_heard = all[rank].presence == Presence::Answering;
        is_heard && wait.call.is_some_and(|call| all[rank].calls < call.0)
    };
    let peer = |wait: Wait| wait.awaited.peer as usize;

    let (mut last, mut visited) = (wait, BTreeSet::new());
    while let Some(next) = all[peer(last)].wait
        && all[peer(last)].presence != Presence::Silent
        && visited.insert(peer(last))
    {
        last = next;
    }
    // A rank reports only one of its waits, so the chain can be a cycle even if some rank is idle.
    let waits = || {
        [last]
            .into_iter()
            .chain(all.iter().filter_map(|it| it.wait))
    };
    let laggard = ranks().filter(|&rank| lags(rank, last));
    let laggard = laggard.min_by_key(|&rank| (all[rank].wait.is_some(), all[rank].calls));
    let culprit = (Some(peer(last)).filter(|rank| is_stopped(rank) || is_idle(rank)))
        .or_else(|| ranks().find(is_stopped))
        .or(laggard.filter(is_idle))
        .or_else(|| waits().map(peer).find(is_idle))
        .or(laggard)
        .unwrap_or(peer(last));
    let fault = match all[culprit].presence {
        Presence::Silent => Fault::Silent,
        Presence::Left => Fault::Left,
        _ if lags(culprit, last) => Fault::Behind(all[culprit].calls),
        _ if is_idle(&culprit) => Fault::Idle,
        _ => Fault::Deadlocked,
    };
    (culprit, fault)
}

#[cfg(test)]
mod tests {
    use oxccl_transports::{CallDescriptor, Failure};

    use super::*;

    /// A word for each rank: `?` silent, `-` left, `.` idle, `c2` waits for rank 2 in collective 1,
    /// `t2` in a transfer. Only `c` ranks have made that collective. Rank 0 has timed out.
    fn blame(words: &str) -> (usize, Fault) {
        let state = |word: &str| {
            let (kind, peer) = word.split_at(1);
            let wait = peer.parse().ok().map(|peer| Wait {
                awaited: Failure::of(Failure::NO_DATA, peer),
                call: (kind == "c").then_some((1, CallDescriptor::default())),
            });
            let presence = match kind {
                "?" => Presence::Silent,
                "-" => Presence::Left,
                _ => Presence::Answering,
            };
            let calls = u64::from(kind == "c");
            RankState {
                presence,
                wait,
                calls,
            }
        };
        let all: Vec<_> = words.split(' ').map(state).collect();
        culprit(&all, all[0].wait.unwrap())
    }

    #[test]
    fn the_chain_of_waits_leads_to_the_rank_at_fault() {
        for (ranks, expected) in [
            ("t1 t3 . .", (3, Fault::Idle)),
            ("c1 t3 . .", (3, Fault::Idle)),
            ("c1 c2 -", (2, Fault::Left)),
            ("c1 c0 .", (2, Fault::Behind(0))),
            ("c1 c0 ?", (2, Fault::Silent)),
            ("c3 ? c0 ? ?", (1, Fault::Silent)),
            ("t1 . ?", (1, Fault::Idle)),
            ("c1 t0", (1, Fault::Behind(0))),
            ("t1 t0 .", (1, Fault::Deadlocked)),
        ] {
            assert_eq!(blame(ranks), expected, "{ranks}");
        }
    }
}
