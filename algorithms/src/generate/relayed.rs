//! The hierarchical all-to-all, gather and scatter. A chunk for another rail of another node changes
//! rails within one of the two nodes, through a *relay*. It crosses the network once, as with all
//! pairs, but a rank has one network peer on each node, and a root has all of its node's devices.

use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_to_all(builder: &mut dyn Build, channel: ChannelPart) {
    let pairs = (0..channel.ranks).flat_map(|from| (0..channel.ranks).map(move |to| (from, to)));
    let transfer = |(from, to)| Transfer {
        source: Chunk::input(from, channel.chunk(to)),
        relay: relay(channel, from, to),
        target: Chunk::output(to, channel.chunk(from)),
    };
    make(builder, channel, pairs.map(transfer));
}

pub fn gather(builder: &mut dyn Build, channel: ChannelPart) {
    let transfer = |from| Transfer {
        source: Chunk::input(from, channel.chunk(0)),
        relay: relay(channel, channel.root, from),
        target: Chunk::output(channel.root, channel.chunk(from)),
    };
    make(builder, channel, (0..channel.ranks).map(transfer));
}

pub fn scatter(builder: &mut dyn Build, channel: ChannelPart) {
    let transfer = |to| Transfer {
        source: Chunk::input(channel.root, channel.chunk(to)),
        relay: relay(channel, channel.root, to),
        target: Chunk::output(to, channel.chunk(0)),
    };
    make(builder, channel, (0..channel.ranks).map(transfer));
}

struct Transfer {
    source: Chunk,
    relay: Option<u32>,
    target: Chunk,
}

/// The rank on the node of `near` and the rail of `far`, unless it is one of the two.
fn relay(channel: ChannelPart, near: u32, far: u32) -> Option<u32> {
    let nodes = channel.nodes;
    Some(nodes.at(nodes.home(near).0, nodes.home(far).1)).filter(|&it| it != near && it != far)
}

/// It is right in place too, because a rank sends all its inputs before any output arrives.
fn make(builder: &mut dyn Build, channel: ChannelPart, transfers: impl Iterator<Item = Transfer>) {
    // These rounds put one chunk of an all-to-all on each link.
    let nodes = channel.nodes;
    let mut to_relays = vec![Vec::new(); nodes.count()];
    let mut straight = Vec::new();
    let mut from_relays = vec![Vec::new(); nodes.most_ranks()];
    let mut held = vec![0; channel.ranks as usize];
    for Transfer {
        source,
        relay,
        target,
    } in transfers
    {
        let Some(relay) = relay else {
            straight.push((source, target));
            continue;
        };
        let stop = Chunk::scratch(relay, channel.chunk(held[relay as usize]));
        held[relay as usize] += 1;
        to_relays[nodes.home(target.rank).0].push((source, stop));
        from_relays[nodes.home(source.rank).1].push((stop, target));
    }
    for round in to_relays.into_iter().chain([straight]).chain(from_relays) {
        for (source, target) in round {
            builder.copy(source, target);
        }
        builder.end_round();
    }
}
