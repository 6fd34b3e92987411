//! The ring. Each rank sends only to the next, node after node. A chunk either gathers
//! one term at each rank on its way to its owner, or starts at its owner and is left behind at
//! each rank. When every rank owns a chunk, all links are busy in every round and each rank sends
//! the least that the collective allows; the price is a hop for each rank. All-reduce is the first
//! trip followed by the second. Broadcast and reduce are one trip with the root as the only owner.

use std::ops::Range;

use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let chunk = |owner| channel.chunk(owner);
    let output = |rank, owner| Chunk::output(rank, chunk(owner));
    collect(builder, channel, 0..channel.ranks, chunk, chunk);
    distribute(builder, channel, 0..channel.ranks, |o| output(o, o), chunk);
}

pub fn reduce_scatter(builder: &mut dyn Build, channel: ChannelPart) {
    let input = |owner| channel.chunk(owner);
    collect(builder, channel, 0..channel.ranks, input, |_| {
        channel.chunk(0)
    });
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    // The root comes last in its node, so that the trip does not start there.
    let nodes = &channel.nodes.turned(0, 1);
    let (channel, chunk) = (ChannelPart { nodes, ..channel }, |_| channel.chunk(0));
    collect(
        builder,
        channel,
        channel.root..channel.root + 1,
        chunk,
        chunk,
    );
}

pub fn all_gather(builder: &mut dyn Build, channel: ChannelPart) {
    let input = |owner| Chunk::input(owner, channel.chunk(0));
    distribute(builder, channel, 0..channel.ranks, input, |o| {
        channel.chunk(o)
    });
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    let (root, chunk) = (channel.root..channel.root + 1, channel.chunk(0));
    distribute(
        builder,
        channel,
        root,
        |o| Chunk::input(o, chunk),
        |_| chunk,
    );
}

/// For each owner, sums one chunk of all inputs into one chunk of its output.
fn collect(
    builder: &mut dyn Build,
    channel: ChannelPart,
    owners: Range<u32>,
    input: impl Fn(u32) -> u32,
    output: impl Fn(u32) -> u32,
) {
    // Where an owner's sum is once it has `terms` terms. Each rank passes it on at once, so the
    // builder drops the scratch.
    let sum = |owner, terms| match channel.after(owner, terms) {
        rank if terms == 1 => Chunk::input(rank, input(owner)),
        rank if rank == owner => Chunk::output(rank, output(owner)),
        rank => Chunk::scratch(rank, channel.chunk(0)),
    };
    if channel.ranks == 1 {
        builder.copy(sum(0, 1), Chunk::output(0, output(0)));
    }
    for terms in 1..channel.ranks {
        for owner in owners.clone() {
            let next = sum(owner, terms + 1);
            let term = Chunk::input(next.rank, input(owner));
            builder.add(sum(owner, terms), term, next);
        }
        builder.end_round();
    }
}

/// For each owner, copies its chunk `source` into one chunk of every output.
fn distribute(
    builder: &mut dyn Build,
    channel: ChannelPart,
    owners: Range<u32>,
    source: impl Fn(u32) -> Chunk,
    output: impl Fn(u32) -> u32,
) {
    let stop = |owner, hops| Chunk::output(channel.after(owner, hops), output(owner));
    for owner in owners.clone() {
        builder.copy(source(owner), stop(owner, 0));
    }
    for hops in 1..channel.ranks {
        for owner in owners.clone() {
            builder.copy(stop(owner, hops - 1), stop(owner, hops));
        }
        builder.end_round();
    }
}
