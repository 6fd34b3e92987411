//! Builds a schedule from copies and sums of single chunks.

mod blocks;
mod lower;

use std::panic;

use self::blocks::Action;
use crate::ir::{
    Buffer, Collective, Location, Protocol, Rank, Refusal, Schedule, SizeRange, StepKind, limits,
};

/// One chunk on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub(crate) rank: u32,
    pub(crate) location: Location,
}

impl Chunk {
    /// A chunk of a rank's input.
    pub fn input(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Input, index)
    }

    /// A chunk of a rank's output.
    pub fn output(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Output, index)
    }

    /// A chunk of a rank's scratch, which is as large as it needs to be.
    pub fn scratch(rank: u32, index: u32) -> Self {
        Self::new(rank, Buffer::Scratch, index)
    }

    fn new(rank: u32, buffer: Buffer, index: u32) -> Self {
        let location = buffer.at(index);
        Self { rank, location }
    }
}

/// Builds a schedule from copies and sums of single chunks.
///
/// An algorithm is a sequence of *rounds*. A transfer reads its source when it is added and lands
/// when its round ends, so the ranks of a round all send before any of them waits. Work within one
/// rank takes effect at once. The builder assigns blocks and connections, fuses steps, and adds the
/// dependencies that keep this order. Any mistake is reported by [`Builder::build`].
///
/// ```
/// use oxccl_algorithms::{Builder, Chunk, Collective};
///
/// let mut builder = Builder::new(2);
/// for (rank, peer) in [(0, 1), (1, 0)] {
///     builder.add(Chunk::input(peer, 0), Chunk::input(rank, 0), Chunk::output(rank, 0));
/// }
/// let verified = builder.build("swap", Collective::AllReduce, 1)?;
/// assert!(verified.schedule().in_place && verified.schedule().out_of_place);
/// # Ok::<(), oxccl_algorithms::Refusal>(())
/// ```
#[derive(Clone, Debug)]
pub struct Builder {
    /// For each rank, what it does, in order.
    actions: Vec<Vec<Action>>,
    /// The receives of the current round, with their ranks.
    arrivals: Vec<(u32, Action)>,
    channel: u32,
    /// Where the program made it, and what it is.
    first_mistake: Option<(Option<&'static panic::Location<'static>>, String)>,
}

impl Builder {
    /// An empty algorithm for this many ranks.
    pub fn new(ranks: u32) -> Self {
        let (ranks, most) = (ranks as usize, limits::RANKS);
        let mistake = || {
            (
                None,
                format!("a schedule has 1 to {most} ranks, not {ranks}"),
            )
        };
        Self {
            first_mistake: (!(1..=most).contains(&ranks)).then(mistake),
            actions: vec![Vec::new(); ranks.min(most)],
            arrivals: Vec::new(),
            channel: 0,
        }
    }

    /// `dst = src`, within a rank or between two.
    #[track_caller]
    pub fn copy(&mut self, src: Chunk, dst: Chunk) {
        if !self.accepts(src, dst, dst) {
            return;
        }
        if src.rank != dst.rank {
            self.transfer(src, dst.rank, StepKind::Recv { dst: dst.location });
        } else if src != dst {
            let (rank, src, dst) = (dst.rank, src.location, dst.location);
            self.act(rank, StepKind::Copy { src, dst }, None);
        }
    }

    /// `dst = local + src`, where `local` is on the rank of `dst` and `src` is anywhere.
    #[track_caller]
    pub fn add(&mut self, src: Chunk, local: Chunk, dst: Chunk) {
        if !self.accepts(src, local, dst) {
            return;
        }
        if src.rank == dst.rank {
            // The copy must not overwrite a term.
            let (src, local) = if src == dst {
                (local, src)
            } else {
                (src, local)
            };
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
        self.channel = self.channel.saturating_add(1);
    }

    /// Gives the first mistake and forgets it, for a caller that reports each at once.
    #[doc(hidden)]
    pub fn take_mistake(&mut self) -> Option<Refusal> {
        let (_, mistake) = self.first_mistake.take()?;
        Some(Refusal::malformed(0, mistake))
    }

    /// Ends the round and lowers what was added, unless a call was a mistake.
    #[doc(hidden)]
    pub fn checked(
        mut self,
        name: &str,
        collective: Collective,
        chunks: u32,
    ) -> Result<Schedule, Refusal> {
        if let Some((caller, mistake)) = self.first_mistake.take() {
            let caller = caller.map_or(String::new(), |caller| format!("{caller}: "));
            return Err(Refusal::malformed(0, caller + &mistake));
        }
        if chunks > limits::CHUNKS {
            let text = format!("{chunks} chunks are above the limit of {}", limits::CHUNKS);
            return Err(Refusal::malformed(0, text));
        }
        self.end_channel();
        let mut schedule = self.finish(name.to_owned(), collective, chunks);
        let blocks = schedule.programs.iter().flat_map(|program| &program.blocks);
        let highest = blocks.map(|block| block.channel).max().unwrap_or(0);
        schedule.channels = highest.saturating_add(1);
        Ok(schedule)
    }

    /// The schedule of the channels that have ended, unverified and for both placements.
    pub(crate) fn finish(self, name: String, collective: Collective, chunks: u32) -> Schedule {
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

    /// Whether the chunks of one call can exist. If not, notes where the call is in its program.
    #[track_caller]
    fn accepts(&mut self, src: Chunk, local: Chunk, dst: Chunk) -> bool {
        let ranks = self.actions.len();
        let is_beyond =
            |chunk: &Chunk| chunk.rank as usize >= ranks || chunk.location.chunk >= limits::CHUNKS;
        let mistake = match [src, local, dst].into_iter().find(is_beyond) {
            Some(Chunk { rank, location }) => format!("rank {rank}'s {location} does not exist"),
            None if local.rank != dst.rank => format!(
                "the sum is made on rank {}, but its local term is on rank {}",
                dst.rank, local.rank
            ),
            None => return true,
        };
        let caller = panic::Location::caller();
        self.first_mistake.get_or_insert((Some(caller), mistake));
        false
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
