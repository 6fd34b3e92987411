//! The programs of nccl-tests that are made of sends and receives.

use oxccl::{Direction, Transfer};

use super::traits::Arguments;
use crate::cli::Operation;
use crate::harness::case::Case;

/// How many groups of transfers a call is. Each needs the data of the one before.
pub fn stages(case: &Case) -> u32 {
    match case.operation {
        Operation::Hypercube => case.ranks.ilog2().max(1),
        _ => 1,
    }
}

/// A rank's sends and receives in one stage. A collective has none.
pub fn of_stage(case: &Case, stage: u32, arguments: &Arguments) -> Vec<Transfer> {
    let (rank, input, output) = (arguments.rank, arguments.input, arguments.output);
    let share = case.count * case.data_type.size();
    let [send, receive] = [Direction::Send, Direction::Recv].map(|direction| {
        move |peer, address, bytes| Transfer {
            direction,
            peer,
            address,
            bytes,
        }
    });
    let mut group = Vec::new();
    match case.operation {
        Operation::Collective(_) => {}
        Operation::SendRecv => {
            let (next, previous) = case.neighbours(rank);
            group.extend([send(next, input, share), receive(previous, output, share)]);
        }
        // An all-gather, in which partners swap all that they have so far.
        Operation::Hypercube => {
            let shares = 1 << stage;
            let start = |owner: usize| output + ((owner - owner % shares) * share) as u64;
            if stage == 0 && !case.in_place() {
                group.extend([send(rank, input, share), receive(rank, start(rank), share)]);
            }
            if case.ranks > 1 {
                let (peer, bytes) = (rank ^ shares, shares * share);
                let own = if stage == 0 { input } else { start(rank) };
                group.extend([send(peer, own, bytes), receive(peer, start(peer), bytes)]);
            }
        }
        Operation::AllToAllV(traffic) => {
            let (mut from, mut to) = (input, output);
            for peer in 0..case.ranks {
                let [sent, received] =
                    [(rank, peer), (peer, rank)].map(|pair| traffic.bytes(pair, case.ranks, share));
                group.extend([send(peer, from, sent), receive(peer, to, received)]);
                (from, to) = (from + sent as u64, to + received as u64);
            }
            group.retain(|transfer| transfer.bytes > 0);
        }
    }
    group
}
