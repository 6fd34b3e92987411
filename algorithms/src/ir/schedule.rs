//! A schedule as its author wrote it. Nothing here is checked until it is verified.

use std::fmt;

use crate::ir::Collective;

/// A rank's index in its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank as an index into a list of ranks.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One algorithm for one collective and rank count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Free text.
    pub name: String,
    /// What the steps must compute.
    pub collective: Collective,
    /// The wire protocol its author chose.
    pub protocol: Protocol,
    /// Chunks in the larger of the input and the output.
    pub chunks: u32,
    /// Every block's channel is below this.
    pub channels: u32,
    /// The steps claim to be right when input and output overlap.
    pub in_place: bool,
    /// The steps claim to be right when input and output are apart.
    pub out_of_place: bool,
    /// The call sizes it asks to serve.
    pub sizes: SizeRange,
    /// What each rank does, in rank order.
    #[doc(hidden)]
    pub programs: Vec<Program>,
}

impl Schedule {
    /// How many ranks it is for.
    pub fn ranks(&self) -> usize {
        self.programs.len()
    }

    /// Chunks in one share.
    pub fn share_chunks(&self) -> u32 {
        self.chunks / self.collective.shares(self.ranks()).max(1) as u32
    }

    /// Chunks in each rank's input.
    pub fn input_chunks(&self) -> u32 {
        self.share_chunks() * self.collective.input_shares(self.ranks()) as u32
    }

    /// Chunks in each rank's output.
    pub fn output_chunks(&self) -> u32 {
        self.share_chunks() * self.collective.output_shares(self.ranks()) as u32
    }

    /// The sender, the receiver and the amount of each connection in use, in lengths of the larger buffer.
    pub fn traffic(&self) -> impl Iterator<Item = (u32, u32, f64)> {
        let chunks = f64::from(self.chunks);
        (self.sent_chunks()).map(move |(from, to, sent)| (from, to, sent as f64 / chunks))
    }

    /// The same in chunks.
    #[doc(hidden)]
    pub fn sent_chunks(&self) -> impl Iterator<Item = (u32, u32, u64)> {
        (0..).zip(&self.programs).flat_map(|(rank, program)| {
            program.blocks.iter().filter_map(move |block| {
                let sends = block.steps.iter().filter(|step| step.kind.sends());
                let chunks: u64 = sends.map(|step| u64::from(step.count)).sum();
                (block.send.filter(|_| chunks > 0)).map(|peer| (rank, peer.0, chunks))
            })
        })
    }

    /// The placements it claims to be right in, out-of-place first.
    pub fn placements(&self) -> impl Iterator<Item = Placement> {
        let apart = self.out_of_place.then_some(Placement::OutOfPlace);
        apart
            .into_iter()
            .chain(self.in_place.then_some(Placement::InPlace))
    }
}

/// Whether a call's input and output overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// The smaller buffer lies inside the larger, at [`Collective::in_place_starts`].
    InPlace,
    /// The buffers are apart.
    OutOfPlace,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InPlace => "in place",
            Self::OutOfPlace => "out of place",
        })
    }
}

/// The protocols that a schedule file can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// A flag inside every 8 bytes.
    Ll,
    /// A flag inside every 128 bytes.
    Ll128,
    /// Data, then a fence, then a flag.
    Simple,
}

impl Protocol {
    pub(crate) const ALL: [Self; 3] = [Self::Ll, Self::Ll128, Self::Simple];

    /// Its name in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ll => "LL",
            Self::Ll128 => "LL128",
            Self::Simple => "Simple",
        }
    }
}

/// Call sizes in bytes, both ends included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SizeRange {
    /// The smallest size.
    pub min: u64,
    /// The largest size, if there is one.
    pub max: Option<u64>,
}

impl SizeRange {
    /// Whether `bytes` is in the range.
    pub fn contains(self, bytes: u64) -> bool {
        self.min <= bytes && self.max.is_none_or(|max| bytes <= max)
    }
}

/// One rank's part of a schedule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// Chunks of scratch.
    pub scratch_chunks: u32,
    /// The blocks, which run concurrently, in order of id.
    pub blocks: Vec<Block>,
    /// The input and output chunk of each `<copy>` element that has not become a step.
    pub copies: Vec<[u32; 2]>,
}

impl Program {
    /// The steps of all blocks.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.blocks.iter().flat_map(|block| &block.steps)
    }

    /// Chunks of scratch up to the last one that a step names.
    pub(crate) fn scratch_used(&self) -> u32 {
        self.steps()
            .flat_map(|step| step.kind.operands().map(|at| (at, step.count)))
            .filter(|(at, _)| at.buffer == Buffer::Scratch)
            .map(|(at, count)| at.chunk.saturating_add(count))
            .max()
            .unwrap_or(0)
    }
}

/// Steps that run in order, with at most one peer in each direction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The peer it sends to.
    pub send: Option<Rank>,
    /// The peer it receives from.
    pub recv: Option<Rank>,
    /// Tells apart several connections between two ranks.
    pub channel: u32,
    /// The steps.
    pub steps: Vec<Step>,
    /// Its line in the source file, or 0.
    pub line: u32,
}

