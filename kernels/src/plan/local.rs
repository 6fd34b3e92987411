//! Plans for one rank of a large job, at a cost that grows with the ranks and not with their pairs.
//!
//! The passes run as usual, on a whole schedule or on one part of a symmetric one. The rank's tasks
//! are then cut out of their graph, along with the peers' tasks that they meet. Its *members* are
//! those peers and the ranks of its node, and the tables number only them.

use std::collections::BTreeSet;

use foldhash::HashMap;
use oxccl_algorithms::dataflow::Dataflow;
use oxccl_algorithms::tools::VerifiedPart;
use oxccl_algorithms::{Rank, Verified};
use smallvec::SmallVec;

use super::driver::{Goal, run};
use super::graph::{ShareClass, Source, TaskGraph, TaskId};
use super::passes::form::Form;
use super::passes::in_place::Safety;
use super::symmetry::Symmetry;
use super::table::place;
use super::{IsRemote, Plan, PlanSummary, Shape};

/// The most members. A block has a record of each in shared memory.
pub const MAX_MEMBERS: usize = 800;

impl Plan {
    /// As [`Self::across`], with tables for `rank` alone.
    pub fn of_rank(verified: &Verified, rank: Rank, literal: bool, is_remote: IsRemote) -> Self {
        let viewpoint = Viewpoint {
            rank,
            symmetry: None,
            is_remote,
        };
        viewpoint.plan(verified.dataflow(), literal)
    }

    /// As [`Self::of_rank`], for the schedule that `part` stands for.
    pub fn of_part(part: &VerifiedPart, rank: Rank, literal: bool, is_remote: IsRemote) -> Self {
        let viewpoint = Viewpoint {
            rank,
            symmetry: Symmetry::of(part, is_remote),
            is_remote,
        };
        viewpoint.plan(part.dataflow(), literal)
    }
}

impl PlanSummary {
    /// The summary that [`Plan::of_part`] would give.
    pub fn of_part(part: &VerifiedPart, literal: bool, is_remote: IsRemote) -> Self {
        match Symmetry::of(part, is_remote) {
            Some(symmetry) => symmetry.run(literal, |_, _, _| ()).0,
            None => Self::new(part.dataflow(), literal, is_remote, true),
        }
    }
}

/// One rank's tasks in one form, and the tasks that they meet.
struct Cutout {
    graph: TaskGraph,
    depths: Vec<u32>,
    safety: Safety,
}

struct Viewpoint<'a> {
    rank: Rank,
    /// Without one, the graph is the whole schedule's, and counts as the part of rank 0.
    symmetry: Option<Symmetry<'a>>,
    is_remote: IsRemote<'a>,
}

impl Viewpoint<'_> {
    fn plan(&self, flow: &Dataflow, literal: bool) -> Plan {
        let cut_out =
            |graph: &TaskGraph, depths: &[u32], safety| self.cut_out(graph, depths, safety);
        let (summary, shapes, cutouts) = match &self.symmetry {
            Some(symmetry) => symmetry.run(literal, cut_out),
            None => run(
                flow,
                literal,
                self.is_remote,
                Goal::Tables,
                |graph, depths, _, safety| cut_out(graph, depths, safety),
            ),
        };
        let is_near = |&other: &Rank| other == self.rank || !(self.is_remote)(self.rank, other);
        let near = (0..flow.outputs.len() as u32).map(Rank).filter(is_near);
        let tasks = cutouts.iter().flatten().flat_map(|it| &it.graph.tasks);
        let members = Vec::from_iter(BTreeSet::from_iter(tasks.map(|it| it.rank).chain(near)));
        let forms = cutouts.map(|cutout| Some(cutout?.form(&members, &shapes)));
        Plan {
            members: Some(members),
            ..Plan::from_forms(flow, literal, (summary, shapes, forms))
        }
    }

    /// The owner in whose part our rank takes the place that `rank` has in the graph.
    fn owner_for(&self, rank: Rank) -> Option<Rank> {
        match &self.symmetry {
            Some(symmetry) => Some(symmetry.owner_for(rank, self.rank)),
            None => (rank == self.rank).then_some(Rank(0)),
        }
    }

    /// For each task, the owners in whose parts it runs on our rank, or meets a task or a buffer of ours.
    fn owners(&self, graph: &TaskGraph) -> Vec<SmallVec<[Rank; 4]>> {
        let mut owners = vec![SmallVec::new(); graph.tasks.len()];
        for (index, task) in graph.tasks.iter().enumerate() {
            let met = task.sources.iter().map(|&source| graph.holder(source));
            let met = met.chain(task.outputs.iter().map(|output| output.rank));
            owners[index].extend(met.chain([task.rank]).filter_map(|it| self.owner_for(it)));
            for producer in task.sources.iter().filter_map(|source| source.producer()) {
                owners[producer.0].extend(self.owner_for(task.rank));
            }
        }
        for owners in &mut owners {
            owners.sort_unstable();
            owners.dedup();
        }
        owners
    }

    /// The tasks keep their order, so both ends of a link number its cells alike.
    fn cut_out(&self, graph: &TaskGraph, depths: &[u32], safety: Safety) -> Cutout {
        let mut cutout = Cutout {
            graph: TaskGraph {
                ranks: graph.ranks,
                tasks: Vec::new(),
            },
            depths: Vec::new(),
            safety,
        };
        let (copies_input, mut ids) = (graph.copies_input(), HashMap::default());
        for (index, owners) in self.owners(graph).into_iter().enumerate() {
            for owner in owners {
                let (original, ours) =
                    (&graph.tasks[index], |it| self.owner_for(it) == Some(owner));
                let mut task = match &self.symmetry {
                    Some(symmetry) => symmetry.image(original, owner),
                    None => original.clone(),
                };
                let is_ours = task.rank == self.rank;
                task.outputs.retain(|it| is_ours || it.rank == self.rank);
                task.remote_sources = 0;
                for (position, source) in task.sources.iter_mut().enumerate() {
                    if !is_ours && !ours(graph.holder(original.sources[position])) {
                        *source = stand_in(task.rank, source.is_unreduced(&copies_input));
                    } else if let Source::Staged(producer) | Source::Delivered(producer, _) = source
                    {
                        *producer = ids[&(*producer, owner)];
                        let from = cutout.graph[*producer].rank;
                        let is_remote = from != task.rank && (self.is_remote)(from, task.rank);
                        task.remote_sources |= u32::from(is_remote) << position;
                    }
                }
                ids.insert((TaskId(index), owner), cutout.graph.add(task));
                cutout.depths.push(depths[index]);
            }
        }
        cutout
    }
}

/// Takes the place of what a peer's task reads from third ranks. All that we need of it is whether an
/// average has yet to scale it.
fn stand_in(rank: Rank, is_unreduced: bool) -> Source {
    let place = if is_unreduced {
        place::INPUT
    } else {
        place::OUTPUT
    };
    Source::Buffer(ShareClass {
        rank,
        place,
        share: 0,
    })
}

impl Cutout {
    /// A table for each member, of which only the rank's own is complete.
    fn form(mut self, members: &[Rank], shapes: &BTreeSet<Shape>) -> Form {
        let renumber = |rank: &mut Rank| rank.0 = members.partition_point(|it| it < rank) as u32;
        for task in &mut self.graph.tasks {
            renumber(&mut task.rank);
            task.locations().for_each(|it| renumber(&mut it.rank));
        }
        self.graph.ranks = members.len();
        Form::new(&self.graph, &self.depths, shapes, self.safety)
    }
}
