//! All pairs. Every chunk goes in one hop to the rank that needs it, which suits ranks that all
//! reach each other at full speed. A sum is made by its owner once the terms have arrived, always
//! in rank order. All-reduce takes two shots: each rank sums one chunk, then sends that sum to all
//! the others. The rooted collectives are stars around the root.

use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let sum = |owner| Chunk::output(owner, channel.chunk(owner));
    let sums = (0..channel.ranks).map(|owner| (channel.chunk(owner), sum(owner)));
    sum_in_rank_order(builder, channel, sums);
    for owner in 0..channel.ranks {
        copy_to_all(builder, channel, sum(owner), channel.chunk(owner));
    }
}

pub fn reduce_scatter(builder: &mut dyn Build, channel: ChannelPart) {
    let sum = |owner| (channel.chunk(owner), Chunk::output(owner, channel.chunk(0)));
    sum_in_rank_order(builder, channel, (0..channel.ranks).map(sum));
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let sum = (
        channel.chunk(0),
        Chunk::output(channel.root, channel.chunk(0)),
    );
    sum_in_rank_order(builder, channel, [sum].into_iter());
}

pub fn all_gather(builder: &mut dyn Build, channel: ChannelPart) {
    for owner in 0..channel.ranks {
        let source = Chunk::input(owner, channel.chunk(0));
        copy_to_all(builder, channel, source, channel.chunk(owner));
    }
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    let source = Chunk::input(channel.root, channel.chunk(0));
    copy_to_all(builder, channel, source, channel.chunk(0));
}

/// This all-to-all is right in place too, because a rank sends all its chunks before any arrives.
pub fn all_to_all(builder: &mut dyn Build, channel: ChannelPart) {
    for from in 0..channel.ranks {
        for to in 0..channel.ranks {
            let source = Chunk::input(from, channel.chunk(to));
            builder.copy(source, Chunk::output(to, channel.chunk(from)));
        }
    }
}

pub fn gather(builder: &mut dyn Build, channel: ChannelPart) {
    for from in 0..channel.ranks {
        let source = Chunk::input(from, channel.chunk(0));
        builder.copy(source, Chunk::output(channel.root, channel.chunk(from)));
    }
}

pub fn scatter(builder: &mut dyn Build, channel: ChannelPart) {
    for to in 0..channel.ranks {
        let source = Chunk::input(channel.root, channel.chunk(to));
        builder.copy(source, Chunk::output(to, channel.chunk(0)));
    }
}

/// Copies `source` into `chunk` of every output, its own rank's last so that no send waits for it.
fn copy_to_all(builder: &mut dyn Build, channel: ChannelPart, source: Chunk, chunk: u32) {
    for distance in 1..=channel.ranks {
        let rank = channel.after(source.rank, distance);
        builder.copy(source, Chunk::output(rank, chunk));
    }
}

/// For each item, adds up that chunk of all inputs, from rank 0 on, into its destination.
/// No two destinations may be on one rank.
pub fn sum_in_rank_order(
    builder: &mut dyn Build,
    channel: ChannelPart,
    sums: impl Iterator<Item = (u32, Chunk)> + Clone,
) {
    let term = |chunk, owner, from| match from {
        _ if from == owner => Chunk::input(owner, chunk),
        _ => Chunk::scratch(owner, channel.chunk(from)),
    };
    for (chunk, sum) in sums.clone() {
        for from in 0..channel.ranks {
            builder.copy(Chunk::input(from, chunk), term(chunk, sum.rank, from));
        }
    }
    builder.end_round();
    for (chunk, sum) in sums {
        // In place the destination holds the owner's term, so only rank 0 may start the sum there.
        let first = term(chunk, sum.rank, 0);
        let total = if sum.rank == 0 { sum } else { first };
        builder.copy(first, total);
        for from in 1..channel.ranks {
            builder.add(term(chunk, sum.rank, from), total, total);
        }
        builder.copy(total, sum);
    }
}
