//! The arguments of one rank's group of sends and receives.

use std::ops::Range;
use std::time::Duration;

use oxccl_transports::link::CHANNEL_BYTES;
use oxccl_transports::{LinkKind, Mesh, Transport, device_struct};

use super::{COUNT_SHIFT, MAX_THREADS, SHARED_BYTES, VETO, WAITING_BLOCKS, WARP, WaitContext};
use crate::plan::Extent;
use crate::types::Protocol;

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
/// The most channels with slots: enough for a short message to take one slot of each.
const SLOT_CHANNELS: u64 = LONG_BYTES / SLOT_BYTES;
/// The most channels with slots that a link has for each of the others.
const SLOT_CHANNELS_PER_RING_CHANNEL: u64 = 4;
/// The channels in one rank's links within its node, but for those that rings add.
const ALL_CHANNELS: u64 = 2048;
/// Fragments start on multiples of this.
const FRAGMENT_ALIGNMENT: u64 = 512;
/// The least data for which another channel is used.
const FRAGMENT_BYTES: u64 = 1024;
/// The channels that a short message takes before its fragments grow to whole slots.
const SHORT_FRAGMENTS: u64 = 32;
/// What a warp has in flight when it copies.
pub(crate) const BATCH_BYTES: u64 = 8 << 10;
/// The shortest fragment of a long message. Each fragment costs a fence.
const LONG_FRAGMENT_BYTES: u64 = BATCH_BYTES;
/// Until its fragments are this long, a message takes only half of the channels, which saves fences.
const WIDE_FRAGMENT_BYTES: u64 = 64 << 10;
/// A ring's counts advance by lines, so that neither a length nor a ragged message misaligns it.
pub(crate) const LINE_BYTES: u64 = 128;
/// How many channels' FIFOs make one ring. Longer rings need fewer fences, and employ fewer warps.
const CHANNELS_PER_RING: u64 = 2;
/// The shortest fragment of a message on a network link. Each fragment costs the proxies a write and two flags.
const NETWORK_FRAGMENT_BYTES: u64 = 16 << 10;
/// The same for a socket, where each fragment also costs a read, and the most rings that such a link uses.
/// A few warps keep up with a core, whose copies are faster the less memory they go round.
const SOCKET_FRAGMENT_BYTES: u64 = 64 << 10;
const SOCKET_RINGS: u32 = 4;
/// The data that a group sends, or receives from a network, for each block that it takes.
const COPIED_BYTES_PER_BLOCK: u64 = 32 << 10;
/// A group that both sends and receives waits as a collective does, up to this many bytes in all.
/// Asking whether its peer is there would cost more than further blocks gain.
const EXCHANGE_BYTES: u64 = 16 << 20;
/// The most blocks for each queue that wait for a peer which has yet to post its end.
const QUEUE_WAITING_BLOCKS: u32 = 8;
/// What one block moves in a small part of [`LATE_PEER`](crate::timeouts::LATE_PEER).
const BYTES_PER_WAITING_BLOCK: u64 = 2 << 20;
/// From this many sent bytes on, a group's warps draw the batches of a queue's only message from a counter.
const DRAWN_BYTES: u64 = 16 << 20;
/// A group with more messages than this draws no batches.
pub(crate) const BATCH_COUNTERS: usize = 4096;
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
        fragment_bytes: u64,
        /// The bytes that each ring carries, if the message goes through rings.
        ring_fragment_bytes: u64,
        inbox: u64,
        /// On a network link: what the offsets of the message's rings count from, in either direction.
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
        is_remote: u8,
        /// The length of each ring.
        ring_bytes: u32,
    }

    /// The rings of one link.
    pub(crate) struct Rings {
        /// How many a message may use.
        rings: u32,
        ring_bytes: u32,
        /// The least data for which another ring is used.
        least_fragment_bytes: u64,
    }

    /// The kernel's argument.
    pub(crate) struct Group {
        /// The address of all messages, if they are too many for `messages`.
        overflow: u64,
        channels: u64,
        channel_fifos: u64,
        stale_word: u64,
        /// The address of a count of batches for each message, or 0 if each channel copies its own fragment.
        batch_counters: u64,
        /// Its number in a [series](super::series), or 0 if it sends nothing over a network.
        number: u64,
        wait: WaitContext,
        count: u32,
        subqueues: u32,
        admits_early: u32,
        /// Whether the next kernel stays out until a receive address has come. A wide group that
        /// waits for its peers would otherwise hold twice its SMs.
        admits_after_address: u32,
        waiting_blocks: u32,
        /// The channel whose counters and FIFO the first ring has, and the rings of a link within a node.
        first_ring: u32,
        rings: u32,
        /// Not 0 if the group is long. The cache then keeps only those bytes of the rings that have yet to be read.
        is_long: u32,
        messages: [Message; INLINE_MESSAGES],
    }
}

