//! Binary trees, which reach every rank in a logarithmic number of hops. Each node has a tree of its
//! ranks, and their roots form a tree of the nodes. Reduce sums towards the root and broadcast
//! copies away from it. All-reduce does both, on two trees that carry half the data each. Their
//! roots are one node and one rank apart, which makes the leaves of one the inner ranks of the other
//! and evens out the traffic. On two levels, every collective has two trees for each rail. Trees sum
//! in different orders, so a request can ask for just one.

use super::span::{Shape, Span};
use super::{Build, ChannelPart};

/// The most trees on a rail.
pub const TREES: u32 = 2;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let nodes = channel.nodes;
    channel.each_part(builder, |builder, part| {
        let (first, rail) = ((part % TREES) as usize, (part / TREES) as usize);
        let place = rail + first;
        let within = (0..nodes.count()).map(|node| nodes.round_node(node, place));
        Span::new(nodes.at(first, place))
            .then(Shape::Tree, [nodes.along_rail(first, place)])
            .then(Shape::Tree, within)
            .all_reduce(builder, channel, channel.chunk(part));
    });
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    channel.each_part(builder, |builder, part| {
        rooted(channel, part, Shape::Tree).reduce(builder, channel, channel.chunk(part));
    });
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    channel.each_part(builder, |builder, part| {
        rooted(channel, part, Shape::Tree).broadcast(builder, channel.chunk(part));
    });
}

/// The span of one part of a rooted collective: a tree of the nodes, and a shape `within` each.
pub fn rooted(channel: ChannelPart, part: u32, within: Shape) -> Span {
    let (nodes, place) = (channel.nodes, (part / TREES) as usize);
    let mut rail = nodes.along_rail(0, place);
    // The nodes that pass on one part of a rail are the last to get the other.
    if !part.is_multiple_of(TREES) {
        rail[1..].rotate_left(1);
    }
    let others = (1..nodes.count()).map(|node| nodes.round_node(node, place));
    (on_roots_node(channel, part, within).then(Shape::Tree, [rail])).then(within, others)
}

/// The span of the root's node, for a part that leaves it from its rail's place.
///
/// The root hands the part to the rank there, which serves the rest of the node. What is on the
/// root's own rail takes a tree. So no rank sends more than the whole buffer.
pub fn on_roots_node(channel: ChannelPart, part: u32, within: Shape) -> Span {
    let (root, nodes) = (channel.root, channel.nodes);
    let mut ranks = nodes.round_node(0, (part / TREES) as usize);
    if ranks[0] == root {
        // Trees with the same links would put four parts into one FIFO, and so shorten all slices.
        // But on two nodes a rail's parts take one route, and the compiler merges them.
        if !part.is_multiple_of(TREES) && nodes.count() > 2 && ranks.len() > 1 {
            ranks[1..].rotate_left(1);
        }
        return Span::new(root).then(Shape::Tree, [ranks]);
    }
    ranks.retain(|&rank| rank != root);
    (Span::new(root).then(Shape::Chain, [vec![root, ranks[0]]])).then(within, [ranks])
}
