//! Which calls need not wait for the network to take their data.
//!
//! A *series* is consecutive calls, in one graph or in none, that post to the same mailboxes: collectives
//! with the same tables and blocks, or groups that send to the same peers on as many channels. Its last
//! call's wait covers them all. That saves the others a round trip to the proxy, and keeps the link busy
//! between them. Kernels see only the latest series of each kind, so the calls of older ones wait.

use std::ops::Range;

use super::group::{Queues, channels_used};
use super::schedule::{Launch, Prepared};

/// A rank's latest series of each kind.
#[derive(Default)]
pub struct Series {
    collectives: Latest<(u64, Range<u32>)>,
    groups: Latest<Vec<(u32, u64)>>,
    /// How many groups have had a number.
    numbered_groups: u64,
}

#[derive(Default)]
struct Latest<Mailboxes> {
    capture: Option<u64>,
    mailboxes: Mailboxes,
    /// The low bits of the numbers of its first and last call.
    first: u32,
    last: u32,
}

impl<Mailboxes: PartialEq> Latest<Mailboxes> {
    fn add(&mut self, number: u64, capture: Option<u64>, mailboxes: Mailboxes) -> u64 {
        let number = number as u32;
        let is_alike = capture == self.capture && mailboxes == self.mailboxes;
        if !is_alike || number != self.last.wrapping_add(1) {
            (self.capture, self.mailboxes, self.first) = (capture, mailboxes, number);
        }
        self.last = number;
        u64::from(self.first) << 32 | u64::from(self.last)
    }
}

/// Each peer that a group sends to over a network, and on how many channels.
fn remote_sends(queues: &Queues) -> impl Iterator<Item = (u32, u64)> {
    (queues.iter())
        .filter(|queue| queue[0].is_remote != 0 && queue[0].sends != 0)
        .map(|queue| (queue[0].peer, channels_used(queue)))
}

impl Series {
    /// Notes a collective that has been launched, perhaps into a `capture`. If it has network links, this gives the
    /// new [`RankReport::series`](oxccl_transports::RankReport::series).
    pub fn note(&mut self, prepared: &Prepared, capture: Option<u64>) -> Option<u64> {
        (prepared.launch.network.peers > 0).then(|| self.add_collective(&prepared.launch, capture))
    }

    fn add_collective(&mut self, launch: &Launch, capture: Option<u64>) -> u64 {
        let mailboxes = (launch.fallback.table, launch.block_range());
        (self.collectives).add(launch.wait.call[0], capture, mailboxes)
    }

    /// Numbers a group that is about to be launched, if it sends over a network.
    pub fn number(&mut self, queues: &mut Queues) {
        if remote_sends(queues).next().is_some() {
            self.numbered_groups += 1;
            queues.number = self.numbered_groups;
        }
    }

    /// Notes a group that has been launched. If it has a number, this gives the new
    /// [`RankReport::group_series`](oxccl_transports::RankReport::group_series).
    pub fn note_group(&mut self, queues: &Queues, capture: Option<u64>) -> Option<u64> {
        (queues.number != 0)
            .then(|| (self.groups).add(queues.number, capture, remote_sends(queues).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::group::Message;
    use super::*;

    #[test]
    fn a_series_ends_at_other_mailboxes_another_graph_or_a_gap() {
        let mut latest = Latest::default();
        for (number, capture, mailboxes, first) in [
            (1, None, 4, 1),
            (2, None, 4, 1),
            (3, None, 2, 3),
            (4, None, 2, 3),
            (6, None, 2, 6),
            (7, Some(1), 2, 7),
            (8, Some(1), 2, 7),
            (9, Some(2), 2, 9),
            (10, None, 2, 10),
        ] {
            assert_eq!(latest.add(number, capture, mailboxes), first << 32 | number);
        }
    }

    #[test]
    fn a_series_of_collectives_ends_at_other_tables_other_blocks_or_a_gap() {
        let mut series = Series::default();
        for (number, tables, blocks, first) in [
            (1, 64, 4, 1),
            (2, 64, 4, 1),
            (3, 128, 4, 3),
            (4, 128, 2, 4),
            (5, 128, 2, 4),
            (7, 128, 2, 7),
        ] {
            let mut launch = Launch::default();
            (launch.wait.call[0], launch.fallback.table) = (number, tables);
            launch.blocks = blocks;
            assert_eq!(series.add_collective(&launch, None), first << 32 | number);
        }
    }

    #[test]
    fn only_sends_over_a_network_count_in_a_series_of_groups() {
        let mut series = Series::default();
        for ((sends, is_remote), peer, bytes, expected) in [
            ((1, 1), 1, 100, Some((1, 1))),
            ((0, 1), 2, 100, None),
            ((1, 0), 2, 100, None),
            ((1, 1), 1, 512, Some((1, 2))),
            ((1, 1), 1, 513, Some((3, 3))),
            ((1, 1), 2, 513, Some((4, 4))),
        ] {
            let mut queues = Queues::default();
            queues.messages.push(Message {
                sends,
                is_remote,
                peer,
                bytes,
                fragment_bytes: 512,
                ..Message::default()
            });
            series.number(&mut queues);
            let found = series.note_group(&queues, None);
            assert_eq!(found.map(|it| (it >> 32, it as u32)), expected);
        }
    }
}
