//! Binary trees, which reach every rank in a logarithmic number of hops. Ranks are counted from
//! the root, and a rank's height is the number of trailing zeros in that position. So odd positions
//! are leaves, and each subtree is a run of neighbouring ranks, which keeps most links inside a
//! machine. Reduce sums towards the root and broadcast copies away from it. All-reduce does both,
//! on two trees that carry half the data each. Their roots are one rank apart, which makes the
//! leaves of one the inner ranks of the other and evens out the traffic.

use super::Lane;
use crate::builder::{Builder, Chunk};

/// Trees in an all-reduce.
pub const TREES: u32 = 2;

pub fn all_reduce(builder: &mut Builder, lane: Lane) {
    for half in 0..TREES {
        if half > 0 {
            builder.end_channel();
        }
        let (root, chunk) = (lane.after(0, half), lane.chunk(half));
        let tree = Lane { root, ..lane };
        sum_upwards(builder, tree, chunk, Chunk::output);
        copy_downwards(builder, tree, chunk);
    }
}

pub fn reduce(builder: &mut Builder, lane: Lane) {
    let partial = |rank, chunk| match rank {
        _ if rank == lane.root => Chunk::output(rank, chunk),
        _ => Chunk::scratch(rank, chunk),
    };
    sum_upwards(builder, lane, lane.chunk(0), partial);
}

pub fn broadcast(builder: &mut Builder, lane: Lane) {
    let (root, chunk) = (lane.root, lane.chunk(0));
    builder.copy(Chunk::input(root, chunk), Chunk::output(root, chunk));
    copy_downwards(builder, lane, chunk);
}

/// Sums `chunk` of all inputs into the root's output, keeping each rank's sum in `partial`.
fn sum_upwards(builder: &mut Builder, lane: Lane, chunk: u32, partial: impl Fn(u32, u32) -> Chunk) {
    let mut sums: Vec<_> = (0..lane.ranks).map(|r| Chunk::input(r, chunk)).collect();
    for level in levels(lane) {
        for (child, parent) in level {
            let sum = partial(parent, chunk);
            builder.add(sums[child as usize], sums[parent as usize], sum);
            sums[parent as usize] = sum;
        }
        builder.end_round();
    }
    builder.copy(sums[lane.root as usize], Chunk::output(lane.root, chunk));
}

/// Copies `chunk` of the root's output into every other.
fn copy_downwards(builder: &mut Builder, lane: Lane, chunk: u32) {
    for level in levels(lane).rev() {
        for (child, parent) in level {
            builder.copy(Chunk::output(parent, chunk), Chunk::output(child, chunk));
        }
        builder.end_round();
    }
}

/// For each height from the leaves up, its ranks with their parents.
fn levels(lane: Lane) -> impl DoubleEndedIterator<Item = impl Iterator<Item = (u32, u32)>> {
    (0..lane.ranks.next_power_of_two().ilog2()).map(move |height| {
        let bit = 1 << height;
        (bit..lane.ranks).step_by(2 << height).map(move |child| {
            // The parent is whichever of `child + bit` and `child - bit` is one level higher,
            // or else the latter if there is no such rank.
            let above = (child - bit) | (2 * bit);
            let parent = if above < lane.ranks {
                above
            } else {
                child - bit
            };
            (lane.after(lane.root, child), lane.after(lane.root, parent))
        })
    })
}
