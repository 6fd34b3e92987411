//! All pairs within each node, and between the ranks of each rail. Every chunk has an owner, and on
//! each other node a *delegate* on the owner's rail. Terms are summed at the delegates, whose sums go
//! to the owner. A result goes from its owner to the delegates, who hand it to their nodes. So a
//! chunk crosses the network once for each node, as in a ring, but in two hops, and all ranks of a
//! node send at once, each through its own network device. The ranks of a small node stand in for
//! more owners. Broadcast and reduce cross the nodes by the rails' [`strides`], or else by two trees.
//! On one node, a reduce's owners hand their sums to the root, so that all ranks share the adding.

use super::span::{Shape, Span};
use super::{Build, ChannelPart, strides, tree};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    sum_within_nodes(builder, channel);
    if channel.nodes.count() == 2 {
        swap_sums(builder, channel);
    } else {
        let result = |owner| output(channel, owner, owner);
        sum_at_owners(builder, channel, result);
        copy_to_delegates(builder, channel, result);
    }
    copy_within_nodes(builder, channel);
}

pub fn reduce_scatter(builder: &mut dyn Build, channel: ChannelPart) {
    let result = |owner| Chunk::output(owner, channel.chunk(0));
    sum_within_nodes(builder, channel);
    sum_at_owners(builder, channel, result);
}

pub fn all_gather(builder: &mut dyn Build, channel: ChannelPart) {
    let source = |owner| Chunk::input(owner, channel.chunk(0));
    copy_to_delegates(builder, channel, source);
    copy_within_nodes(builder, channel);
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    let spans = rooted(channel);
    channel.each_part(builder, |builder, part| {
        spans[part as usize].broadcast(builder, channel.chunk(part));
    });
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    if channel.nodes.count() == 1 && channel.parts > 1 {
        sum_within_nodes(builder, channel);
        let at_root = |owner| output(channel, channel.root, owner);
        return sum_at_owners(builder, channel, at_root);
    }
    let spans = rooted(channel);
    channel.each_part(builder, |builder, part| {
        spans[part as usize].reduce(builder, channel, channel.chunk(part));
    });
}

/// The span of each part of a rooted collective.
fn rooted(channel: ChannelPart) -> Vec<Span> {
    let (nodes, parts) = (channel.nodes, channel.parts as usize);
    if parts == 1 || nodes.count() > strides::MOST_NODES {
        let tree = |part| tree::rooted(channel, part, Shape::Star);
        return (0..channel.parts).map(tree).collect();
    }
    let routes = strides::Routes::new(nodes.count(), parts);
    let span = |part| {
        let start = tree::on_roots_node(channel, part as u32, Shape::Star);
        (0..routes.rounds).fold(start, |span, round| {
            let own = || routes.crossings(part, round);
            let ends = own().map(|it| [it.from, it.to].map(|node| nodes.at(node, it.rail)).into());
            let reached = own().map(|it| nodes.round_node(it.to, it.rail));
            (span.then(Shape::Chain, ends)).then(routes.shape(part, round), reached)
        })
    };
    (0..parts).map(span).collect()
}

fn output(channel: ChannelPart, rank: u32, owner: u32) -> Chunk {
    Chunk::output(rank, channel.chunk(owner))
}

/// Where a delegate keeps its node's sum for `owner`.
fn partial(channel: ChannelPart, delegate: u32, owner: u32) -> Chunk {
    Chunk::scratch(delegate, channel.chunk(owner))
}

/// The owner, and then its delegates.
fn delegates(channel: ChannelPart, owner: u32) -> Vec<u32> {
    let (node, place) = channel.nodes.home(owner);
    channel.nodes.along_rail(node, place)
}

/// Calls `work` with each owner, and each node's ranks from its delegate on. A round for each node's
/// owners puts one chunk on each link.
fn within_nodes(
    builder: &mut dyn Build,
    channel: ChannelPart,
    work: impl Fn(&mut dyn Build, u32, &[u32]),
) {
    let nodes = channel.nodes;
    for owners in nodes.members() {
        for (place, &owner) in owners.iter().enumerate() {
            for node in 0..nodes.count() {
                work(builder, owner, &nodes.round_node(node, place));
            }
        }
        builder.end_round();
    }
}

fn sum_within_nodes(builder: &mut dyn Build, channel: ChannelPart) {
    within_nodes(builder, channel, |builder, owner, ranks| {
        let term = |rank| Chunk::input(rank, channel.chunk(owner));
        let sum = partial(channel, ranks[0], owner);
        builder.copy(term(ranks[0]), sum);
        for &rank in &ranks[1..] {
            builder.add(term(rank), sum, sum);
        }
    });
}

fn sum_at_owners(builder: &mut dyn Build, channel: ChannelPart, result: impl Fn(u32) -> Chunk) {
    for owner in 0..channel.ranks {
        let sum = partial(channel, owner, owner);
        for &delegate in &delegates(channel, owner)[1..] {
            builder.add(partial(channel, delegate, owner), sum, sum);
        }
    }
    builder.end_round();
    for owner in 0..channel.ranks {
        builder.copy(partial(channel, owner, owner), result(owner));
    }
}

/// Two nodes swap their sums, which sends as much as a trip to the owner and back, in one hop. Both
/// add the first node's sum first, and so get the same bits.
fn swap_sums(builder: &mut dyn Build, channel: ChannelPart) {
    let nodes = channel.nodes;
    let pair = |owner| [0, 1].map(|node| nodes.at(node, nodes.home(owner).1));
    let arrived = |rank, owner| partial(channel, rank, channel.ranks + owner);
    for owners in nodes.members() {
        for &owner in owners {
            let [first, second] = pair(owner);
            builder.copy(partial(channel, first, owner), arrived(second, owner));
            builder.copy(partial(channel, second, owner), arrived(first, owner));
        }
        builder.end_round();
    }
    for owner in 0..channel.ranks {
        let [first, second] = pair(owner);
        let (own, result) = (
            |rank| partial(channel, rank, owner),
            |rank| output(channel, rank, owner),
        );
        builder.add(arrived(first, owner), own(first), result(first));
        builder.add(own(second), arrived(second, owner), result(second));
    }
}

fn copy_to_delegates(builder: &mut dyn Build, channel: ChannelPart, source: impl Fn(u32) -> Chunk) {
    for owner in 0..channel.ranks {
        for delegate in delegates(channel, owner) {
            builder.copy(source(owner), output(channel, delegate, owner));
        }
    }
    builder.end_round();
}

fn copy_within_nodes(builder: &mut dyn Build, channel: ChannelPart) {
    within_nodes(builder, channel, |builder, owner, ranks| {
        for &rank in &ranks[1..] {
            builder.copy(
                output(channel, ranks[0], owner),
                output(channel, rank, owner),
            );
        }
    });
}
