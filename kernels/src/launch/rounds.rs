//! A plan's rounds, as the kernels for short calls take them.

use oxccl_transports::device_struct;

use crate::plan::neighbour::Neighbour;
use crate::plan::round_steps::RoundStep;
use crate::plan::rounds::{COPIES, ROUND_OPERANDS, ROUND_RANKS, RoundOperand, SHAPE_SHIFT};
use crate::plan::table::Table;
use crate::{Plan, Protocol};

device_struct! {
    /// One rank's rounds of a plan. With no slots, the short kernel cannot run it.
    pub(crate) struct Rounds {
        /// The address of a [`RoundOperand`] for each slot.
        operands: u64,
        slots: u32,
        /// A bit for each peer whose cells the rank fills, and for each that needs its progress.
        fills: u32,
        needs_progress: u32,
        /// The most sources, or sinks, of any round.
        width: u32,
    }

    /// What a rank's rounds have to do with network links.
    pub(crate) struct RoundRemotes {
        /// The address of a [`RoundStep`] for each round and each lane.
        steps: u64,
        /// A bit for each peer on such a link, for each of those whose cells the rank fills, and for each
        /// whose cells it reads.
        peers: u32,
        fills: u32,
        reads: u32,
        /// A bit for each round that waits for one of them, and for each that announces to one.
        awaiting_rounds: u32,
        announcing_rounds: u32,
        unused: u32,
    }

    /// One rank's direct tasks, if they are one round. Otherwise it is zeros.
    pub(crate) struct DirectRound {
        /// The address of a [`RoundOperand`] for each slot.
        operands: u64,
        /// What all of those have alike.
        word: u32,
        class_index: u32,
        /// How many sources exist.
        sources: u32,
        /// A bit for each peer that needs the rank's progress, and for each that touches its buffers.
        needs_progress: u32,
        accesses_us: u32,
        /// Not 0 if the sources should make way in the cache.
        evicts_early: u32,
    }
}

/// A bit for each of the table's peers that `has` something. Each lane of a warp looks after one.
fn mask(table: &Table, has: fn(&Neighbour) -> bool) -> Option<u32> {
    let peers = Some(&table.neighbours).filter(|peers| peers.len() <= ROUND_RANKS)?;
    Some((peers.iter().rev()).fold(0, |mask, peer| mask << 1 | u32::from(has(peer))))
}

impl Rounds {
    /// The rounds of `rank`, and the operands that they must be pointed at.
    pub(crate) fn of(plan: &Plan, rank: usize) -> Option<(Self, Vec<RoundOperand>)> {
        let table = plan.members.is_none().then(|| &plan.staged.tables[rank])?;
        let operands = table
            .rounds()
            .filter(|_| plan.summary.staged.depth < u16::MAX.into())?;
        let exists = |side: &[RoundOperand]| side.iter().map(|it| u32::from(it.exists)).sum();
        let rounds = Self {
            width: operands.chunks(ROUND_OPERANDS).map(exists).max()?,
            slots: operands.len() as u32,
            fills: mask(table, |peer| peer.fills_to > 0)?,
            needs_progress: mask(table, |peer| peer.needs_progress != 0)?,
            ..Self::default()
        };
        Some((rounds, operands))
    }
}

impl RoundRemotes {
    /// Those of `rank`, which has rounds of these `operands`, and the steps that they must be pointed at.
    pub(crate) fn of(
        plan: &Plan,
        rank: usize,
        operands: &[RoundOperand],
    ) -> (Self, Vec<RoundStep>) {
        let (lanes, mut remotes) = (ROUND_RANKS, Self::default());
        let rounds = operands.len() / (2 * ROUND_OPERANDS);
        let table = plan.staged.tables.get(rank).filter(|_| rounds > 0);
        let mut steps = Vec::new();
        for remote in table.iter().flat_map(|table| &table.remotes) {
            steps.resize(rounds * lanes, RoundStep::default());
            remotes.peers |= 1 << remote.peer;
            remotes.fills |= u32::from(!remote.fills.is_empty()) << remote.peer;
            remotes.reads |= u32::from(!remote.reads.is_empty()) << remote.peer;
            let own = remote.steps(operands, plan.summary.staged.depth as u16 + 1);
            for (round, step) in own.into_iter().enumerate() {
                remotes.awaiting_rounds |= u32::from(step.awaited != 0) << round;
                remotes.announcing_rounds |= u32::from(step.progress != 0) << round;
                steps[round * lanes + remote.peer] = step;
            }
        }
        (remotes, steps)
    }
}

impl DirectRound {
    /// The shared memory of a block, which holds an address for each slot, and a mask.
    pub(crate) const SHARED_BYTES: u32 = (2 * ROUND_OPERANDS as u32 + 1) * 8;

