//! One-shot all-reduce. Every rank sends its whole input to every other, and each makes the whole
//! sum for itself. No algorithm has fewer hops, and none here moves more data, so it suits small
//! messages. All ranks add in rank order, and so get the same bits.

use super::allpairs::sum_in_rank_order;
use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let chunk = channel.chunk(0);
    let sums = (0..channel.ranks).map(|rank| (chunk, Chunk::output(rank, chunk)));
    sum_in_rank_order(builder, channel, sums);
}
