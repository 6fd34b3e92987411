//! Shallow routes from one node to all others, on which a rank has only two network links.
//!
//! Each rail joins the nodes that are one *stride* apart, and the rails have different strides. A
//! part that has reached a node goes to all its ranks, so it can go on along any rail. Each direction
//! of a rail is a *lane*. There is a part for each lane, and each lane into a node carries one part.
//!
//! A rank works through its ticks in order, so a part that crosses between two rounds makes others
//! wait for one more trip. Routes therefore keep the parts *in step*, unless that costs a round. Each
//! part then changes rails on each node, which takes a tick. Those of the root's own rail leave a tick
//! early, and so take two on their first node.

use super::span::{Shape, helpers};

/// The most nodes. With more, the strides are too short for few rounds.
pub const MOST_NODES: usize = 16;
/// The lanes of a rail.
const LANES: usize = 2;

/// One part's way from one node to another.
#[derive(Clone, Copy)]
pub struct Crossing {
    pub round: usize,
    pub rail: usize,
    pub from: usize,
    pub to: usize,
}

/// How all parts get from node 0 to the others.
pub struct Routes {
    /// For each part and node, the crossing that brings it there.
    arrivals: Vec<Vec<Option<Crossing>>>,
    /// For each node, the part in each slot. Slot s is on lane s modulo the number of lanes.
    slots: Vec<Vec<Option<usize>>>,
    /// Each rail's.
    strides: Vec<usize>,
    is_in_step: bool,
    pub rounds: usize,
}

impl Routes {
    /// In the first round, each part leaves node 0 on the lane of its number.
    pub fn new(nodes: usize, parts: usize) -> Self {
        let rails = parts / LANES;
        // Half the way round is no stride, since both lanes would share a link.
        let longest = ((nodes - 1) / 2).max(1);
        // The last few parts can take a long tail of rounds, depending on which rail has which stride.
        let with = |is_in_step| {
            (0..longest).map(move |first| Self {
                arrivals: vec![vec![None; nodes]; parts],
                slots: vec![vec![None; parts]; nodes],
                strides: (0..rails).map(|it| (first + it) % longest + 1).collect(),
                is_in_step,
                rounds: 0,
            })
        };
        let tries = with(true).chain(with(false)).filter_map(Self::completed);
        (tries.min_by_key(|it| (it.slots[0].len(), it.rounds))).expect("there is a stride")
    }

    /// The crossings of `part` in one `round`.
    pub fn crossings(&self, part: usize, round: usize) -> impl Iterator<Item = &Crossing> {
        let all = self.arrivals[part].iter().flatten();
        all.filter(move |it| it.round == round)
    }

    /// How `part` spreads on the nodes that it reaches in `round`.
    pub fn shape(&self, part: usize, round: usize) -> Shape {
        match self.is_in_step && part < LANES && round == 0 && self.slots.len() > 2 {
            true => Shape::TwoSteps,
            false => Shape::Star,
        }
    }

    /// Adds rounds until all nodes have all parts. That can fail only in step.
    fn completed(mut self) -> Option<Self> {
        let (nodes, parts) = (self.slots.len(), self.arrivals.len());
        let mut missing = (nodes - 1) * parts;
        while missing > 0 {
            let before = missing;
            for to in 1..nodes {
                let lacks = |&part: &usize| self.arrivals[part][to].is_none();
                let mut wanted = Vec::from_iter((0..parts).filter(lacks));
                // The rarest part is the one that would otherwise be last.
                wanted.sort_by_cached_key(|&part| self.arrivals[part].iter().flatten().count());
                for part in wanted {
                    missing -= usize::from(self.deliver(part, to, &mut vec![false; parts]));
                }
            }
            if missing < before {
                self.rounds += 1;
            } else if self.is_in_step {
                return None;
            } else {
                // The free lanes lead to no node that has a missing part, so another must carry two.
                for slots in &mut self.slots {
                    slots.resize(slots.len() + parts, None);
                }
            }
        }
        Some(self)
    }

    /// Finds `part` a slot into node `to` in this round, if need be by moving others that are not yet `tried`.
    fn deliver(&mut self, part: usize, to: usize, tried: &mut [bool]) -> bool {
        tried[part] = true;
        let offer = |slot| Some((slot, self.offer(part, to, slot % tried.len())?));
        let mut offers = Vec::from_iter((0..self.slots[to].len()).filter_map(offer));
        offers.sort_by_key(|&(slot, _)| self.slots[to][slot].is_some());
        for (slot, crossing) in offers {
            let makes_way = self.slots[to][slot].is_none_or(|other| {
                let has_gone_on = self.arrivals[other]
                    .iter()
                    .flatten()
                    .any(|it| it.from == to);
                !tried[other] && !has_gone_on && self.deliver(other, to, tried)
            });
            if makes_way {
                (self.slots[to][slot], self.arrivals[part][to]) = (Some(part), Some(crossing));
                return true;
            }
        }
        false
    }

    /// The crossing by which `lane` can bring `part` to node `to` in this round.
    fn offer(&self, part: usize, to: usize, lane: usize) -> Option<Crossing> {
        let (nodes, round, rail) = (self.slots.len(), self.rounds, lane / LANES);
        let from = match lane % LANES {
            0 => (to + nodes - self.strides[rail]) % nodes,
            _ => (to + self.strides[rail]) % nodes,
        };
        let is_early = |arrival: Crossing| match self.shape(part, arrival.round) {
            Shape::TwoSteps => rail <= helpers(self.strides.len()),
            _ => rail == arrival.rail,
        };
        let is_ready = |it: Crossing| it.round < round && !(self.is_in_step && is_early(it));
        let has_it = match from {
            0 => part == lane,
            _ => self.arrivals[part][from].is_some_and(is_ready),
        };
        has_it.then_some(Crossing {
            round,
            rail,
            from,
            to,
        })
    }
}
