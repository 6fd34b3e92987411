//! Trials of grouped sends and receives.

use fastrand::Rng;
use oxccl::{DataType, Direction, Transfer};

use crate::{Trial, Work};

/// A send and its receive.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The sender.
    pub from: usize,
    /// The receiver.
    pub to: usize,
    /// The length.
    pub bytes: usize,
    /// Whether each end lies at a random alignment.
    pub shifted: bool,
}

/// How ranks put their sends and receives into groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// One group for each rank.
    Together,
    /// Each rank cuts the list of messages into groups at places of its own.
    Split,
}

impl Trial {
    /// One aligned message.
    pub fn of_message(ranks: usize, from: usize, to: usize, bytes: usize) -> Self {
        let message = Message {
            from,
            to,
            bytes,
            shifted: false,
        };
        Self::of_messages(ranks, &[message], Grouping::Together, 1)
    }

    /// Messages that pair up in this order. Within a group, each rank issues them in a random one.
    pub fn of_messages(ranks: usize, messages: &[Message], grouping: Grouping, seed: u64) -> Self {
        let (count, first) = (messages.len(), &messages[..messages.len().min(2)]);
        let name = format!("{count} messages from {first:?} on, {grouping:?}, seed {seed}");
        let mut trial = Self::empty(name, DataType::U8);
        // The layout follows from the messages alone, so that a graph can meet fresh data.
        let mut rng = Rng::with_seed(messages.iter().map(|each| each.bytes as u64).sum());
        let mut groups = vec![vec![Vec::new()]; ranks];
        let mut copies = Vec::new();
        for message in messages {
            for rank in [message.from, message.to] {
                if grouping == Grouping::Split && rng.u8(..3) == 0 {
                    groups[rank].push(Vec::new());
                }
            }
            let mut add_end = |rank: usize, role, direction, peer| {
                let shift = usize::from(message.shifted) * rng.usize(..16);
                let buffer = trial.add_buffer((rank, role), message.bytes, shift);
                let transfer = Transfer {
                    direction,
                    peer,
                    address: buffer.start as u64,
                    bytes: message.bytes,
                };
                insert_late(groups[rank].last_mut().unwrap(), transfer, &mut rng);
                buffer
            };
            let source = add_end(message.from, "sent message", Direction::Send, message.to);
            let sink = add_end(
                message.to,
                "received message",
                Direction::Recv,
                message.from,
            );
            copies.push((source, sink.start));
        }
        trial.fill(&mut Rng::with_seed(seed));
        trial.after = trial.before.clone();
        for (source, sink) in copies {
            trial.after.copy_within(source, sink);
        }
        let work = |groups: Vec<_>| groups.into_iter().map(Work::Group).collect();
        trial.work = groups.into_iter().map(work).collect();
        trial
    }
}

/// Puts `transfer` anywhere after those with its peer and direction.
fn insert_late(group: &mut Vec<Transfer>, transfer: Transfer, rng: &mut Rng) {
    let queue = |each: &Transfer| (each.peer, each.direction);
    let last = group
        .iter()
        .rposition(|each| queue(each) == queue(&transfer));
    let earliest = last.map_or(0, |last| last + 1);
    group.insert(rng.usize(earliest..=group.len()), transfer);
}
