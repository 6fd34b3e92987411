//! One-shot all-reduce. Every rank sends its whole input to every other, and each makes the whole
//! sum for itself. No algorithm has fewer hops, and none here moves more data, so it suits small
//! messages. All ranks add in rank order, and so get the same bits.
//!
//! From three nodes of several ranks on, the nodes do that with their sums, a part on each rail. That
//! still crosses the network only once, and a rank has one peer on each other node.

use super::allpairs::sum_in_rank_order;
use super::{Build, ChannelPart, Nodes};
use crate::ir::Chunk;

/// Two nodes that swap their sums are the hierarchical algorithm.
pub fn sums_nodes_first(nodes: &Nodes) -> bool {
    nodes.have_two_levels() && nodes.count() > 2
}

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    if sums_nodes_first(channel.nodes) {
        return channel.each_part(builder, |builder, part| on_rail(builder, channel, part));
    }
    let chunk = channel.chunk(0);
    let sums = (0..channel.ranks).map(|rank| (chunk, Chunk::output(rank, chunk)));
    sum_in_rank_order(builder, channel, sums);
}

fn on_rail(builder: &mut dyn Build, channel: ChannelPart, part: u32) {
    let (nodes, chunk) = (channel.nodes, channel.chunk(part));
    let from_rail = |node| nodes.round_node(node, part as usize);
    let all = Vec::from_iter((0..nodes.count()).map(from_rail));
    // Where the rail's rank among `ranks` keeps the sum of `node`.
    let sum_of = |node: usize, ranks: &[u32]| {
        Chunk::scratch(ranks[0], channel.chunk(node as u32 * channel.parts + part))
    };
    for (node, ranks) in all.iter().enumerate() {
        let sum = sum_of(node, ranks);
        builder.copy(Chunk::input(ranks[0], chunk), sum);
        for &rank in &ranks[1..] {
            builder.add(Chunk::input(rank, chunk), sum, sum);
        }
    }
    builder.end_round();
    for (node, ranks) in all.iter().enumerate() {
        for others in &all {
            builder.copy(sum_of(node, ranks), sum_of(node, others));
        }
    }
    builder.end_round();
    for ranks in &all {
        let result = Chunk::output(ranks[0], chunk);
        builder.copy(sum_of(0, ranks), result);
        for node in 1..all.len() {
            builder.add(sum_of(node, ranks), result, result);
        }
        for &rank in &ranks[1..] {
            builder.copy(result, Chunk::output(rank, chunk));
        }
    }
}
