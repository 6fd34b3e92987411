//! The built-in algorithms. Each gives an ordinary schedule that is right in both placements.

mod allpairs;
mod build;
mod channel;
mod hierarchical;
mod nodes;
mod oneshot;
mod part;
mod relayed;
mod request;
mod ring;
mod span;
mod strides;
mod traffic;
mod tree;

use std::fmt;
use std::str::FromStr;

use build::{Build, FlowBuilder};
use channel::ChannelPart;
pub use nodes::Nodes;
pub use request::{Algorithm, GenerateError, Request};

use crate::ir::dataflow::Dataflow;
use crate::ir::{Builder, Collective, Schedule, limits};

/// A word that names no built-in algorithm.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not one of {names}", names = Algorithm::ALL.map(Algorithm::name).join(", "))]
pub struct UnknownAlgorithm(String);

/// Adds one channel's work to a builder.
type Generator = fn(&mut dyn Build, ChannelPart);

impl Algorithm {
    /// Every built-in algorithm.
    #[doc(hidden)]
    pub const ALL: [Self; 5] = [
        Self::Ring,
        Self::Tree,
        Self::AllPairs,
        Self::OneShot,
        Self::Hierarchical,
    ];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::AllPairs => "allpairs",
            Self::OneShot => "oneshot",
            Self::Hierarchical => "hierarchical",
        }
    }

    /// Whether it has a form for `collective`.
    pub fn serves(self, collective: Collective) -> bool {
        self.generator(collective).is_some()
    }

    /// Its schedule for `request` on one node, with as few chunks as the algorithm allows.
    pub fn generate(self, request: &Request) -> Result<Schedule, GenerateError> {
        self.chunks_per_channel(request, 1, 1)?;
        self.generate_on(request, &Nodes::consecutive(request.ranks, request.ranks)?)
    }

    /// Its schedule for ranks that lie on `nodes`.
    pub fn generate_on(self, request: &Request, nodes: &Nodes) -> Result<Schedule, GenerateError> {
        let (builder, chunks) = self.build(request, nodes, Builder::new)?;
        let collective = request.collective;
        Ok(builder.finish(format!("{self}_{collective}"), collective, chunks))
    }

    /// The data flow of [`Self::generate_on`]'s schedule, at a small part of the cost of making and verifying it.
    #[doc(hidden)]
    pub fn dataflow(self, request: &Request, nodes: &Nodes) -> Result<Dataflow, GenerateError> {
        let (builder, chunks) = self.build(request, nodes, FlowBuilder::new)?;
        Ok(builder.finish(request.collective, chunks))
    }

    /// Gives a `new` builder the work of all channels. Also returns the number of chunks.
    fn build<B: Build>(
        self,
        request: &Request,
        nodes: &Nodes,
        new: fn(u32) -> B,
    ) -> Result<(B, u32), GenerateError> {
        let (collective, ranks, channels) = (request.collective, request.ranks, request.channels);
        let generator =
            (self.generator(collective)).ok_or(GenerateError::Unserved(self, collective))?;
        let has_rails = match self {
            Self::OneShot => oneshot::sums_nodes_first(nodes),
            _ => nodes.have_two_levels(),
        };
        let rails = if has_rails { nodes.most_ranks() } else { 1 } as u32;
        let parts = self.chunks_per_channel(request, nodes.count(), rails)?;
        if nodes.ranks() != ranks {
            return Err(GenerateError::BadNodes);
        }
        let (root, nodes) = match collective.has_root() {
            true => (request.root.0, &nodes.rooted_at(request.root.0)),
            false => (0, nodes),
        };
        let mut builder = new(ranks);
        for channel in 0..channels {
            let channel = ChannelPart {
                nodes,
                ranks,
                root,
                channel,
                channels,
                parts,
            };
            generator(&mut builder, channel);
            builder.end_channel();
        }
        Ok((builder, parts * channels))
    }

    /// The chunks that one channel needs for so many `nodes` and `rails`. It also checks the numbers
    /// in `request`.
    fn chunks_per_channel(
        self,
        request: &Request,
        nodes: usize,
        rails: u32,
    ) -> Result<u32, GenerateError> {
        let &Request {
            collective,
            ranks,
            root,
            channels,
            one_tree,
        } = request;
        if ranks == 0 || channels == 0 {
            return Err(GenerateError::Empty);
        }
        if collective.has_root() && root.0 >= ranks {
            return Err(GenerateError::NoSuchRoot(root, ranks));
        }
        let parts = match (self, collective) {
            (Self::Ring | Self::AllPairs | Self::Hierarchical, Collective::AllReduce) => ranks,
            (_, Collective::AllReduce | Collective::Reduce) if one_tree => 1,
            (Self::Hierarchical, Collective::Reduce) if nodes == 1 => ranks,
            (Self::Tree, Collective::AllReduce) => tree::TREES * rails,
            (Self::Ring, Collective::Broadcast | Collective::Reduce) | (Self::OneShot, _) => rails,
            (Self::Tree | Self::Hierarchical, Collective::Broadcast | Collective::Reduce)
                if rails > 1 =>
            {
                tree::TREES * rails
            }
            _ => collective.shares(ranks as usize) as u32,
        };
        let work_per_rank = if self == Self::OneShot { ranks } else { parts };
        if ranks as usize > limits::RANKS
            || channels > limits::CHANNELS / (tree::TREES * rails)
            || u64::from(ranks) * u64::from(work_per_rank) * u64::from(channels) > limits::GENERATED
        {
            return Err(GenerateError::TooLarge(*request));
        }
        Ok(parts)
    }

    fn generator(self, collective: Collective) -> Option<Generator> {
        Some(match (self, collective) {
            (Self::Ring, Collective::AllReduce) => ring::all_reduce,
            (Self::Ring, Collective::AllGather) => ring::all_gather,
            (Self::Ring, Collective::ReduceScatter) => ring::reduce_scatter,
            (Self::Ring, Collective::Broadcast) => ring::broadcast,
            (Self::Ring, Collective::Reduce) => ring::reduce,
            (Self::Tree, Collective::AllReduce) => tree::all_reduce,
            (Self::Tree, Collective::Broadcast) => tree::broadcast,
            (Self::Tree, Collective::Reduce) => tree::reduce,
            (Self::AllPairs, Collective::AllReduce) => allpairs::all_reduce,
            (Self::AllPairs, Collective::AllGather) => allpairs::all_gather,
            (Self::AllPairs, Collective::ReduceScatter) => allpairs::reduce_scatter,
            (Self::AllPairs, Collective::AllToAll) => allpairs::all_to_all,
            (Self::AllPairs, Collective::Broadcast) => allpairs::broadcast,
            (Self::AllPairs, Collective::Reduce) => allpairs::reduce,
            (Self::AllPairs, Collective::Gather) => allpairs::gather,
            (Self::AllPairs, Collective::Scatter) => allpairs::scatter,
            (Self::OneShot, Collective::AllReduce) => oneshot::all_reduce,
            (Self::Hierarchical, Collective::AllReduce) => hierarchical::all_reduce,
            (Self::Hierarchical, Collective::AllGather) => hierarchical::all_gather,
            (Self::Hierarchical, Collective::ReduceScatter) => hierarchical::reduce_scatter,
            (Self::Hierarchical, Collective::Broadcast) => hierarchical::broadcast,
            (Self::Hierarchical, Collective::Reduce) => hierarchical::reduce,
            (Self::Hierarchical, Collective::AllToAll) => relayed::all_to_all,
            (Self::Hierarchical, Collective::Gather) => relayed::gather,
            (Self::Hierarchical, Collective::Scatter) => relayed::scatter,
            _ => return None,
        })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Accepts a name in any letter case.
impl FromStr for Algorithm {
    type Err = UnknownAlgorithm;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let mut all = Self::ALL.into_iter();
        all.find(|algorithm| algorithm.name().eq_ignore_ascii_case(word))
            .ok_or_else(|| UnknownAlgorithm(word.to_owned()))
    }
}
