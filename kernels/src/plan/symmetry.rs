//! What the tasks of one owner's part say of a symmetric schedule.
//!
//! Over all parts, each rank takes each place in the part once. So all ranks have the part's tasks,
//! and two ranks' link carries all its transfers that have their *offset* in the grid.

use foldhash::HashMap;
use oxccl_algorithms::cost::{Accesses, Hop};
use oxccl_algorithms::dataflow::Origin;
use oxccl_algorithms::tools::{Grid, VerifiedPart};
use oxccl_algorithms::{Buffer, Collective, Rank};

use super::driver::{Goal, Passed, run};
use super::graph::{Classes, Source, Task, TaskGraph};
use super::passes::in_place::Safety;
use super::summary::{FormSummary, Frames};
use super::table::place;
use super::{IsRemote, PlanSummary};

pub(super) struct Symmetry<'a> {
    part: &'a VerifiedPart,
    grid: &'a Grid,
    /// For the offset of each transfer: whether some such pair is on one node, and whether some is
    /// not. Both hold only if nodes are unequal.
    links: HashMap<Rank, [bool; 2]>,
}

impl<'a> Symmetry<'a> {
    /// There is none if `part` is the whole schedule.
    pub(super) fn of(part: &'a VerifiedPart, is_remote: IsRemote) -> Option<Self> {
        let (grid, values) = (part.grid()?, &part.dataflow().values);
        let mut links = HashMap::from_iter([(part.owner(), [true, false])]);
        for value in values {
            let Origin::Received(sent) = value.origin else {
                continue;
            };
            let offset = grid.shifted(value.rank, (values[sent.index()].rank, part.owner()));
            links.entry(offset).or_insert_with(|| {
                let crosses = |from| is_remote(from, grid.shifted(offset, (part.owner(), from)));
                let senders = || (0..grid.ranks() as u32).map(Rank);
                [!senders().all(crosses), senders().any(crosses)]
            });
        }
        Some(Self { part, grid, links })
    }

    /// Runs the passes on the part. The summary, and the safety that `form` gets, are the whole schedule's.
    pub(super) fn run<F>(
        &self,
        literal: bool,
        form: impl Fn(&TaskGraph, &[u32], Safety) -> F,
    ) -> Passed<F> {
        let is_ever_remote = |from, to| self.links[&self.offset(from, to)][1];
        let flow = self.part.dataflow();
        let (mut summary, shapes, forms) = run(
            flow,
            literal,
            &is_ever_remote,
            Goal::Tables,
            |graph, depths, _, own| {
                let safety = self.safety(graph, depths, own);
                (
                    form(graph, depths, safety),
                    self.frames(graph, depths),
                    safety,
                )
            },
        );
        let is_staged_safe = forms[0].as_ref().is_some_and(|it| it.2 != Safety::Unsafe);
        assert!(is_staged_safe, "the compiler made a bad plan");
        self.extend(&mut summary, forms.iter().flatten().map(|it| it.1));
        (summary, shapes, forms.map(|form| Some(form?.0)))
    }

    /// Where `to` is if `from` is the part's owner.
    fn offset(&self, from: Rank, to: Rank) -> Rank {
        self.grid.shifted(to, (from, self.part.owner()))
    }

    /// The owner in whose part `taker` has the place that `rank` has in this one.
    pub(super) fn owner_for(&self, rank: Rank, taker: Rank) -> Rank {
        self.grid.shifted(self.part.owner(), (rank, taker))
    }

    fn classes(&self) -> Classes {
        let ranks = self.grid.ranks();
        let shares = self.part.collective().shares(ranks) as u32;
        Classes {
            run: 1,
            count: ranks as u32 / shares,
            repeats: 1,
            shares,
            custom: false,
        }
    }

    /// What `task` is in the part of `owner`. Its producers keep their ids.
    pub(super) fn image(&self, task: &Task, owner: Rank) -> Task {
        let (shift, count) = ((self.part.owner(), owner), self.classes().count);
        let mut image = Task {
            rank: self.grid.shifted(task.rank, shift),
            class: owner.0 % count,
            ..task.clone()
        };
        for location in image.locations() {
            let buffer = match location.place {
                place::INPUT => Buffer::Input,
                _ => Buffer::Output,
            };
            location.rank = self.grid.shifted(location.rank, shift);
            location.share = self.part.chunk_of(owner, buffer, location.share) / count;
        }
        image
    }