/// How many channels carry a fragment of some message of `queue`.
pub(crate) fn channels_used(queue: &[Message]) -> u64 {
    let fragments = queue.iter().map(|it| it.bytes.div_ceil(it.fragment_bytes));
    fragments.max().unwrap_or(0)
}

/// The most channels that a queue can use if one block must be able to track all their subqueues.
fn trackable_channels(ranks: usize, blocks: u32) -> u64 {
    let subqueues = blocks * SUBQUEUES_PER_BLOCK;
    ((subqueues / (2 * ranks as u32)).clamp(1, blocks * MAX_THREADS / WARP)).into()
}

/// How many of a link's `channels` have slots.
fn slot_channels(channels: u64) -> u64 {
    SLOT_CHANNELS.min(channels - channels.div_ceil(SLOT_CHANNELS_PER_RING_CHANNEL + 1))
}

/// How many of a link's channels a queue may use.
fn usable_channels(mesh: &Mesh) -> u64 {
    let layout = mesh.layout();
    u64::from(layout.channel_count).min(trackable_channels(mesh.ranks(), layout.block_count))
}

/// How many of a network link's channels it may use. Each has a ring.
fn network_channels(mesh: &Mesh) -> u64 {
    usable_channels(mesh).min(mesh.layout().of_network().channel_count.into())
}

/// The length of the fragments if at most so many `channels` carry `bytes`.
fn fragment_bytes(bytes: u64, channels: u64, least: u64) -> u64 {
    bytes
        .div_ceil(channels)
        .max(least)
        .next_multiple_of(FRAGMENT_ALIGNMENT)
}

impl Rings {
    /// The channel whose counters and FIFO the first ring of a link within a node has.
    pub(crate) fn first(mesh: &Mesh) -> u64 {
        slot_channels(mesh.layout().channel_count.into())
    }

    /// The rings of a link within a node.
    pub(crate) fn local(mesh: &Mesh) -> Self {
        let channels = u64::from(mesh.layout().channel_count) - Self::first(mesh);
        let rings = (channels / CHANNELS_PER_RING).clamp(1, usable_channels(mesh));
        Self {
            rings: rings as u32,
            ring_bytes: (channels / rings * CHANNEL_BYTES) as u32,
            least_fragment_bytes: LONG_FRAGMENT_BYTES,
        }
    }

    /// The rings of a network link.
    pub(crate) fn remote(mesh: &Mesh) -> Self {
        let layout = mesh.layout().of_network();
        let (most, least_fragment_bytes) = match mesh.has(LinkKind::Tcp) {
            true => (SOCKET_RINGS, SOCKET_FRAGMENT_BYTES),
            false => (u32::MAX, NETWORK_FRAGMENT_BYTES),
        };
        Self {
            rings: most.min(network_channels(mesh) as u32),
            ring_bytes: layout.channel_bytes() as u32,
            least_fragment_bytes,
        }
    }

