//! A plan with its indirect ids resolved. Every rank, chunk and counter that it names exists.

use std::fmt;

use crate::ir::{Finding, Location, Rank, Schedule};

pub struct Plan {
    /// Its name, collective, placement, sizes and chunks. The programs hold only `scratch_chunks`.
    pub header: Schedule,
    /// The bytes that each chunk is a multiple of.
    pub alignment: u64,
    /// The halves of scratch, which calls use in turn: 1 or 2.
    pub halves: u32,
    pub reuses_resources: bool,
    /// The threads of each block.
    pub threads: usize,
    /// The operations of each block, by rank and then by id.
    pub blocks: Vec<Block>,
    pub counters: Vec<Counter>,
}

impl Plan {
    /// Every operation, those inside pipelines too.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        let outer = self.blocks.iter().flat_map(|block| &block.ops);
        outer.flat_map(|op| [op].into_iter().chain(op.inner()))
    }

    pub fn operands(&self) -> impl Iterator<Item = (&Op, &Flow, &Operand)> {
        let flows = (self.ops()).flat_map(|op| op.flows().iter().map(move |flow| (op, flow)));
        flows.flat_map(|(op, flow)| {
            let operands = flow.sources.iter().chain(&flow.destinations);
            operands.map(move |operand| (op, flow, operand))
        })
    }
}

pub struct Block {
    pub rank: Rank,
    pub ops: Vec<Op>,
    /// The length of its longest list of channels or remote buffers.
    pub longest_table: usize,
}

pub struct Op {
    pub name: OpName,
    pub kind: Kind,
}

impl Op {
    pub fn inner(&self) -> &[Op] {
        match &self.kind {
            Kind::Pipeline(_, ops) => ops,
            _ => &[],
        }
    }

    /// The channels or semaphores that each take a thread of their own.
    pub fn threads(&self) -> usize {
        match &self.kind {
            Kind::Signal { counters, .. } | Kind::Wait { counters, .. } | Kind::Flush(counters) => {
                counters.len()
            }
            _ => self.flows().iter().filter(|it| it.port.is_some()).count(),
        }
    }

    pub fn flows(&self) -> &[Flow] {
        match &self.kind {
            Kind::Data(flows) => flows,
            _ => &[],
        }
    }
}

/// Where an operation stands in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpName {
    pub rank: Rank,
    pub block: u32,
    pub index: u32,
    /// Its index within the pipeline at `index`.
    pub inner: Option<u32>,
    pub word: &'static str,
    pub line: u32,
}

impl OpName {
    pub fn finding(&self, text: impl fmt::Display) -> Finding {
        Finding::new(self.line, format!("{self} {text}"))
    }
}

/// The alternate form adds the line.
impl fmt::Display for OpName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "GPU {} block {} op {}",
            self.rank, self.block, self.index
        )?;
        if let Some(inner) = self.inner {
            write!(f, ".{inner}")?;
        }
        match f.alternate() {
            true => write!(f, " ({}, line {})", self.word, self.line),
            false => write!(f, " ({})", self.word),
        }
    }
}

/// Thread k of the block serves the k-th counter of a list, and the k-th flow through a port.
pub enum Kind {
    Join,
    Barrier {
        id: u32,
        blocks: u32,
    },
    Signal {
        counters: Vec<CounterId>,
        is_fenced: bool,
    },
    Wait {
        counters: Vec<CounterId>,
        is_fenced: bool,
    },
    Flush(Vec<CounterId>),
    Data(Vec<Flow>),
    Pipeline(Pipeline, Vec<Op>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pipeline {
    /// The bytes of each operand that one round covers.
    pub unit: u64,
    pub chunks: u32,
}

impl Pipeline {
    pub fn rounds(self, chunk_bytes: u64) -> u64 {
        (u64::from(self.chunks) * chunk_bytes).div_ceil(self.unit)
    }
}

/// Adds up its sources in their order, and stores the sum to each destination.
pub struct Flow {
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    pub extent: Extent,
    /// Set if the proxy does it, and not the block's threads.
    pub port: Option<Port>,
}

/// How much of each operand a flow covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub chunks: u32,
    /// The block's slice of the chunks, and the number of blocks in its group.
    pub slice: u32,
    pub slices: u32,
    /// Operations on packets cover the same bytes in each round of a pipeline.
    pub has_packets: bool,
}

#[derive(Clone, Copy)]
pub struct Port {
    /// A port channel goes by the counter that it signals.
    pub channel: CounterId,
    pub signals: bool,
    pub flushes: bool,
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub rank: Rank,
    pub first: Location,
    pub is_packed: bool,
    /// Whether it is in the first half of double scratch in every call.
    pub ignores_half: bool,
    pub is_multicast: bool,
}

/// An index into [`Plan::counters`].
pub type CounterId = usize;

/// A semaphore, or one direction of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counter {
    /// `None` for a semaphore.
    pub channel: Option<ChannelType>,
    pub from: Rank,
    pub to: Rank,
    /// The semaphore's id, or which of the channels between the two ranks it is.
    pub number: u32,
    pub initial: u32,
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            from, to, number, ..
        } = self;
        match self.channel.map(ChannelType::name) {
            Some(kind) => write!(f, "{kind} channel {number} from GPU {from} to GPU {to}"),
            None => write!(f, "semaphore {number} of GPU {to}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChannelType {
    Memory,
    Port,
    Switch,
}

impl ChannelType {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Port, Self::Switch];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Port => "port",
            Self::Switch => "switch",
        }
    }
}
