//! When a short call's rounds wait for peers on network links, and when they announce to them.
//!
//! A peer sees what the ticks of a call with one slice would show it, but for one thing: the call's end is
//! announced to each peer behind the last round that uses its link.

use oxccl_transports::device_struct;

use super::neighbour::Remote;
use super::rounds::{ROUND_OPERANDS, RoundOperand};
use super::table::place;

device_struct! {
    /// What one round has to do with one peer. Progress counts from the call's start, and 0 is none.
    #[repr(align(8))]
    #[derive(PartialEq, Eq)]
    pub(crate) struct RoundStep {
        /// The peer's progress that the round waits for.
        awaited: u16,
        /// The progress that is announced behind the round, and the cells that go with it.
        progress: u16,
        first_cell: u16,
        cells: u16,
    }
}

impl Remote {
    /// A step for each of the rounds whose `operands` these are, in a call of so many `ticks`.
    pub(crate) fn steps(&self, operands: &[RoundOperand], ticks: u16) -> Vec<RoundStep> {
        let rounds = || operands.chunks(2 * ROUND_OPERANDS);
        let cells = |round: &[RoundOperand], place: u32| {
            let target = (self.peer as u32 * 4 + place) as u16;
            let own = round
                .iter()
                .filter(|it| it.exists != 0 && it.target == target);
            own.map(|it| it.index as usize).collect::<Vec<_>>()
        };
        let (mut steps, mut filled, mut last) = (Vec::new(), 0, None);
        for (number, round) in rounds().enumerate() {
            let (reads, fills) = (cells(round, place::INBOX), cells(round, place::OUTBOX));
            let awaited = reads.iter().map(|&cell| self.reads[cell] as u16 + 1).max();
            let mut step = RoundStep {
                awaited: awaited.unwrap_or(0),
                ..RoundStep::default()
            };
            let of_depth = self.filled(u32::from(round[0].depth) + 1, 1);
            filled += fills.len();
            if !fills.is_empty() && filled == of_depth.end {
                step.progress = u16::from(round[0].depth) + 1;
                (step.first_cell, step.cells) = (of_depth.start as u16, of_depth.len() as u16);
            }
            last = (reads.len() + fills.len() > 0).then_some(number).or(last);
            steps.push(step);
        }
        if let Some(last) = last {
            steps[last].progress = ticks;
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Nodes, Rank, Request, verify};

    use super::*;
    use crate::Plan;

    /// Checks one end of a link, whose peer may go by ticks or by rounds.
    fn check(remote: &Remote, operands: &[RoundOperand], ticks: u16) {
        let (mut filled, mut sent, mut progress) = (Vec::new(), 0, 0);
        let rounds = operands.chunks(2 * ROUND_OPERANDS);
        for (round, step) in rounds.zip(remote.steps(operands, ticks)) {
            let is_own =
                |it: &&RoundOperand| it.exists != 0 && usize::from(it.target / 4) == remote.peer;
            let is_due = |&depth: &u32| depth < round[0].depth.into();
            assert!(
                sent >= remote.fills.partition_point(is_due),
                "cells are late"
            );
            for operand in round.iter().filter(is_own) {
                assert!(progress < ticks, "the link is used after its credit");
                match u32::from(operand.target % 4) {
                    place::INBOX => {
                        assert!(u32::from(step.awaited) > remote.reads[operand.index as usize])
                    }
                    _ => filled.push(operand.index as usize),
                }
            }
            assert!(step.awaited <= round[0].depth.into());
            let cells = usize::from(step.first_cell)..usize::from(step.first_cell + step.cells);
            assert!(cells.is_empty() || (cells.start == sent && step.progress > progress));
            assert!(cells.clone().all(|cell| filled.contains(&cell)));
            (sent, progress) = (sent + cells.len(), progress.max(step.progress));
            let released = remote
                .fills
                .partition_point(|&depth| depth < progress.into());
            assert_eq!(sent, released);
        }
        assert_eq!((sent, progress), (remote.fills.len(), ticks));
    }

    #[test]
    fn cells_leave_once_filled_and_are_read_once_announced() {
        let mut links = 0;
        for (algorithm, collective) in (Algorithm::ALL.into_iter())
            .flat_map(|algorithm| Collective::ALL.map(|it| (algorithm, it)))
            .filter(|&(algorithm, it)| algorithm.serves(it))
        {
            for (ranks, each) in [(3, 1), (8, 2), (8, 4), (16, 8)] {
                let nodes = Nodes::consecutive(ranks, each).unwrap();
                let schedule = algorithm.generate_on(&Request::new(collective, ranks), &nodes);
                let is_remote = |a: Rank, b: Rank| a.0 / each != b.0 / each;
                let plan = Plan::across(&verify(schedule.unwrap()).unwrap(), false, &is_remote);
                for table in &plan.staged.tables {
                    let Some(operands) = table.rounds() else {
                        continue;
                    };
                    let ticks = plan.summary.staged.depth as u16 + 1;
                    (table.remotes.iter()).for_each(|remote| check(remote, &operands, ticks));
                    links += table.remotes.len();
                }
            }
        }
        assert!(links > 1000, "{links}");
    }
}