    /// What each ring carries of a message.
    pub(crate) fn fragment_bytes(&self, bytes: u64) -> u64 {
        fragment_bytes(bytes, self.rings.into(), self.least_fragment_bytes)
    }

    /// The same for a send on a network link. One that fits into all the link's rings, with a head in
    /// each, is cut so that it does. It then ends without its receive, which ungrouped exchanges need.
    fn remote_fragment_bytes(&self, bytes: u64, mesh: &Mesh) -> u64 {
        let longest = u64::from(self.ring_bytes) - FRAGMENT_ALIGNMENT;
        match bytes <= network_channels(mesh) * longest {
            true => self.fragment_bytes(bytes).min(longest),
            false => self.fragment_bytes(bytes),
        }
    }
}

/// A group sorted into queues. It keeps its memory from one group to the next.
#[derive(Clone, Debug, Default)]
pub struct Queues {
    /// As in [`Buffers`](crate::Buffers).
    pub stale_word: u64,
    pub(crate) messages: Vec<Message>,
    /// As in [`Group`].
    pub(crate) number: u64,
    /// The channels before this one have slots, and the FIFOs of the others make up the rings.
    pub(crate) first_ring: u64,
    rings: u64,
    subqueues: u32,
    blocks: u32,
    /// The blocks that stay if no peer comes soon.
    waiting_blocks: u32,
}

impl Queues {
    /// The channels of a link. Rings come on top of the slots, so they never shorten a short message.
    pub fn channels(ranks: usize, node_ranks: u64, blocks: u32) -> u32 {
        let wanted = trackable_channels(ranks, blocks).min(ALL_CHANNELS.div_ceil(node_ranks));
        let slots = wanted.min(SLOT_CHANNELS);
        wanted.max(slots + slots.div_ceil(SLOT_CHANNELS_PER_RING_CHANNEL)) as u32
    }

    /// Sorts `rank`'s next group into queues. Long receives offer their buffers if `is_direct`.
    pub fn fill(&mut self, transfers: &[Transfer], mesh: &Mesh, rank: usize, is_direct: bool) {
        let (usable, first_ring) = (usable_channels(mesh), Rings::first(mesh));
        let local = Rings::local(mesh);
        let rings = u64::from(local.rings);
        (self.first_ring, self.rings, self.number) = (first_ring, rings, 0);
        let message = |(position, transfer): (u32, &Transfer)| {
            let (route, bytes) = (mesh.route(rank, transfer.peer), transfer.bytes as u64);
            let sends = transfer.direction == Direction::Send;
            let fragment = |channels, least| fragment_bytes(bytes, channels, least);
            let common = Message {
                address: transfer.address,
                bytes,
                inbox: route.inbox,
                peer: transfer.peer as u32,
                position,
                sends: sends.into(),
                ..Message::default()
            };
            if mesh.is_remote(transfer.peer) {
                let remote = Rings::remote(mesh);
                let fifos = mesh.fifo_route(rank, transfer.peer);
                let fragment_bytes = remote.remote_fragment_bytes(bytes, mesh);
                return Message {
                    fragment_bytes,
                    ring_fragment_bytes: fragment_bytes,
                    outbox: if sends { fifos.outbox } else { fifos.inbox },
                    is_remote: 1,
                    ring_bytes: remote.ring_bytes,
                    ..common
                };
            }
            let is_long = bytes > LONG_BYTES.min(first_ring * SLOTS * SLOT_BYTES);
            Message {
                fragment_bytes: match is_long {
                    true => fragment(
                        (bytes / WIDE_FRAGMENT_BYTES).clamp(rings.max(usable / 2), usable),
                        LONG_FRAGMENT_BYTES,
                    ),
                    false => fragment(
                        first_ring,
                        (bytes / SHORT_FRAGMENTS).clamp(FRAGMENT_BYTES, SLOT_BYTES),
                    ),
                },
                ring_fragment_bytes: local.fragment_bytes(bytes),
                outbox: route.outbox,
                is_long: is_long.into(),
                recv_address: match is_long && !sends {
                    true if is_direct || transfer.peer == rank => transfer.address,
                    true => VETO,
                    false => 0,
                },
                ring_bytes: local.ring_bytes,
                ..common
            }
        };
        let not_empty = (0..)
            .zip(transfers)
            .filter(|(_, transfer)| transfer.bytes > 0);
        self.messages.clear();
        self.messages.extend(not_empty.map(message));
        self.sort(rank as u32, mesh.ranks() as u32);
        self.choose_blocks(mesh.layout().block_count);
    }

