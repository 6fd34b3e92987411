//! All pairs. Every chunk goes in one hop to the rank that needs it, which suits ranks that all
//! reach each other at full speed. A sum is made by its owner once the terms have arrived, always
//! in rank order. All-reduce takes two shots: each rank sums one chunk, then sends that sum to all
//! the others. The rooted collectives are stars around the root.

use super::{Build, Lane};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, lane: Lane) {
    let sum = |owner| Chunk::output(owner, lane.chunk(owner));
    let sums = (0..lane.ranks).map(|owner| (lane.chunk(owner), sum(owner)));
    sum_in_rank_order(builder, lane, sums);
    for owner in 0..lane.ranks {
        copy_to_all(builder, lane, sum(owner), lane.chunk(owner));
    }
}

pub fn reduce_scatter(builder: &mut dyn Build, lane: Lane) {
    let sum = |owner| (lane.chunk(owner), Chunk::output(owner, lane.chunk(0)));
    sum_in_rank_order(builder, lane, (0..lane.ranks).map(sum));
}

pub fn reduce(builder: &mut dyn Build, lane: Lane) {
    let sum = (lane.chunk(0), Chunk::output(lane.root, lane.chunk(0)));
    sum_in_rank_order(builder, lane, [sum].into_iter());
}

pub fn all_gather(builder: &mut dyn Build, lane: Lane) {
    for owner in 0..lane.ranks {
        let source = Chunk::input(owner, lane.chunk(0));
        copy_to_all(builder, lane, source, lane.chunk(owner));
    }
}

pub fn broadcast(builder: &mut dyn Build, lane: Lane) {
    let source = Chunk::input(lane.root, lane.chunk(0));
    copy_to_all(builder, lane, source, lane.chunk(0));
}

/// Right in place too, because a rank sends all its chunks before any arrives.
pub fn all_to_all(builder: &mut dyn Build, lane: Lane) {
    for from in 0..lane.ranks {
        for to in 0..lane.ranks {
            let source = Chunk::input(from, lane.chunk(to));
            builder.copy(source, Chunk::output(to, lane.chunk(from)));
        }
    }
}

pub fn gather(builder: &mut dyn Build, lane: Lane) {
    for from in 0..lane.ranks {
        let source = Chunk::input(from, lane.chunk(0));
        builder.copy(source, Chunk::output(lane.root, lane.chunk(from)));
    }
}

pub fn scatter(builder: &mut dyn Build, lane: Lane) {
    for to in 0..lane.ranks {
        let source = Chunk::input(lane.root, lane.chunk(to));
        builder.copy(source, Chunk::output(to, lane.chunk(0)));
    }
}

/// Copies `source` into `chunk` of every output, its own rank's last so that no send waits for it.
fn copy_to_all(builder: &mut dyn Build, lane: Lane, source: Chunk, chunk: u32) {
    for distance in 1..=lane.ranks {
        let rank = lane.after(source.rank, distance);
        builder.copy(source, Chunk::output(rank, chunk));
    }
}

/// For each item, adds up that chunk of all inputs, from rank 0 on, into its destination.
/// No two destinations may be on one rank.
pub fn sum_in_rank_order(
    builder: &mut dyn Build,
    lane: Lane,
    sums: impl Iterator<Item = (u32, Chunk)> + Clone,
) {
    let term = |chunk, owner, from| match from {
        _ if from == owner => Chunk::input(owner, chunk),
        _ => Chunk::scratch(owner, lane.chunk(from)),
    };
    for (chunk, sum) in sums.clone() {
        for from in 0..lane.ranks {
            builder.copy(Chunk::input(from, chunk), term(chunk, sum.rank, from));
        }
    }
    builder.end_round();
    for (chunk, sum) in sums {
        // In place the destination holds the owner's term, so only rank 0 may start the sum there.
        let first = term(chunk, sum.rank, 0);
        let total = if sum.rank == 0 { sum } else { first };
        builder.copy(first, total);
        for from in 1..lane.ranks {
            builder.add(term(chunk, sum.rank, from), total, total);
        }
        builder.copy(total, sum);
    }
}
