//! Which calls need not wait for the network to take their data.
//!
//! A *series* is consecutive calls, on one stream and in one graph or none, that post to the same mailboxes:
//! collectives with the same tables and blocks, or groups that send to the same peers on as many channels. Its last
//! call's wait covers them all. That saves the others a round trip to the proxy, and keeps the link busy
//! between them. Kernels see only the latest series of each kind, so the calls of older ones wait.

use std::ops::Range;

use super::group::{Queues, channels_used};
use super::schedule::{Launch, Prepared};

/// The most calls in a series. Kernels compare the low bits of numbers, so one series must not span them all.
const MOST_CALLS: u32 = 1 << 16;

/// What tells a stream from others, and the capture that it is in.
type StreamAndCapture = (usize, Option<u64>);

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
    stream: StreamAndCapture,
    mailboxes: Mailboxes,
    /// The low bits of the numbers of its first and last call.
    first: u32,
    last: u32,
}

impl<Mailboxes: PartialEq> Latest<Mailboxes> {
    fn add(&mut self, number: u64, stream: StreamAndCapture, mailboxes: Mailboxes) -> u64 {
        let number = number as u32;
        let is_alike = stream == self.stream && mailboxes == self.mailboxes;
        let has_room = number.wrapping_sub(self.first) < MOST_CALLS;
        if !is_alike || !has_room || number != self.last.wrapping_add(1) {
            (self.stream, self.mailboxes, self.first) = (stream, mailboxes, number);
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
    /// Notes a collective that has been launched. If it has network links, this gives the
    /// new [`RankReport::series`](oxccl_transports::RankReport::series).
    pub fn note(&mut self, prepared: &Prepared, stream: StreamAndCapture) -> Option<u64> {
        (prepared.launch.network.peers > 0).then(|| self.add_collective(&prepared.launch, stream))
    }

    fn add_collective(&mut self, launch: &Launch, stream: StreamAndCapture) -> u64 {
        let mailboxes = (launch.fallback.table, launch.block_range());
        (self.collectives).add(launch.wait.call[0], stream, mailboxes)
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
    pub fn note_group(&mut self, queues: &Queues, stream: StreamAndCapture) -> Option<u64> {
        (queues.number != 0)
            .then(|| (self.groups).add(queues.number, stream, remote_sends(queues).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::group::Message;
    use super::*;

    #[test]
    fn a_series_ends_at_other_mailboxes_another_stream_or_graph_or_a_gap() {
        let mut latest = Latest::default();
        for (number, stream, mailboxes, first) in [
            (1, (0, None), 4, 1),
            (2, (0, None), 4, 1),
            (3, (0, None), 2, 3),
            (4, (0, None), 2, 3),
            (6, (0, None), 2, 6),
            (7, (0, Some(1)), 2, 7),
            (8, (0, Some(1)), 2, 7),
            (9, (0, Some(2)), 2, 9),
            (10, (0, None), 2, 10),
            (11, (8, None), 2, 11),
        ] {
            assert_eq!(latest.add(number, stream, mailboxes), first << 32 | number);
        }
    }

    #[test]
    fn a_series_has_a_limit_also_where_the_low_bits_wrap() {
        let (mut latest, start) = (Latest::default(), u64::from(u32::MAX) - 5);
        for index in 0..3 * u64::from(MOST_CALLS) {
            let series = latest.add(start + index, (0, None), 1);
            let earlier = (series as u32).wrapping_sub((series >> 32) as u32);
            assert_eq!(earlier, index as u32 % MOST_CALLS);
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
            assert_eq!(
                series.add_collective(&launch, (0, None)),
                first << 32 | number
            );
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
            let found = series.note_group(&queues, (0, None));
            assert_eq!(found.map(|it| (it >> 32, it as u32)), expected);
        }
    }
}