    /// Replaces the address of each buffer that `rank` offers to a peer by the one that the peer sees, or
    /// by a veto.
    pub fn translate(
        &mut self,
        rank: usize,
        mut seen_by: impl FnMut(usize, Range<u64>) -> Option<u64>,
    ) {
        for message in &mut self.messages {
            let (peer, start) = (message.peer as usize, message.recv_address);
            if peer != rank && start != 0 && start != VETO {
                message.recv_address = seen_by(peer, start..start + message.bytes).unwrap_or(VETO);
            }
        }
    }

    /// Orders and numbers the queues. A warp starts with what its peers wait for: receive addresses,
    /// then the data that needs none. Each rank begins with the peer after it.
    fn sort(&mut self, rank: u32, ranks: u32) {
        let queue = |message: &Message| (message.sends, (message.peer + ranks - rank) % ranks);
        (self.messages).sort_unstable_by_key(|it| (queue(it), it.position));
        for messages in self.messages.chunk_by_mut(|a, b| queue(a) == queue(b)) {
            let priority = match (messages[0].sends != 0, messages[0].is_long != 0) {
                (false, true) => 0,
                (true, false) => 1,
                (true, true) => 2,
                (false, false) => 3,
            };
            messages
                .iter_mut()
                .for_each(|it| it.first_of_queue = priority);
        }
        (self.messages).sort_unstable_by_key(|it| (it.first_of_queue, queue(it), it.position));

        self.subqueues = 0;
        let mut first_of_queue = 0;
        for messages in self.messages.chunk_by_mut(|a, b| queue(a) == queue(b)) {
            for message in messages.iter_mut() {
                (message.first_of_queue, message.first_subqueue) = (first_of_queue, self.subqueues);
            }
            messages[messages.len() - 1].ends_queue = 1;
            first_of_queue += messages.len() as u32;
            self.subqueues += channels_used(messages) as u32;
        }
    }

