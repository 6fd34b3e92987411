//! The arguments of one rank's group of sends and receives.

use std::time::Duration;

use oxccl_transports::link::CHANNEL_BYTES;
use oxccl_transports::{Mesh, device_struct};

use super::{COUNT_SHIFT, MAX_THREADS, SHARED_BYTES, VETO, WAITING_BLOCKS, WARP, WaitContext};

/// Slots in a channel's FIFO.
pub(crate) const SLOTS: u64 = 2;
/// Data in one slot. Flags take as much again.
pub(crate) const SLOT_BYTES: u64 = CHANNEL_BYTES / SLOTS / 2;
/// Messages that fit into the kernel's argument.
pub(crate) const INLINE_MESSAGES: usize = 16;
/// From this length on, saving the staging copy is worth sending a receive address.
const LONG_BYTES: u64 = 256 << 10;
// The flags of a shorter message hold its whole length.
const _: () = assert!(LONG_BYTES < 1 << (2 * (COUNT_SHIFT - 1)));
/// The least data for which another channel is used.
const PART_BYTES: u64 = 1024;
/// How many channels' FIFOs make one ring, on the other links of a communicator with network links.
const CHANNELS_PER_RING: u64 = 8;
/// The most blocks for each queue that wait for a peer which has yet to post its end.
const QUEUE_WAITING_BLOCKS: u32 = 8;
/// What one block moves in a small part of [`LATE_PEER`](crate::timeouts::LATE_PEER).
const BYTES_PER_WAITING_BLOCK: u64 = 2 << 20;
/// The size of the kernel's `Subqueue`.
const SUBQUEUE_BYTES: u32 = 24;
const SUBQUEUES_PER_BLOCK: u32 = SHARED_BYTES / SUBQUEUE_BYTES;

/// Which way a [`Transfer`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Recv,
}

/// One send or receive. Those between two ranks pair up in order, and must be equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Which way it goes.
    pub direction: Direction,
    /// The other rank, which may be the rank itself.
    pub peer: usize,
    /// Where the data is, or goes.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
}

device_struct! {
    /// A transfer in its *queue*: those with one peer and direction, in order.
    pub(crate) struct Message {
        address: u64,
        bytes: u64,
        /// The bytes that each channel carries.
        part_bytes: u64,
        inbox: u64,
        outbox: u64,
        /// For a long receive: where the peer sees the buffer, or [`VETO`] if it may not touch it.
        recv_address: u64,
        peer: u32,
        /// The transfer's place in the group as the caller wrote it.
        position: u32,
        first_of_queue: u32,
        /// How many subqueues the queues before its own have.
        first_subqueue: u32,
        sends: u8,
        is_long: u8,
        ends_queue: u8,
        unused: u8,
        /// The length of each channel's ring, in a communicator with network links.
        ring_bytes: u32,
    }

    /// The kernel's argument.
    pub(crate) struct Group {
        /// The address of all messages, if they are too many for `messages`.
        overflow: u64,
        channels: u64,
        channel_fifos: u64,
        wait: WaitContext,
        count: u32,
        subqueues: u32,
        admits_early: u32,
        waiting_blocks: u32,
        messages: [Message; INLINE_MESSAGES],
    }
}

/// How many channels carry a part of some message of `queue`.
pub(crate) fn channels_used(queue: &[Message]) -> u64 {
    let parts = queue.iter().map(|it| it.bytes.div_ceil(it.part_bytes));
    parts.max().unwrap_or(0)
}

/// A group sorted into queues. It keeps its memory from one group to the next.
#[derive(Clone, Debug, Default)]
pub struct Queues {
    /// Whether channels are rings of plain bytes. [`Self::fill`] sets it for a mesh with network links.
    pub uses_rings: bool,
    pub(crate) messages: Vec<Message>,
    subqueues: u32,
    blocks: u32,
    /// The blocks that stay if no peer comes soon.
    waiting_blocks: u32,
}

impl Queues {
    /// The most channels that a link can have if one block must be able to track all their subqueues.
    pub fn max_channels(ranks: usize, blocks: u32) -> u32 {
        let subqueues = blocks * SUBQUEUES_PER_BLOCK;
        (subqueues / (2 * ranks as u32)).clamp(1, blocks * MAX_THREADS / WARP)
    }

