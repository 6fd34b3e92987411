//! The arguments of one rank's group of sends and receives.

use std::time::Duration;

use oxccl_transports::link::LANE_BYTES;
use oxccl_transports::{Mesh, device_struct};

use super::{COUNT_SHIFT, MAX_THREADS, SHARED_BYTES, VETO, WARP, Watch};

/// Slots in a lane's FIFO.
pub(crate) const SLOTS: u64 = 2;
/// Data in one slot. Flags take as much again.
pub(crate) const SLOT_BYTES: u64 = LANE_BYTES / SLOTS / 2;
/// Messages that fit into the kernel's argument.
pub(crate) const INLINE_MESSAGES: usize = 16;
/// From this length on, saving the staging copy is worth the receiver's offer.
const OFFER_BYTES: u64 = 256 << 10;
// The flags of a shorter message hold its whole length.
const _: () = assert!(OFFER_BYTES < 1 << (2 * (COUNT_SHIFT - 1)));
/// The least data for which another lane is used.
const PART_BYTES: u64 = 1024;
/// How many lanes' FIFOs make one ring, on the other links of a communicator with network links.
const LANES_PER_RING: u64 = 8;
/// The most blocks for each queue that wait for a peer which has yet to post its end.
const WAITING_BLOCKS: u32 = 8;
/// What one block moves in a small part of [`LATE_PEER`](crate::timeouts::LATE_PEER).
const BYTES_PER_WAITING_BLOCK: u64 = 2 << 20;
/// The size of the kernel's `Strand`.
const STRAND_BYTES: u32 = 24;
const STRANDS_PER_BLOCK: u32 = SHARED_BYTES / STRAND_BYTES;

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
        /// The bytes that each lane carries.
        part_bytes: u64,
        inbox: u64,
        outbox: u64,
        /// What a receive offers: where the peer sees the buffer, or [`VETO`] if it may not touch it.
        offer: u64,
        peer: u32,
        /// Its place in the group as the caller wrote it.
        position: u32,
        first_of_queue: u32,
        /// How many strands the queues before its own have.
        first_strand: u32,
        sends: u8,
        by_offer: u8,
        ends_queue: u8,
        unused: u8,
        /// The length of each lane's ring, in a communicator with network links.
        ring_bytes: u32,
    }

    /// The kernel's argument.
    pub(crate) struct Group {
        /// The address of all messages, if they are too many for `messages`.
        overflow: u64,
        lanes: u64,
        lane_fifos: u64,
        watch: Watch,
        count: u32,
        strands: u32,
        admits_early: u32,
        waiting_blocks: u32,
        messages: [Message; INLINE_MESSAGES],
    }
}

/// A group sorted into queues. It keeps its memory from one group to the next.
#[derive(Clone, Debug, Default)]
pub struct Queues {
    pub(crate) messages: Vec<Message>,
    strands: u32,
    blocks: u32,
    /// The blocks that stay if no peer comes soon.
    waiting_blocks: u32,
}

impl Queues {
    /// The most lanes that a link can have if one block must be able to track all their strands.
    pub fn max_lanes(ranks: usize, blocks: u32) -> u32 {
        let strands = blocks * STRANDS_PER_BLOCK;
        (strands / (2 * ranks as u32)).clamp(1, blocks * MAX_THREADS / WARP)
    }

