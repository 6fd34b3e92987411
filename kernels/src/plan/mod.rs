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

mod account;
mod ancestry;
mod classes;
mod depth;
mod direct;
mod form;
mod fuse;
mod graph;
mod in_place;
mod origins;
mod outline;
mod progress;
mod shape;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use oxccl_algorithms::cost::{Load, Wiring};
use oxccl_algorithms::dataflow::{Dataflow, Origin};
use oxccl_algorithms::{Collective, Rank, Verified};

pub(crate) use classes::Classes;
pub(crate) use form::Form;
pub use origins::SourceStep;
pub(crate) use shape::{Shape, Term};

use crate::Protocol;

/// Sources, and sinks, of one task: each lane of a warp looks after one.
pub(crate) const MAX_OPERANDS: usize = 32;

/// What every rank does for one schedule, at any size, type and placement.
#[derive(Debug)]
pub struct Plan {
    pub(crate) classes: Classes,
    pub(crate) shapes: Vec<Shape>,
    pub(crate) reduces: bool,
    pub(crate) staged: Form,
    direct: Option<Form>,
    /// For the staged form and the direct one, if calls are traced.
    pub(crate) traced: Option<[origins::Origins; 2]>,
}

impl Plan {
    /// Compiles a schedule. A `literal` plan merges no chunks, fuses no steps and stages everything.
    pub fn new(verified: &Verified, literal: bool) -> Self {
        let flow = verified.dataflow();
        let nature = Nature::of(flow);
        let classes = classes::find(flow, !literal);
        let (fused, shapes) = fuse::within_budget(literal, |width| {
            let (graph, mut shapes) = (fuse::fuse(flow, &classes, width), BTreeSet::new());
            fuse::note_shapes(&graph, &mut shapes)?;
            Some((graph, shapes))
        });
        let aliases = in_place::Aliases::new(flow.collective, nature.reduces);

        let mut staged = fused.clone();
        let safety = in_place::repair(&mut staged, &aliases, nature.reads_output);
        let staged = Form::new(&staged, &shapes, safety);

        let direct = (!literal && nature.can_be_direct).then(|| {
            let mut direct = fused;
            let traffic = direct::Traffic::new(direct.ranks, &staged.hops);
            direct::skip_staging(&mut direct, &traffic);
            let safety = in_place::judge(&direct, &aliases);
            Form::new(&direct, &shapes, safety)
        });
        for form in direct.iter().chain([&staged]) {
            assert_eq!(
                progress::prove(form),
                Ok(()),
                "the compiler made a bad plan"
            );
        }
        Self {
            classes,
            shapes,
            reduces: nature.reduces,
            staged,
            direct,
            traced: None,
        }
    }

    pub(crate) fn form(&self, protocol: Protocol) -> &Form {
        match (protocol, &self.direct) {
            (Protocol::Direct, Some(direct)) => direct,
            _ => &self.staged,
        }
    }

    /// What runs when `protocol` is asked for: Simple for Direct, if the plan has no direct form.
    pub fn nearest(&self, protocol: Protocol) -> Protocol {
        match (protocol, &self.direct) {
            (Protocol::Direct, None) => Protocol::Simple,
            _ => protocol,
        }
    }

    /// The ranks whose links `rank` uses when it stages.
    pub fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        // Data goes one way and credits the other, so the two ends listen to each other.
        let neighbours = self.staged.tables[rank].neighbours.iter().enumerate();
        neighbours.filter_map(|(peer, neighbour)| (neighbour.listens != 0).then_some(peer))
    }

    /// Whether a rank that calls in place can run [`Protocol::Direct`] without a veto.
    pub fn is_direct_in_place(&self) -> bool {
        self.form(Protocol::Direct).safety != in_place::Safety::Unsafe
    }

    /// What it puts on the wires between its ranks.
    pub fn load(&self, protocol: Protocol, wiring: &Wiring) -> Load {
        wiring.load(self.form(protocol).hops.iter().copied())
    }

    /// Chunks moved from each rank to each other one, counted from the finished tables.
    pub fn payload(&self, protocol: Protocol) -> BTreeMap<(Rank, Rank), u64> {
        let chunks = u64::from(self.classes.run * self.classes.repeats);
        let mut payload = BTreeMap::new();
        for hop in self.form(protocol).transfers() {
            *payload.entry((Rank(hop.from), Rank(hop.to))).or_default() += chunks;
        }
        payload
    }
}

/// What the passes must know about a data flow as a whole.
struct Nature {
    reduces: bool,
    reads_output: bool,
    can_be_direct: bool,
}

impl Nature {
    fn of(flow: &Dataflow) -> Self {
        let values = || flow.values.iter().map(|value| value.origin);
        let custom = flow.collective == Collective::Custom;
        let custom_sums = custom && values().any(|origin| matches!(origin, Origin::Sum(..)));
        let reads_output = values().any(|origin| matches!(origin, Origin::PriorOutput(_)));
        Self {
            reduces: custom_sums || (flow.collective.has_operator() && !custom),
            reads_output,
            // Such custom outputs are no plain end points: they are read, or differ from what is sent on.
            can_be_direct: !custom_sums && !reads_output,
        }
    }
}
