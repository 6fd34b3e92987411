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
        rooted(channel, part, [Shape::Tree; 2]).reduce(builder, channel, channel.chunk(part));
    });
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    channel.each_part(builder, |builder, part| {
        rooted(channel, part, [Shape::Tree; 2]).broadcast(builder, channel.chunk(part));
    });
}

/// The span of one part of a rooted collective: with a shape `within` each node and one `between` them.
///
/// The root hands the part to its node's rank on that rail, which serves the rest of the node. What
/// is on the root's own rail takes a tree there. So no rank sends more than the whole buffer.
pub fn rooted(channel: ChannelPart, part: u32, [within, between]: [Shape; 2]) -> Span {
    let (nodes, root) = (channel.nodes, channel.root);
    let place = (part / TREES) as usize;
    let mut own_node = nodes.round_node(0, place);
    let span = if own_node[0] == root {
        Span::new(root).then(Shape::Tree, [own_node])
    } else {
        own_node.retain(|&rank| rank != root);
        (Span::new(root).then(Shape::Chain, [vec![root, own_node[0]]])).then(within, [own_node])
    };
    let mut rail = nodes.along_rail(0, place);
    // The nodes that pass on one part of a rail are the last to get the other.
    match (part % TREES, between) {
        (0, _) => {}
        (_, Shape::Chain) => rail[1..].reverse(),
        _ => rail[1..].rotate_left(1),
    }
    let others = (1..nodes.count()).map(|node| nodes.round_node(node, place));
    span.then(between, [rail]).then(within, others)
}