    /// Takes on `rank`'s next group. `offer` says where a receive's peer may fill its buffer.
    pub fn fill(
        &mut self,
        transfers: &[Transfer],
        mesh: &Mesh,
        rank: usize,
        offer: impl Fn(&Transfer) -> Option<u64>,
    ) {
        let (fifos, has_rings) = (u64::from(mesh.layout().lane_count), mesh.has_network());
        let message = |(position, transfer): (u32, &Transfer)| {
            let (route, bytes) = (mesh.route(rank, transfer.peer), transfer.bytes as u64);
            let sends = transfer.direction == Direction::Send;
            let lanes = match has_rings {
                true if mesh.is_remote(transfer.peer) => 1,
                true => fifos.div_ceil(LANES_PER_RING),
                false => fifos,
            };
            let by_offer = !has_rings && bytes > OFFER_BYTES.min(lanes * SLOT_BYTES);
            let least_part = if by_offer { 4 * PART_BYTES } else { PART_BYTES };
            Message {
                address: transfer.address,
                bytes,
                part_bytes: bytes.div_ceil(lanes).next_multiple_of(512).max(least_part),
                inbox: route.inbox,
                outbox: route.outbox,
                peer: transfer.peer as u32,
                position,
                sends: sends.into(),
                by_offer: by_offer.into(),
                offer: match by_offer && !sends {
                    true => offer(transfer).unwrap_or(VETO),
                    false => 0,
                },
                ring_bytes: (fifos / lanes * LANE_BYTES) as u32,
                ..Message::default()
            }
        };
        let not_empty = (0..)
            .zip(transfers)
            .filter(|(_, transfer)| transfer.bytes > 0);
        self.messages.clear();
        self.messages.extend(not_empty.map(message));
        // A warp starts with what its peers wait for: offers, then data. Each rank begins with the
        // peer after it.
        let ranks = mesh.ranks() as u32;
        let queue =
            |message: &Message| (message.sends, (message.peer + ranks - rank as u32) % ranks);
        let long = self.messages.iter().any(|message| message.by_offer != 0);
        self.messages.sort_unstable_by_key(|message| {
            let (sends, distance) = queue(message);
            ((sends != 0) == long, distance, message.position)
        });

        self.strands = 0;
        let (mut first_of_queue, mut queue_count) = (0, 0);
        for messages in self.messages.chunk_by_mut(|a, b| queue(a) == queue(b)) {
            let mut lanes_used = 0;
            for message in messages.iter_mut() {
                (message.first_of_queue, message.first_strand) = (first_of_queue, self.strands);
                lanes_used = lanes_used.max(message.bytes.div_ceil(message.part_bytes) as u32);
            }
            messages[messages.len() - 1].ends_queue = 1;
            first_of_queue += messages.len() as u32;
            self.strands += lanes_used;
            queue_count += 1;
        }
        let total = self.bytes();
        let (most, few) = (mesh.layout().block_count, WAITING_BLOCKS * queue_count);
        let is_small = !has_rings && total <= u64::from(queue_count) * BYTES_PER_WAITING_BLOCK;
        let wanted = self.strands.div_ceil(MAX_THREADS / WARP);
        self.blocks = wanted.min(if is_small { most.min(few) } else { most });
        // A short message needs no word from its other end, so a group that starts with one cannot tell
        // whether its peers are late.
        let mut queues = (self.messages).chunk_by(|a, b| a.first_of_queue == b.first_of_queue);
        self.waiting_blocks = match self.blocks > few && queues.all(|it| it[0].by_offer != 0) {
            true => (total.div_ceil(BYTES_PER_WAITING_BLOCK).min(few.into()) as u32)
                .max(self.strands.div_ceil(STRANDS_PER_BLOCK)),
            false => self.blocks,
        };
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
        any(|message| message.by_offer != 0) && !any(|message| message.offer == VETO)
    }

    /// The blocks that it runs on.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    pub(crate) fn threads(&self) -> u32 {
        (self.strands * WARP).min(MAX_THREADS)
    }

    pub(crate) fn shared_bytes(&self) -> u32 {
        let warps = self.threads() / WARP;
        self.strands.div_ceil(self.waiting_blocks * warps) * warps * STRAND_BYTES
    }

    /// The kernel's argument, still without its messages.
    pub(crate) fn group(&self, mesh: &Mesh, rank: usize, timeout: Duration) -> Group {
        let layout = mesh.layout();
        Group {
            lanes: layout.lanes,
            lane_fifos: layout.lane_fifos,
            watch: Watch::new(mesh, rank, timeout),
            count: self.messages.len() as u32,
            strands: self.strands,
            waiting_blocks: self.waiting_blocks,
            ..Group::default()
        }
    }
}