    fn choose_blocks(&mut self, block_count: u32) {
        // A short message needs no word from its other end, so a group that starts with one cannot tell
        // whether its peers are late. With several peers, one may come and another not.
        let can_tell = self.iter().all(|queue| queue[0].is_long != 0);
        let has_one_peer = (self.messages.iter()).all(|it| it.peer == self.messages[0].peer);
        let (queue_count, total) = (self.iter().count() as u32, self.bytes());
        let sent = self.sent_bytes();
        let is_exchange = 0 < sent && sent < total && total <= EXCHANGE_BYTES;
        let few = QUEUE_WAITING_BLOCKS * queue_count;
        let remote = self.messages.iter().filter(|it| it.is_remote != 0);
        let is_short = total <= u64::from(queue_count) * BYTES_PER_WAITING_BLOCK;
        let most = match is_short || remote.clone().next().is_some() {
            _ if is_exchange => WAITING_BLOCKS,
            true => few.min(WAITING_BLOCKS),
            false if can_tell && has_one_peer => u32::MAX,
            false => WAITING_BLOCKS,
        };
        let fetched = remote.filter(|it| it.sends == 0);
        let copied = fetched.fold(sent, |sum, it| it.bytes.saturating_add(sum));
        let for_copies = (copied / COPIED_BYTES_PER_BLOCK).min(self.subqueues.into()) as u32;
        let wanted = self.subqueues.div_ceil(MAX_THREADS / WARP).max(for_copies);
        self.blocks = wanted.min(most).min(block_count);
        self.waiting_blocks = match self.blocks > few && can_tell && !is_exchange {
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

    fn sent_bytes(&self) -> u64 {
        let sends = self.messages.iter().filter(|it| it.sends != 0);
        sends.fold(0, |sum, it| it.bytes.saturating_add(sum))
    }

    /// Whether the kernel should get its batch counters.
    pub(crate) fn draws_batches(&self) -> bool {
        self.sent_bytes() >= DRAWN_BYTES && self.messages.len() <= BATCH_COUNTERS
    }

    /// Whether nothing moves.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// How the longest messages go, as far as this rank knows. Unless `may_be_direct`, it expects
    /// its peers to veto.
    pub fn protocol(&self, may_be_direct: bool) -> Protocol {
        let any = |test: fn(&Message) -> bool| self.messages.iter().any(test);
        match any(|message| message.is_long != 0) {
            true if may_be_direct && !any(|it| it.recv_address == VETO) => Protocol::Direct,
            false if !any(|message| message.is_remote != 0) => Protocol::Ll,
            _ => Protocol::Simple,
        }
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
    pub(crate) fn group(&self, transport: &Transport, rank: usize, timeout: Duration) -> Group {
        let layout = transport.mesh.layout();
        let takes_address = (self.iter()).any(|queue| queue[0].sends != 0 && queue[0].is_long != 0);
        Group {
            admits_after_address: (takes_address && 2 * self.blocks > WAITING_BLOCKS).into(),
            stale_word: self.stale_word,
            number: self.number,
            channels: layout.channels,
            channel_fifos: layout.channel_fifos,
            wait: WaitContext::new(transport, rank, timeout),
            count: self.messages.len() as u32,
            subqueues: self.subqueues,
            waiting_blocks: self.waiting_blocks,
            first_ring: self.first_ring as u32,
            rings: self.rings as u32,
            is_long: (self.bytes() >= Extent::LONG_BYTES).into(),
            ..Group::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_transports::link::LinkLayout;

    use super::*;

    #[test]
    fn rings_take_no_slots_from_small_links() {
        for (ranks, blocks, slots) in [
            (2, 64, 128),
            (16, 32, 128),
            (32, 32, 64),
            (2, 1, 16),
            (512, 1, 2),
        ] {
            let channels = u64::from(Queues::channels(ranks, ranks as u64, blocks));
            assert_eq!(slot_channels(channels), slots);
            assert!(channels > slots);
        }
    }

    #[test]
    fn slots_and_rings_lie_apart_within_the_channels_fifos() {
        for channels in [1, 2, 3, 16, 63, 256, 683, 1024] {
            let mesh = Transport::on_cpus(2, LinkLayout::new(64, channels, 512, 512))
                .unwrap()
                .mesh;
            let fifo_bytes = mesh.layout().ll_fifos - mesh.layout().channel_fifos;
            for bytes in (0..28).flat_map(|shift| [1 << shift, (1 << shift) + 1, 3 << shift]) {
                let (direction, mut queues) = (Direction::Recv, Queues::default());
                let transfer = Transfer {
                    direction,
                    peer: 1,
                    address: 512,
                    bytes,
                };
                queues.fill(&[transfer], &mesh, 0, false);
                let (message, used) = (queues.messages[0], channels_used(&queues.messages));
                if message.is_long == 0 {
                    assert!(used <= queues.first_ring);
                    // The whole message fits, so its sender need not wait.
                    assert!(message.fragment_bytes <= SLOTS * SLOT_BYTES);
                } else {
                    let rings = message.bytes.div_ceil(message.ring_fragment_bytes);
                    let start = queues.first_ring * CHANNEL_BYTES;
                    assert!(rings <= used && used <= mesh.layout().channel_count.into());
                    assert!(start + rings * u64::from(message.ring_bytes) <= fifo_bytes);
                }
            }
        }
    }
}
