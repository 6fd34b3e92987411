//! What a generator knows of the channel that it builds.

use super::Build;
use super::nodes::Nodes;

/// One channel's part of a request.
#[derive(Clone, Copy)]
pub struct ChannelPart<'a> {
    /// The nodes, which begin at the root, if there is one.
    pub nodes: &'a Nodes,
    pub ranks: u32,
    pub root: u32,
    pub channel: u32,
    pub channels: u32,
    /// The chunks that one channel has of the larger buffer.
    pub parts: u32,
}

impl ChannelPart<'_> {
    /// This channel's chunk in part `part` of a buffer, where every part has one for each channel.
    pub fn chunk(self, part: u32) -> u32 {
        part * self.channels + self.channel
    }

    /// Has `work` add each part, on connections of its own.
    pub fn each_part(self, builder: &mut dyn Build, work: impl Fn(&mut dyn Build, u32)) {
        for part in 0..self.parts {
            if part > 0 {
                builder.end_channel();
            }
            work(builder, part);
        }
    }

    /// The rank that is `distance` places after `rank`, counting round the ring.
    pub fn after(self, rank: u32, distance: u32) -> u32 {
        self.nodes.after(rank, distance)
    }
}
