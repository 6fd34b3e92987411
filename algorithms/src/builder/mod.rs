//! Builds a schedule from copies and sums of single chunks.
//!
//! An algorithm is a sequence of *rounds*. A transfer reads its source when it is added and lands
//! when its round ends, so the ranks of a round all send before any of them waits. Work within one
//! rank takes effect at once. The builder assigns blocks, fuses steps, and adds the dependencies
//! that keep this order in both placements.

mod blocks;
mod lower;

use crate::{Buffer, Collective, Location, Protocol, Rank, Schedule, SizeRange, StepKind};

/// One chunk on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub rank: u32,
    location: Location,
}

impl Chunk {
    pub fn input(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Input, index)
    }

    pub fn output(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Output, index)
    }

    pub fn scratch(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Scratch, index)
    }

    fn new(rank: u32, buffer: Buffer, index: u32) -> Self {
        let location = buffer.at(index);
        Self { rank, location }
    }
}

/// An unfused step that has no block yet.
#[derive(Clone, Copy)]
struct Action {
    kind: StepKind,
    /// The other end, for a send or a receive.
    peer: Option<Rank>,
    channel: u32,
}

pub struct Builder {
    /// For each rank, what it does, in order.
    actions: Vec<Vec<Action>>,
    /// The receives of the current round, with their ranks.
    arrivals: Vec<(u32, Action)>,
    channel: u32,
}

impl Builder {
    pub fn new(ranks: u32) -> Self {
        Self {
            actions: vec![Vec::new(); ranks as usize],
            arrivals: Vec::new(),
            channel: 0,
        }
    }

    /// `dst = src`, within a rank or between two.
    pub fn copy(&mut self, src: Chunk, dst: Chunk) {
        if src.rank != dst.rank {
            self.transfer(src, dst.rank, StepKind::Recv { dst: dst.location });
        } else if src != dst {
            let (rank, src, dst) = (dst.rank, src.location, dst.location);
            self.act(rank, StepKind::Copy { src, dst }, None);
        }
    }

    /// `dst = local + src`, where `local` is on the rank of `dst` and `src` is anywhere.
    pub fn add(&mut self, src: Chunk, local: Chunk, dst: Chunk) {
        if src.rank == dst.rank {
            self.copy(local, dst);
            let (rank, src, dst) = (dst.rank, src.location, dst.location);
            self.act(rank, StepKind::Reduce { src, dst }, None);
        } else {
            let arrival = StepKind::RecvReduceCopy {
                src: local.location,
                dst: dst.location,
            };
            self.transfer(src, dst.rank, arrival);
        }
    }

    /// Lands the transfers added since the last round ended.
    pub fn end_round(&mut self) {
        for (rank, arrival) in self.arrivals.drain(..) {
            self.actions[rank as usize].push(arrival);
        }
    }

    /// Ends the round, and puts what follows on new connections and blocks.
    pub fn end_channel(&mut self) {
        self.end_round();
        self.channel += 1;
    }

    /// The schedule of the channels that have ended, with `chunks` in its larger buffer.
    pub fn finish(self, name: String, collective: Collective, chunks: u32) -> Schedule {
        let share = chunks / collective.shares(self.actions.len()) as u32;
        let programs = self.actions.into_iter().enumerate().map(|(rank, actions)| {
            let (input, output) = collective.in_place_starts(rank);
            lower::program(&actions, [input, output].map(|start| start as u32 * share))
        });
        Schedule {
            name,
            collective,
            protocol: Protocol::Simple,
            chunks,
            channels: self.channel,
            in_place: true,
            out_of_place: true,
            sizes: SizeRange::default(),
            programs: programs.collect(),
        }
    }

    fn transfer(&mut self, src: Chunk, receiver: u32, kind: StepKind) {
        let send = StepKind::Send { src: src.location };
        self.act(src.rank, send, Some(Rank(receiver)));
        let arrival = Action {
            kind,
            peer: Some(Rank(src.rank)),
            channel: self.channel,
        };
        self.arrivals.push((receiver, arrival));
    }

    fn act(&mut self, rank: u32, kind: StepKind, peer: Option<Rank>) {
        self.actions[rank as usize].push(Action {
            kind,
            peer,
            channel: self.channel,
        });
    }
}
