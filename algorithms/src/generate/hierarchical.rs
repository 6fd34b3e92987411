//! Two levels: within each node, and between nodes. Every chunk has an owner, and on each other
//! node a *delegate*. Terms are summed at the delegates, whose sums go to the owner. A result goes
//! from its owner to the delegates, who hand it to their nodes. So a chunk crosses the network once
//! for each node, as in a ring, but in two hops, and all ranks of a node send at once, each through
//! its own network device. If nodes are equal, a rank talks only to those in its own place on other
//! nodes. If not, the ranks of a small node stand in for more owners.

use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let result = |owner| Chunk::output(owner, channel.chunk(owner));
    collect(builder, channel, result);
    spread(builder, channel, result);
}

pub fn reduce_scatter(builder: &mut dyn Build, channel: ChannelPart) {
    collect(builder, channel, |owner| {
        Chunk::output(owner, channel.chunk(0))
    });
}

pub fn all_gather(builder: &mut dyn Build, channel: ChannelPart) {
    spread(builder, channel, |owner| {
        Chunk::input(owner, channel.chunk(0))
    });
}

/// Each node's ranks, and the one of them that stands in for `owner`, or is it.
fn delegates<'a>(channel: ChannelPart<'a>, owner: u32) -> impl Iterator<Item = (&'a [u32], u32)> {
    channel.nodes.members().iter().map(move |ranks| {
        let delegate = match ranks.contains(&owner) {
            true => owner,
            false => ranks[channel.nodes.place(owner) % ranks.len()],
        };
        (&ranks[..], delegate)
    })
}

/// Sums each owner's chunk of all inputs into its `result`.
fn collect(builder: &mut dyn Build, channel: ChannelPart, result: impl Fn(u32) -> Chunk) {
    let term = |rank, owner| Chunk::input(rank, channel.chunk(owner));
    let partial = |rank, owner| Chunk::scratch(rank, channel.chunk(owner));
    // A round for each node's owners puts one chunk on each link.
    for owners in channel.nodes.members() {
        for &owner in owners {
            for (ranks, delegate) in delegates(channel, owner) {
                let sum = partial(delegate, owner);
                builder.copy(term(delegate, owner), sum);
                for &rank in ranks.iter().filter(|&&rank| rank != delegate) {
                    builder.add(term(rank, owner), sum, sum);
                }
            }
        }
        builder.end_round();
    }
    for owner in 0..channel.ranks {
        let sum = partial(owner, owner);
        for (_, delegate) in delegates(channel, owner).filter(|&(_, each)| each != owner) {
            builder.add(partial(delegate, owner), sum, sum);
        }
    }
    builder.end_round();
    for owner in 0..channel.ranks {
        builder.copy(partial(owner, owner), result(owner));
    }
}

/// Copies each owner's `source` into its chunk of every output.
fn spread(builder: &mut dyn Build, channel: ChannelPart, source: impl Fn(u32) -> Chunk) {
    let output = |rank, owner| Chunk::output(rank, channel.chunk(owner));
    for owner in 0..channel.ranks {
        for (_, delegate) in delegates(channel, owner) {
            builder.copy(source(owner), output(delegate, owner));
        }
    }
    builder.end_round();
    for owners in channel.nodes.members() {
        for &owner in owners {
            for (ranks, delegate) in delegates(channel, owner) {
                for &rank in ranks {
                    builder.copy(output(delegate, owner), output(rank, owner));
                }
            }
        }
        builder.end_round();
    }
}