    /// Sorts `rank`'s next group into queues. `recv_address` says where a receive's peer may fill its buffer.
    pub fn fill(
        &mut self,
        transfers: &[Transfer],
        mesh: &Mesh,
        rank: usize,
        recv_address: impl Fn(&Transfer) -> Option<u64>,
    ) {
        self.uses_rings |= mesh.has_network();
        let (fifos, has_rings) = (u64::from(mesh.layout().channel_count), self.uses_rings);
        let message = |(position, transfer): (u32, &Transfer)| {
            let (route, bytes) = (mesh.route(rank, transfer.peer), transfer.bytes as u64);
            let sends = transfer.direction == Direction::Send;
            let channels = match has_rings {
                true if mesh.is_remote(transfer.peer) => 1,
                true => fifos.div_ceil(CHANNELS_PER_RING),
                false => fifos,
            };
            let is_long = !has_rings && bytes > LONG_BYTES.min(channels * SLOT_BYTES);
            let least_part = if is_long { 4 * PART_BYTES } else { PART_BYTES };
            Message {
                address: transfer.address,
                bytes,
                part_bytes: bytes
                    .div_ceil(channels)
                    .next_multiple_of(512)
                    .max(least_part),
                inbox: route.inbox,
                outbox: route.outbox,
                peer: transfer.peer as u32,
                position,
                sends: sends.into(),
                is_long: is_long.into(),
                recv_address: match is_long && !sends {
                    true => recv_address(transfer).unwrap_or(VETO),
                    false => 0,
                },
                ring_bytes: (fifos / channels * CHANNEL_BYTES) as u32,
                ..Message::default()
            }
        };
        let not_empty = (0..)
            .zip(transfers)
            .filter(|(_, transfer)| transfer.bytes > 0);
        self.messages.clear();
        self.messages.extend(not_empty.map(message));
        // A warp starts with what its peers wait for: receive addresses, then data. Each rank begins with the
        // peer after it.
        let ranks = mesh.ranks() as u32;
        let queue =
            |message: &Message| (message.sends, (message.peer + ranks - rank as u32) % ranks);
        let long = self.messages.iter().any(|message| message.is_long != 0);
        self.messages.sort_unstable_by_key(|message| {
            let (sends, distance) = queue(message);
            ((sends != 0) == long, distance, message.position)
        });

        self.subqueues = 0;
        let (mut first_of_queue, mut queue_count) = (0, 0);
        for messages in self.messages.chunk_by_mut(|a, b| queue(a) == queue(b)) {
            for message in messages.iter_mut() {
                (message.first_of_queue, message.first_subqueue) = (first_of_queue, self.subqueues);
            }
            messages[messages.len() - 1].ends_queue = 1;
            first_of_queue += messages.len() as u32;
            self.subqueues += channels_used(messages) as u32;
            queue_count += 1;
        }
        // A short message needs no word from its other end, so a group that starts with one cannot tell
        // whether its peers are late. With several peers, one may come and another not.
        let mut queues = (self.messages).chunk_by(|a, b| a.first_of_queue == b.first_of_queue);
        let can_tell = queues.all(|queue| queue[0].is_long != 0);
        let has_one_peer = (self.messages.iter()).all(|it| it.peer == self.messages[0].peer);
        let (total, few) = (self.bytes(), QUEUE_WAITING_BLOCKS * queue_count);
        let most = match total <= u64::from(queue_count) * BYTES_PER_WAITING_BLOCK && !has_rings {
            true => few.min(WAITING_BLOCKS),
            false if can_tell && has_one_peer => u32::MAX,
            false => WAITING_BLOCKS,
        };
        let wanted = self.subqueues.div_ceil(MAX_THREADS / WARP);
        self.blocks = wanted.min(most).min(mesh.layout().block_count);
        self.waiting_blocks = match self.blocks > few && can_tell {
            true => (total.div_ceil(BYTES_PER_WAITING_BLOCK).min(few.into()) as u32)
                .max(self.subqueues.div_ceil(SUBQUEUES_PER_BLOCK)),
            false => self.blocks,
        };
    }

    /// The messages of each queue.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &[Message]> {
        (self.messages).chunk_by(|a, b| a.first_of_queue == b.first_of_queue)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let lengths = self.messages.iter().map(|message| message.bytes);
        lengths.fold(0, u64::saturating_add)
    }

    /// Whether nothing moves.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Whether long messages go straight into their receivers' buffers, as far as this rank knows.
    pub fn is_direct(&self) -> bool {
        let any = |test: fn(&Message) -> bool| self.messages.iter().any(test);
        any(|message| message.is_long != 0) && !any(|message| message.recv_address == VETO)
    }

    /// The blocks that the group runs on.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    pub(crate) fn threads(&self) -> u32 {
        (self.subqueues * WARP).min(MAX_THREADS)
    }

    pub(crate) fn shared_bytes(&self) -> u32 {
        let warps = self.threads() / WARP;
        self.subqueues.div_ceil(self.waiting_blocks * warps) * warps * SUBQUEUE_BYTES
    }

    /// The kernel's argument, still without its messages.
    pub(crate) fn group(&self, mesh: &Mesh, rank: usize, timeout: Duration) -> Group {
        let layout = mesh.layout();
        Group {
            channels: layout.channels,
            channel_fifos: layout.channel_fifos,
            wait: WaitContext::new(mesh, rank, timeout),
            count: self.messages.len() as u32,
            subqueues: self.subqueues,
            waiting_blocks: self.waiting_blocks,
            ..Group::default()
        }
    }
}