/// One operation on consecutive chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it does, and to which memory.
    pub kind: StepKind,
    /// How many chunks.
    pub count: u32,
    /// A step of the same rank that must finish first.
    pub dependency: Option<Dependency>,
    /// Whether finishing it ends other blocks' waits (`hasdep`).
    pub publishes: bool,
    /// Its line in the source file, or 0.
    pub line: u32,
}

impl Step {
    /// A step on one chunk, or a `nop`, that publishes nothing and has no line.
    pub(crate) fn new(kind: StepKind, dependency: Option<Dependency>) -> Self {
        Self {
            kind,
            count: u32::from(kind != StepKind::Nop),
            dependency,
            publishes: false,
            line: 0,
        }
    }
}

/// A step's effect. `in` is the next message received, and `out` the next one sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's formula explains its fields")]
pub enum StepKind {
    /// `out = src`
    Send { src: Location },
    /// `dst = in`
    Recv { dst: Location },
    /// `dst = out = in`
    RecvCopySend { dst: Location },
    /// `out = in + src`
    RecvReduceSend { src: Location },
    /// `dst = in + src`
    RecvReduceCopy { src: Location, dst: Location },
    /// `dst = out = in + src`
    RecvReduceCopySend { src: Location, dst: Location },
    /// `dst = src`
    Copy { src: Location, dst: Location },
    /// `dst = dst + src`
    Reduce { src: Location, dst: Location },
    /// Only waits.
    Nop,
}

impl StepKind {
    /// Its `type` in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Send { .. } => "s",
            Self::Recv { .. } => "r",
            Self::RecvCopySend { .. } => "rcs",
            Self::RecvReduceSend { .. } => "rrs",
            Self::RecvReduceCopy { .. } => "rrc",
            Self::RecvReduceCopySend { .. } => "rrcs",
            Self::Copy { .. } => "cpy",
            Self::Reduce { .. } => "re",
            Self::Nop => "nop",
        }
    }

    /// The `src` operand, if it has one.
    pub fn source(self) -> Option<Location> {
        match self {
            Self::Send { src }
            | Self::RecvReduceSend { src }
            | Self::RecvReduceCopy { src, .. }
            | Self::RecvReduceCopySend { src, .. }
            | Self::Copy { src, .. }
            | Self::Reduce { src, .. } => Some(src),
            Self::Recv { .. } | Self::RecvCopySend { .. } | Self::Nop => None,
        }
    }

    /// The `dst` operand, if it has one.
    pub fn destination(self) -> Option<Location> {
        match self {
            Self::Recv { dst }
            | Self::RecvCopySend { dst }
            | Self::RecvReduceCopy { dst, .. }
            | Self::RecvReduceCopySend { dst, .. }
            | Self::Copy { dst, .. }
            | Self::Reduce { dst, .. } => Some(dst),
            Self::Send { .. } | Self::RecvReduceSend { .. } | Self::Nop => None,
        }
    }

    pub(crate) fn operands(self) -> impl Iterator<Item = Location> {
        self.source().into_iter().chain(self.destination())
    }

    pub(crate) fn map_operands(mut self, mut change: impl FnMut(Location) -> Location) -> Self {
        match &mut self {
            Self::Send { src: only }
            | Self::RecvReduceSend { src: only }
            | Self::Recv { dst: only }
            | Self::RecvCopySend { dst: only } => *only = change(*only),
            Self::RecvReduceCopy { src, dst }
            | Self::RecvReduceCopySend { src, dst }
            | Self::Copy { src, dst }
            | Self::Reduce { src, dst } => (*src, *dst) = (change(*src), change(*dst)),
            Self::Nop => {}
        }
        self
    }

    /// Whether it sends a message.
    pub fn sends(self) -> bool {
        matches!(
            self,
            Self::Send { .. }
                | Self::RecvCopySend { .. }
                | Self::RecvReduceSend { .. }
                | Self::RecvReduceCopySend { .. }
        )
    }

    /// Whether it receives a message.
    pub fn receives(self) -> bool {
        !matches!(
            self,
            Self::Send { .. } | Self::Copy { .. } | Self::Reduce { .. } | Self::Nop
        )
    }
}

/// The first chunk of an operand, on the rank that runs the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Location {
    /// The buffer.
    pub buffer: Buffer,
    /// The chunk's index in it.
    pub chunk: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.buffer.name(), self.chunk)
    }
}

/// A rank's three buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Buffer {
    /// The call's send buffer.
    Input,
    /// The call's receive buffer.
    Output,
    /// Memory whose contents are undefined when a call starts.
    Scratch,
}

impl Buffer {
    pub(crate) const ALL: [Self; 3] = [Self::Input, Self::Output, Self::Scratch];

    /// Its letter in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "i",
            Self::Output => "o",
            Self::Scratch => "s",
        }
    }

    /// One of its chunks.
    pub fn at(self, chunk: u32) -> Location {
        Location {
            buffer: self,
            chunk,
        }
    }
}

/// A step of another block of the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    /// The block's id.
    pub block: u32,
    /// The step's position in it.
    pub step: u32,
}