    /// The whole form's safety, given the part's own. Only in an all-to-all does one part's output
    /// overlay another's input. That is safe if each rank sends its input before it stores anything.
    fn safety(&self, graph: &TaskGraph, depths: &[u32], own: Safety) -> Safety {
        let keeps_order = |(task, &depth): (&Task, &u32)| {
            let is_at_home = |it: &Source| matches!(it, Source::Buffer(at) if at.rank == task.rank);
            let reads = task.sources.iter().any(|it| it.producer().is_none());
            let is_first = depth == 0 && task.sources.iter().all(is_at_home);
            (is_first || !reads) && task.outputs.iter().all(|it| it.rank == task.rank)
        };
        match self.part.collective() {
            Collective::AllToAll if graph.tasks.iter().zip(depths).all(keeps_order) => {
                Safety::OrderedInPlace
            }
            Collective::AllToAll => Safety::Unsafe,
            _ => own,
        }
    }

    /// What all parts ask of the FIFOs within nodes, and of those of network links.
    fn frames(&self, graph: &TaskGraph, depths: &[u32]) -> [Frames; 2] {
        let (mut both, mut cells) = ([Frames::default(); 2], HashMap::<Rank, u32>::default());
        for (task, depth) in graph.tasks.iter().zip(depths) {
            for source in &task.sources {
                let &Source::Staged(producer) = source else {
                    continue;
                };
                let offset = self.offset(graph[producer].rank, task.rank);
                let cells = cells.entry(offset).or_default();
                *cells += 1;
                for (frames, _) in both.iter_mut().zip(self.links[&offset]).filter(|it| it.1) {
                    frames.cells = frames.cells.max(*cells);
                    frames.hold = frames.hold.max(depth - depths[producer.0]);
                }
            }
        }
        both
    }

    /// Turns the part's summary into the whole schedule's, given the `frames` of each form.
    fn extend(&self, summary: &mut PlanSummary, frames: impl Iterator<Item = [Frames; 2]>) {
        summary.classes = self.classes();
        let forms = [&mut summary.staged].into_iter().chain(&mut summary.direct);
        for (form, [local, remote]) in forms.zip(frames) {
            (form.local, form.remote, form.hops) = (local, remote, self.hops(form));
            let (work, ranks) = (&mut form.workload, self.grid.ranks() as u32);
            (work.critical, work.busiest) = (work.total, work.total);
            work.is_symmetric = true;
            work.total = Accesses {
                buffer: work.total.buffer.saturating_mul(ranks),
                staged: work.total.staged.saturating_mul(ranks),
                excess_reads: 0,
            };
            work.footprint = work.footprint.saturating_mul(ranks);
            // A plan for one rank has none.
            form.has_rounds = false;
        }
    }

    /// Hops that load the wires as those of all parts do: all from or to the ranks of one row, whose
    /// wires stand for every row's, and the part's other hops, which hold the longest chain.
    fn hops(&self, part: &FormSummary) -> Vec<Hop> {
        let row = self.grid.rows_from(self.part.owner()).swap_remove(0);
        let mut is_in_row = vec![false; self.grid.ranks()];
        row.iter().for_each(|&rank| is_in_row[rank as usize] = true);
        let mut hops = Vec::new();
        for &hop in &part.hops {
            let moved = |end: u32, rank: u32| {
                let image = |it| self.grid.shifted(Rank(it), (Rank(end), Rank(rank))).0;
                let (from, to) = (image(hop.from), image(hop.to));
                Hop { from, to, ..hop }
            };
            let is_from_outside = |hop: &Hop| !is_in_row[hop.from as usize];
            hops.extend(row.iter().map(|&rank| moved(hop.from, rank)));
            hops.extend(
                row.iter()
                    .map(|&rank| moved(hop.to, rank))
                    .filter(is_from_outside),
            );
            hops.extend(Some(hop).filter(|it| is_from_outside(it) && !is_in_row[it.to as usize]));
        }
        hops
    }
}
