//! Pairs each receiving step with the step that sends to it.

use super::steps::{PlacedBlock, StepId, Steps};
use crate::ir::{Culprit, Faults};
use crate::ir::{Finding, Rank, Refusal, StepKind, Verdict};

/// The sender, the receiver and the channel.
type Fifo = (Rank, Rank, u32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FifoSide {
    Sending,
    Receiving,
}

/// A block at one side of a connection.
struct End<'a> {
    connection: Fifo,
    side: FifoSide,
    block: &'a PlacedBlock<'a>,
}

/// For each step that receives, its sender.
pub fn pair(steps: &Steps) -> Result<Vec<Option<StepId>>, Refusal> {
    let mut ends: Vec<_> = steps.blocks.iter().flat_map(ends_of).collect();
    ends.sort_unstable_by_key(|end| (end.connection, end.side, end.block.id));

    let mut senders = vec![None; steps.len()];
    let mut faults = Faults::default();
    for ends in ends.chunk_by(|a, b| a.connection == b.connection) {
        if let Err((culprit, finding)) = pair_connection(steps, ends, &mut senders) {
            faults.add(culprit, || finding);
        }
    }
    faults.refuse_as(Verdict::Malformed)?;
    Ok(senders)
}

fn ends_of<'a>(placed: &'a PlacedBlock<'a>) -> impl Iterator<Item = End<'a>> {
    let (rank, block) = (placed.rank, placed.block);
    let end = |side, sender, receiver| End {
        connection: (sender, receiver, block.channel),
        side,
        block: placed,
    };
    let sending = block.send.map(|peer| end(FifoSide::Sending, rank, peer));
    let receiving = block.recv.map(|peer| end(FifoSide::Receiving, peer, rank));
    sending.into_iter().chain(receiving)
}

fn pair_connection(
    steps: &Steps,
    ends: &[End],
    senders: &mut [Option<StepId>],
) -> Result<(), (Culprit, Finding)> {
    let (sender, receiver, channel) = ends[0].connection;
    let connection = || format!("from rank {sender} to rank {receiver} on channel {channel}");
    if let Some([first, second]) = ends.windows(2).find(|two| two[0].side == two[1].side) {
        let (rank, a, b) = (first.block.rank, first.block.id, second.block.id);
        let text = format!(
            "rank {rank} blocks {a} and {b} share the connection {}; each needs its own channel",
            connection()
        );
        return Err((
            Culprit::default(),
            Finding::new(second.block.block.line, text),
        ));
    }

    let transfers = |side, uses: fn(StepKind) -> bool| {
        let end = ends.iter().find(|end| end.side == side);
        let ids = end.map_or(0..0, |end| end.block.steps.clone());
        ids.filter(move |&id| uses(steps.get(id).step.kind))
    };
    let mut sends = transfers(FifoSide::Sending, StepKind::sends);
    let mut receives = transfers(FifoSide::Receiving, StepKind::receives);
    let (sent, received) = (sends.clone().count(), receives.clone().count());
    let surplus = sends.clone().nth(received).or(receives.clone().nth(sent));
    if let Some(surplus) = surplus {
        let finding = steps.get(surplus).finding(format!(
            "has no partner: {}, the number of sends is {sent} and of receives {received}",
            connection()
        ));
        return Err((Culprit::steps(surplus, None), finding));
    }
    while let (Some(send), Some(receive)) = (sends.next(), receives.next()) {
        senders[receive as usize] = Some(send);
        let culprit = Culprit::steps(send, Some(receive));
        let (send, receive) = (steps.get(send), steps.get(receive));
        let (given, taken) = (send.step.count, receive.step.count);
        if given != taken {
            let finding = send.finding(format!(
                "sends cnt={given}, but its partner {receive:#} takes cnt={taken}"
            ));
            return Err((culprit, finding));
        }
    }
    Ok(())
}
