//! A plan's rounds, as the short kernel takes them.

use oxccl_transports::device_struct;

use super::WARP;
use crate::Plan;
use crate::plan::neighbour::Neighbour;
use crate::plan::rounds::RoundOperand;

device_struct! {
    /// One rank's rounds of a plan. With no slots, the short kernel cannot run it.
    pub(crate) struct Rounds {
        /// The address of a [`RoundOperand`] for each slot.
        operands: u64,
        slots: u32,
        /// A bit for each peer whose cells the rank fills, and for each that needs its progress.
        fills: u32,
        needs_progress: u32,
        unused: u32,
    }
}

impl Rounds {
    /// The rounds of `rank`, and the operands that they must be pointed at. Each lane of a warp looks
    /// after one peer.
    pub(crate) fn of(plan: &Plan, rank: usize) -> Option<(Self, Vec<RoundOperand>)> {
        let table = (plan.members.is_none().then(|| &plan.staged.tables[rank]))
            .filter(|it| it.neighbours.len() <= WARP as usize)?;
        let mask = |has: fn(&Neighbour) -> bool| {
            (table.neighbours.iter().rev()).fold(0, |mask, peer| mask << 1 | u32::from(has(peer)))
        };
        let operands = table.rounds()?;
        let rounds = Self {
            slots: operands.len() as u32,
            fills: mask(|peer| peer.fills_to > 0),
            needs_progress: mask(|peer| peer.needs_progress != 0),
            ..Self::default()
        };
        Some((rounds, operands))
    }
}
