//! What a plan asks of the FIFOs and of the machine, counted from its tasks.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet, HashSetExt};
use oxccl_algorithms::Rank;
use oxccl_algorithms::cost::{Accesses, Hop, Load, Wiring, Workload};

use super::graph::{Classes, Source, TaskGraph};
use super::rounds::RoundCounter;
use crate::types::Protocol;

/// All that cutting a call and predicting its time take from a plan. It has no tables to run.
#[derive(Debug)]
pub struct PlanSummary {
    pub(crate) classes: Classes,
    pub(crate) staged: FormSummary,
    pub(super) direct: Option<FormSummary>,
}

/// The counts of one form of a plan.
#[derive(Clone, Debug)]
pub(crate) struct FormSummary {
    /// The greatest depth.
    pub(crate) depth: u32,
    /// The frames of the links within nodes, and those of network links.
    pub(crate) local: Frames,
    pub(crate) remote: Frames,
    pub(crate) workload: Workload,
    /// Whether every rank's tasks fit into rounds.
    pub(super) has_rounds: bool,
    /// Each class that crosses between two ranks.
    pub(super) hops: Vec<Hop>,
}

/// What a form asks of one kind of FIFO.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Frames {
    /// Cells in a frame: the most that any link has.
    pub(crate) cells: u32,
    /// The most ticks for which any cell stays full. A FIFO needs one frame more.
    pub(crate) hold: u32,
}

impl PlanSummary {
    /// Whether some transfer crosses a network.
    pub fn has_network(&self) -> bool {
        self.staged.remote.cells > 0
    }

    /// Whether all ranks do alike, so that the transfers of some stand for all.
    pub fn is_symmetric(&self) -> bool {
        self.staged.workload.is_symmetric
    }

    /// Whether all ranks can run the plan in the short kernel.
    pub fn has_rounds(&self) -> bool {
        self.staged.has_rounds
    }

    pub(crate) fn form(&self, protocol: Protocol) -> &FormSummary {
        let direct = self
            .direct
            .as_ref()
            .filter(|_| protocol == Protocol::Direct);
        direct.unwrap_or(&self.staged)
    }

    /// What runs when `protocol` is asked for: Simple if the plan has only network links, and for Direct
    /// if it has no direct form.
    pub fn nearest(&self, protocol: Protocol) -> Protocol {
        match (protocol, &self.direct) {
            (Protocol::Direct, None) => Protocol::Simple,
            _ if self.has_network() && self.staged.local.cells == 0 => Protocol::Simple,
            _ => protocol,
        }
    }

    /// The ends of each transfer between two ranks. Both forms have the same on network links.
    pub fn transfers(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.staged.hops.iter()).map(|hop| (hop.from as usize, hop.to as usize))
    }

    /// What the plan puts on the wires between its ranks.
    pub fn load(&self, protocol: Protocol, wiring: &Wiring) -> Load {
        wiring.load(self.form(protocol).hops.iter().copied())
    }
}

/// Sums up a form's tasks, some classes at a time.
pub(super) struct Counter {
    /// The accesses of each rank at each depth where it has any. A chain has as many depths as ranks.
    accesses: Vec<BTreeMap<u32, Accesses>>,
    /// The cells of each link, by reader and writer.
    cells: HashMap<(Rank, Rank), u32>,
    local: Frames,
    remote: Frames,
    footprint: u32,
    rounds: RoundCounter,
    hops: Vec<Hop>,
}

impl Counter {
    pub(super) fn new(ranks: usize) -> Self {
        Self {
            accesses: vec![BTreeMap::new(); ranks],
            cells: HashMap::default(),
            local: Frames::default(),
            remote: Frames::default(),
            footprint: 0,
            rounds: RoundCounter::new(ranks),
            hops: Vec::new(),
        }
    }

    /// Counts all tasks of some classes.
    pub(super) fn add(&mut self, graph: &TaskGraph, depths: &[u32]) {
        let mut touched = HashSet::with_capacity(graph.tasks.len());
        for (task, &depth) in graph.tasks.iter().zip(depths) {
            let mut own = Accesses::default();
            for (position, &source) in task.sources.iter().enumerate() {
                match source {
                    Source::Buffer(location) | Source::Delivered(_, location) => {
                        own.buffer += 1;
                        touched.insert((location, task.class));
                        self.hop(depth, location.rank, task.rank);
                    }
                    Source::Staged(producer) => {
                        let (from, made) = (graph[producer].rank, depths[producer.0]);
                        // A network link's cells have no flags.
                        let (frames, buffer, staged) = match task.is_remote(position) {
                            true => (&mut self.remote, 1, 0),
                            false => (&mut self.local, 0, 1),
                        };
                        let cells = self.cells.entry((task.rank, from)).or_default();
                        *cells += 1;
                        frames.cells = frames.cells.max(*cells);
                        frames.hold = frames.hold.max(depth - made);
                        let access = |sign: i32| Accesses {
                            buffer,
                            staged,
                            excess_reads: sign * staged as i32,
                        };
                        own = add(own, access(1));
                        let theirs = self.at(from, made);
                        *theirs = add(*theirs, access(-1));
                        self.hop(made, from, task.rank);
                    }
                }
            }
            for &location in &task.outputs {
                own.buffer += 1;
                touched.insert((location, task.class));
                self.hop(depth, task.rank, location.rank);
            }
            let all = self.at(task.rank, depth);
            *all = add(*all, own);
        }
        self.footprint += touched.len() as u32;
        self.rounds.add(graph, depths);
    }

    fn at(&mut self, rank: Rank, depth: u32) -> &mut Accesses {
        self.accesses[rank.index()].entry(depth).or_default()
    }

    fn hop(&mut self, depth: u32, Rank(from): Rank, Rank(to): Rank) {
        if from != to {
            self.hops.push(Hop { depth, from, to });
        }
    }

    pub(super) fn finish(self) -> FormSummary {
        let all = || self.accesses.iter().flatten();
        let depths = all()
            .map(|(&depth, _)| depth as usize + 1)
            .fold(1, usize::max);
        let mut by_depth = vec![Accesses::default(); depths];
        for (&depth, &own) in all() {
            by_depth[depth as usize] = busier(by_depth[depth as usize], own);
        }
        let sum = |all: &Vec<Accesses>| all.iter().copied().fold(Accesses::default(), add);
        let by_rank: Vec<_> = self
            .accesses
            .iter()
            .map(|it| it.values().copied().fold(Accesses::default(), add))
            .collect();
        let workload = Workload {
            hops: depths as u32 - 1,
            network_classes: self.remote.cells,
            is_symmetric: false,
            critical: sum(&by_depth),
            total: sum(&by_rank),
            busiest: by_rank.into_iter().fold(Accesses::default(), busier),
            footprint: self.footprint,
        };
        FormSummary {
            depth: workload.hops,
            local: self.local,
            remote: self.remote,
            workload,
            has_rounds: self.rounds.all_fit(),
            hops: self.hops,
        }
    }
}

fn add(a: Accesses, b: Accesses) -> Accesses {
    Accesses {
        buffer: a.buffer + b.buffer,
        staged: a.staged + b.staged,
        excess_reads: a.excess_reads + b.excess_reads,
    }
}

fn busier(a: Accesses, b: Accesses) -> Accesses {
    std::cmp::max_by_key(a, b, |accesses| accesses.buffer + accesses.staged)
}
