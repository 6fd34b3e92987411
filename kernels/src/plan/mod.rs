//! From a verified schedule to the tasks that each rank runs.
//!
//! A *chunk* is the schedule's unit of data, and a *slice* is a stretch of the same bytes of every
//! chunk. Slices are independent, so a *block* takes whole slices and runs all of its rank's work
//! on them: blocks of one rank never wait for each other.
//!
//! A *task* reads some sources, reduces them, and stores the result to some sinks. Its *depth* is
//! the longest chain of transfers before it. A block works in *ticks*: in tick t, each task of
//! depth d handles the block's slice t - d, so that all hops of a ring or tree are busy at once. A
//! tick waits only for earlier ticks of peers, which rules out deadlock. A staged transfer passes
//! through a *cell* of a FIFO. A *frame* is the cells of one slice, and a FIFO holds a few frames.

mod cut;
mod describe;
mod driver;
pub(crate) mod epilogue;
mod graph;
mod local;
pub(crate) mod neighbour;
mod numerics;
mod origins;
mod passes;
pub(crate) mod round_steps;
pub(crate) mod rounds;
mod shape;
mod summary;
mod symmetry;
pub(crate) mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use oxccl_algorithms::dataflow::ValueId;
use oxccl_algorithms::tools::handled;
use oxccl_algorithms::{Rank, Verified};

pub(crate) use cut::cache_bytes;
pub use cut::{Cut, Extent};
pub use epilogue::{Epilogue, Rows, Unfused};
pub use local::MAX_MEMBERS;
pub use numerics::{Agreement, Numerics, OutputChunk, numerics};
pub use origins::SourceStep;
use origins::{Origins, origins};
use passes::classes::leaders;
use passes::form::Form;
use passes::in_place::Safety;
pub use passes::network::IsRemote;
pub(crate) use shape::{MAX_OPERANDS, Shape, Term};
pub use summary::PlanSummary;
use table::Table;

use crate::types::{DataType, Operator, Protocol};

/// What every rank does for one schedule, at any size, type and placement.
#[derive(Debug)]
pub struct Plan {
    pub(crate) summary: PlanSummary,
    pub(crate) shapes: Vec<Shape>,
    pub(crate) reduces: bool,
    /// Whether an average scales its inputs before it moves them, as MSCCL does. A literal plan does,
    /// and a custom one, in which an input can reach an output without a sum.
    pub(crate) scales_first: bool,
    pub(crate) staged: Form,
    direct: Option<Form>,
    /// In a plan for one rank, the ranks that its tables number. Otherwise the numbers are the ranks.
    pub(crate) members: Option<Vec<Rank>>,
    /// The steps behind the tasks of the staged form and the direct one, if calls are traced.
    pub(crate) traced: Option<[Origins; 2]>,
}

impl Plan {
    /// What cuts and predictions need of the plan.
    pub fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    /// The first architecture that can run the plan with `operator`, as in `sm_89`.
    pub fn oldest_architecture(&self, operator: Operator) -> u32 {
        match self.reduces {
            true => operator.data_type.oldest_architecture(),
            false => DataType::U8.oldest_architecture(),
        }
    }

    /// What the plan does for a call with `operator`, if it reduces.
    pub(crate) fn operator(&self, operator: Operator) -> Option<Operator> {
        (self.reduces).then(|| operator.scaling_first(self.scales_first))
    }

    /// The values that tasks store, and so round to the element type. Merged chunks are left out.
    pub fn stored_values(&self) -> impl Iterator<Item = ValueId> {
        let tables = self.staged.tables.iter();
        tables.flat_map(|table| table.results.iter().flatten().copied())
    }

    pub(crate) fn form(&self, protocol: Protocol) -> &Form {
        let direct = self
            .direct
            .as_ref()
            .filter(|_| protocol == Protocol::Direct);
        direct.unwrap_or(&self.staged)
    }

    /// The number that the tables have for `rank`.
    pub(crate) fn member(&self, rank: usize) -> usize {
        let members = self.members.as_ref();
        members.map_or(rank, |all| all.partition_point(|it| it.index() < rank))
    }

    /// The rank that the tables know as `member`.
    pub(crate) fn rank_of(&self, member: usize) -> usize {
        (self.members.as_ref()).map_or(member, |all| all[member].index())
    }

    pub(crate) fn table(&self, protocol: Protocol, rank: usize) -> &Table {
        &self.form(protocol).tables[self.member(rank)]
    }

    /// The ranks whose links `rank` uses when it stages.
    pub fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        // Data goes one way and credits the other, so the two ends listen to each other.
        let table = self.table(Protocol::Simple, rank);
        let local = (table.neighbours.iter().enumerate())
            .filter_map(|(peer, neighbour)| (neighbour.needs_progress != 0).then_some(peer));
        let members = local.chain(table.remotes.iter().map(|remote| remote.peer));
        members.map(|member| self.rank_of(member))
    }

    /// Makes its calls record events, which name no steps.
    pub fn trace_tasks(&mut self) {
        self.traced = Some(Default::default());
    }

    /// Makes its calls record events. It must be the plan of all ranks for `verified`.
    pub fn trace(&mut self, verified: &Verified) {
        let (handled, leaders) = (
            handled(verified),
            leaders(verified.dataflow(), &self.summary.classes),
        );
        let of = |protocol| origins(self.form(protocol), verified, &handled, &leaders);
        self.traced = Some([Protocol::Simple, Protocol::Direct].map(of));
    }

    /// The steps behind one of `rank`'s tasks, in a traced plan. Copies that the compiler adds have none.
    pub fn steps_of(&self, protocol: Protocol, rank: usize, task: u32) -> Vec<SourceStep> {
        let form = usize::from(protocol == Protocol::Direct);
        let steps = (self.traced.iter()).flat_map(|both| both[form].get(&(rank, task as usize)));
        steps.flatten().copied().collect()
    }

    /// Whether a rank that calls in place can run [`Protocol::Direct`] without a veto.
    pub fn is_direct_in_place(&self) -> bool {
        self.form(Protocol::Direct).safety != Safety::Unsafe
    }

    /// Chunks moved from each rank to each other one, counted from the finished tables.
    pub fn payload(&self, protocol: Protocol) -> BTreeMap<(Rank, Rank), u64> {
        let chunks = u64::from(self.summary.classes.run * self.summary.classes.repeats);
        let mut payload = BTreeMap::new();
        for hop in self.form(protocol).transfers() {
            *payload.entry((Rank(hop.from), Rank(hop.to))).or_default() += chunks;
        }
        payload
    }
}