    /// The round of `rank`, and the operands that it must be pointed at.
    pub(crate) fn of(plan: &Plan, rank: usize) -> Option<(Self, Vec<RoundOperand>)> {
        let table = (plan.members.is_none()).then(|| plan.table(Protocol::Direct, rank))?;
        let class_index = table.tasks.first().map_or(0, |task| task.class_index);
        // A shape loads all its sources, so a rank without tasks has a round of no copies.
        let absent = RoundOperand {
            round: u32::from(COPIES) << SHAPE_SHIFT,
            ..RoundOperand::default()
        };
        let operands = match table.tasks.is_empty() {
            true => vec![absent; 2 * ROUND_OPERANDS],
            false => table.rounds()?,
        };
        let form = plan.summary.form(Protocol::Direct);
        let round = Self {
            word: operands[0].round,
            class_index,
            sources: (operands[..ROUND_OPERANDS].iter())
                .map(|it| u32::from(it.exists))
                .sum(),
            needs_progress: mask(table, |peer| peer.needs_progress != 0)?,
            accesses_us: mask(table, |peer| peer.accesses_us != 0)?,
            // A source that several ranks read, as a broadcast's, must stay for the last of them.
            evicts_early: (form.workload.total.buffer == form.workload.footprint).into(),
            ..Self::default()
        };
        let is_one_round = form.depth == 0
            && operands.len() == 2 * ROUND_OPERANDS
            && (table.tasks.iter()).all(|task| task.class_index == class_index);
        is_one_round.then_some((round, operands))
    }
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Rank, Request, verify};

    use super::*;

    /// The short kernel skips the slots beyond the width.
    #[test]
    fn the_width_of_rounds_ends_at_their_last_operand() {
        for (algorithm, ranks, width) in [
            (Algorithm::Ring, 8, 2),
            (Algorithm::AllPairs, 4, 4),
            (Algorithm::AllPairs, 5, 5),
        ] {
            let request = Request::new(Collective::AllReduce, ranks);
            let schedule = verify(algorithm.generate(&request).unwrap()).unwrap();
            let (rounds, operands) = Rounds::of(&Plan::new(&schedule, false), 1).unwrap();
            let places = operands.iter().enumerate().filter(|it| it.1.exists != 0);
            let last = places.map(|it| it.0 % ROUND_OPERANDS).max();
            assert_eq!((rounds.width, last), (width, Some(width as usize - 1)));
        }
    }

    #[test]
    fn only_sources_that_are_read_once_may_leave_the_cache_early() {
        for (algorithm, collective, is_read_once) in [
            (Algorithm::AllPairs, Collective::AllReduce, true),
            (Algorithm::AllPairs, Collective::AllGather, true),
            (Algorithm::AllPairs, Collective::ReduceScatter, true),
            (Algorithm::AllPairs, Collective::AllToAll, true),
            (Algorithm::Hierarchical, Collective::Reduce, true),
            (Algorithm::AllPairs, Collective::Broadcast, false),
        ] {
            let schedule = algorithm.generate(&Request::new(collective, 4)).unwrap();
            let plan = Plan::new(&verify(schedule).unwrap(), false);
            let (round, _) = DirectRound::of(&plan, 1).unwrap();
            assert_eq!(round.evicts_early != 0, is_read_once, "{collective}");
        }
    }

    /// The kernel loads each source of a shape without asking whether it exists.
    #[test]
    fn a_direct_round_has_every_source_of_its_shape() {
        let (mut with_shapes, mut without_tasks) = (0, 0);
        for (collective, ranks) in (Collective::ALL.into_iter())
            .filter(|&it| Algorithm::AllPairs.serves(it))
            .flat_map(|it| [1, 2, 5, 8].map(|ranks| (it, ranks)))
        {
            let request = Request::new(collective, ranks).with_root(Rank(ranks / 2));
            let schedule = Algorithm::AllPairs.generate(&request).unwrap();
            let plan = Plan::new(&verify(schedule).unwrap(), false);
            for (round, operands) in (0..ranks as usize).filter_map(|it| DirectRound::of(&plan, it))
            {
                let shape = (round.word >> SHAPE_SHIFT) as usize;
                let exists = |first, count| operands[first..][..count].iter().map(|it| it.exists);
                if shape == usize::from(COPIES) {
                    assert!(exists(0, ROUND_OPERANDS).eq(exists(ROUND_OPERANDS, ROUND_OPERANDS)));
                    without_tasks += usize::from(round.sources == 0);
                } else {
                    assert!(exists(0, plan.shapes[shape].sources()).all(|it| it == 1));
                    with_shapes += 1;
                }
            }
        }
        assert!(with_shapes > 0 && without_tasks > 0);
    }
}
