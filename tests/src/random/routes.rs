//! Random ways to move and to add up runs of chunks.

use fastrand::Rng;
use oxccl::algorithms::{Buffer, Location, StepKind};

use super::lowering::Lowering;

/// A run of chunks on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Spot {
    pub rank: u32,
    pub at: Location,
}

impl Spot {
    pub fn new(rank: u32, buffer: Buffer, chunk: u32) -> Self {
        let at = Location { buffer, chunk };
        Self { rank, at }
    }
}

/// Makes the steps for runs of one length. Equal generators make equal routes.
pub(super) struct Routes<'a> {
    pub lowering: &'a mut Lowering,
    pub rng: Rng,
    /// Chunks in each run.
    pub count: u32,
    /// The first free chunk of scratch, on every rank.
    pub free: &'a mut u32,
}

impl Routes<'_> {
    pub fn ranks(&self) -> u32 {
        self.lowering.schedule.ranks() as u32
    }

    /// Scratch that holds nothing of value.
    pub fn scratch(&mut self, rank: u32) -> Spot {
        let spot = Spot::new(rank, Buffer::Scratch, *self.free);
        *self.free += self.count;
        let chunks = &mut self.lowering.schedule.programs[rank as usize].scratch_chunks;
        *chunks = (*chunks).max(*self.free);
        spot
    }

    /// Copies `from` to `to`, perhaps by way of other ranks.
    pub fn copy(&mut self, from: Spot, to: Spot) {
        let relay = self.rng.u32(..self.ranks());
        let (src, dst) = (from.at, to.at);
        match self.rng.u8(..8) {
            0 => {
                let stop = self.scratch(relay);
                self.copy(from, stop);
                self.copy(stop, to);
            }
            _ if from.rank == to.rank => {
                (self.lowering).local(to.rank, StepKind::Copy { src, dst }, self.count);
            }
            1 if relay != from.rank && relay != to.rank => {
                let stop = self.scratch(relay);
                self.pass_along(from, &[stop, to]);
            }
            _ => self.pass_along(from, &[to]),
        }
    }

    /// Copies `from` to each of `stops` in one chain. All are on distinct ranks.
    fn pass_along(&mut self, from: Spot, stops: &[Spot]) {
        let mut hops = vec![(from.rank, StepKind::Send { src: from.at })];
        for (index, &Spot { rank, at: dst }) in stops.iter().enumerate() {
            hops.push(match index + 1 == stops.len() {
                true => (rank, StepKind::Recv { dst }),
                false => (rank, StepKind::RecvCopySend { dst }),
            });
        }
        self.lowering.chain(&hops, self.count);
    }

    /// Copies `from` to all `targets`, which are on distinct ranks, along a random tree.
    pub fn spread(&mut self, from: Spot, mut targets: Vec<Spot>) {
        self.rng.shuffle(&mut targets);
        let mut holders = vec![from];
        let is_star = self.rng.u8(..4) == 0;
        while !targets.is_empty() {
            let holder = holders[self.rng.usize(..if is_star { 1 } else { holders.len() })];
            let length = self.rng.usize(1..=if is_star { 1 } else { targets.len() });
            let stops = targets.split_off(targets.len() - length);
            if length > 1 && stops.iter().all(|stop| stop.rank != holder.rank) {
                self.pass_along(holder, &stops);
            } else {
                stops.iter().for_each(|&stop| self.copy(holder, stop));
            }
            holders.extend(stops);
        }
    }

    /// Adds up `terms`, which are on distinct ranks, along a random tree. It writes only scratch.
    pub fn sum(&mut self, mut terms: Vec<Spot>) -> Spot {
        let favours_one_rank = self.rng.u8(..3) == 0;
        while terms.len() > 1 {
            let unsettled = terms.len() - usize::from(favours_one_rank);
            self.rng.shuffle(&mut terms[..unsettled]);
            let length = self.rng.usize(2..=terms.len());
            let merged = terms.split_off(terms.len() - length);
            let total = match favours_one_rank || self.rng.bool() {
                true => self.collect_and_add(&merged),
                false => self.add_along(&merged),
            };
            terms.push(total);
        }
        terms[0]
    }

    /// Brings the terms to the last one's rank, and adds them there.
    fn collect_and_add(&mut self, terms: &[Spot]) -> Spot {
        let rank = terms[terms.len() - 1].rank;
        let mut local: Vec<Spot> = terms.iter().map(|_| self.scratch(rank)).collect();
        for (&term, &copy) in terms.iter().zip(&local) {
            self.copy(term, copy);
        }
        while local.len() > 1 {
            let src = local.swap_remove(self.rng.usize(..local.len())).at;
            let dst = local[self.rng.usize(..local.len())].at;
            (self.lowering).local(rank, StepKind::Reduce { src, dst }, self.count);
        }
        local[0]
    }

    /// Passes a running sum from each term's rank to the next.
    fn add_along(&mut self, terms: &[Spot]) -> Spot {
        let mut total = terms[0];
        let mut hops = vec![(total.rank, StepKind::Send { src: total.at })];
        for &term in &terms[1..] {
            let overwrites = term.at.buffer == Buffer::Scratch && self.rng.bool();
            total = if overwrites {
                term
            } else {
                self.scratch(term.rank)
            };
            let (src, dst) = (term.at, total.at);
            hops.push(match (hops.len() + 1 == terms.len(), self.rng.bool()) {
                (true, _) => (term.rank, StepKind::RecvReduceCopy { src, dst }),
                (false, true) => (term.rank, StepKind::RecvReduceCopySend { src, dst }),
                (false, false) => (term.rank, StepKind::RecvReduceSend { src }),
            });
        }
        self.lowering.chain(&hops, self.count);
        total
    }

    /// Moves each spot's contents to the one before it, and the first one's to the last.
    pub fn rotate(&mut self, sources: &[Spot], targets: &[Spot]) {
        let last = targets[targets.len() - 1];
        let parked = self.scratch(last.rank);
        self.copy(sources[0], parked);
        for (&source, &target) in sources[1..].iter().zip(targets) {
            self.copy(source, target);
        }
        self.copy(parked, last);
    }
}
