//! The one layout of a link.
//!
//! Every block of a kernel has its own signals and its own FIFO for each protocol, unless the link is
//! [cut off](LinkLayout::across_rails). They stay in place from call to call, whatever the schedule.
//! Grouped sends and receives have separate *channels*, because only two ranks take part in each.
//! A new link is all zeros, but for the addresses of a network channel's mailboxes.

pub mod access;
mod device_struct;
mod device_subset;
mod kind;

pub use device_struct::{DeviceField, DeviceStruct};
pub use device_subset::DeviceSubset;
pub use kind::{LinkKind, Paths};

use crate::device_struct;

/// FIFO bytes of one channel.
pub const CHANNEL_BYTES: u64 = 8192;
/// The most channels of a network link. Each has a ring, and a warp at each end, and it takes about
/// this many warps to keep up with 400 Gb/s.
const NETWORK_CHANNELS: u32 = 32;
/// The most FIFO bytes of such a channel.
const NETWORK_CHANNEL_BYTES: u64 = 1 << 20;
/// The slots of a block's FIFO in a network link. A call takes as many as it needs.
pub const FIFO_SLOTS: u32 = 8;
/// Slots start on a GPU's cache lines.
const SLOT_ALIGNMENT: u64 = 128;
/// The [`ProxyOp`]s that fit into a [`Mailbox`].
pub const MAILBOX_SLOTS: usize = 32;

device_struct! {
    /// The two links between a rank and one peer.
    pub struct Route {
        /// The address of the link that the peer writes.
        inbox: u64,
        /// The address of the link that the peer reads.
        outbox: u64,
    }

    /// Where the parts of a link lie. All links of a mesh are alike, but for the FIFOs of
    /// [network links](LinkLayout::of_network).
    pub struct LinkLayout {
        /// The offset of one [`BlockState`] for each block. [`Signals`] start at 0.
        states: u64,
        /// The offset of one [`Channel`] for each channel.
        channels: u64,
        /// The offset of the channels' FIFOs.
        channel_fifos: u64,
        /// The offset of the blocks' LL FIFOs.
        ll_fifos: u64,
        /// The offset of the blocks' LL128 FIFOs. LL128 data could pass for LL flags, so none is shared.
        ll128_fifos: u64,
        /// The offset of the blocks' Simple FIFOs.
        simple_fifos: u64,
        /// The length of the link.
        bytes: u64,
        /// The length of one LL or LL128 FIFO.
        flagged_bytes: u64,
        /// The length of one Simple FIFO.
        simple_bytes: u64,
        /// The length of one FIFO in a network link.
        network_bytes: u64,
        /// The most bytes of the blocks' FIFOs in a link [across rails](LinkLayout::across_rails).
        cross_rail_bytes: u64,
        /// How many blocks the link has signals for.
        block_count: u32,
        /// How many channels the link has.
        channel_count: u32,
    }

    /// The words that a peer's block writes for the block of the same index on this rank.
    pub struct Signals {
        /// How many ticks the peer has finished, over all calls.
        progress: u64,
        /// Written by this rank: the peer's progress at which this rank's FIFOs to it are empty.
        empty_at: u64,
        /// The peer's input, output, scalar and call hash as flagged words. Handshakes alternate
        /// between the two copies, since a peer can be one handshake ahead.
        handshake_words: [[u64; 8]; 2],
        /// The hash of the call whose data the peer has put into this link's Simple FIFO.
        call_hash: u64,
        /// Written by this rank, in a network link: one more than the rows that the peer sends in an
        /// all-to-all-v, until the block has read that.
        relayed_rows: u64,
        /// How far the peer is with a direct call that normalises in stages: the call's last `progress`,
        /// and below that the bytes that it has done.
        stage: u64,
        /// In a network link: the hash of the call that begins at each slot of the FIFO, without its top bit.
        slot_hashes: [u64; FIFO_SLOTS as usize],
        /// Keeps each block on cache lines of its own.
        unused: [u64; 3],
    }

    /// What a block remembers of one network link. It lies in the memory nearest to the block, so that a
    /// short call need not read across PCIe before it sends.
    pub struct RemoteState {
        /// The count of ops that the block has posted.
        posted: u64,
        /// How many of those it has seen taken.
        taken: u64,
        /// The peer's progress, as the block last read it.
        progress: u64,
        /// The address of the block's [`Mailbox`].
        mailbox: u64,
        /// The peer's progress at which each slot of the FIFO is empty.
        slots_empty_at: [u64; FIFO_SLOTS as usize],
        /// Keeps each block on a cache line of its own.
        unused: [u64; 4],
    }

    /// What a block remembers between calls. Only a rank's link to itself uses it.
    ///
    /// The counters live here, not in a launch's arguments, so that graphs can replay.
    pub struct BlockState {
        /// Ticks finished.
        ticks: u64,
        /// A hash of the calls finished. With the next call's signature added, it is the *call hash*.
        history: u64,
        /// Slices sent by LL, whose low bits are in its flags.
        ll_slices: u64,
        /// What `ll_slices` was when old flags were last wiped.
        ll_wiped: u64,
        /// Direct calls begun.
        handshakes: u64,
        /// Direct calls that began at this block, and ran staged after a veto.
        vetoes: u64,
        /// Non-zero once any block of the rank has given up. The counters then no longer match the
        /// peers', and later calls' inputs may be void.
        failed: u64,
        /// How many blocks of the running kernel stay on the GPU, until this block has read that.
        running_blocks: u64,
        /// The slot of the network links' FIFOs that follows those of the latest call.
        next_slot: u64,
        /// In the first block's: what a kernel has last read of [`RankReport::group_series`](crate::RankReport::group_series).
        group_series: u64,
        /// Keeps each block on a cache line of its own.
        unused: [u64; 6],
    }

    /// One channel of grouped sends and receives between a rank and a peer.
    pub struct Channel {
        /// Slots that this rank has sent. For a ring, this and the other counts of slots count lines.
        sent: u64,
        /// Receive addresses that this rank has taken from the peer.
        addresses_taken: u64,
        /// Slots that this rank has received.
        received: u64,
        /// Receive addresses that this rank has sent to the peer.
        addresses_sent: u64,
        /// From the peer: how many of this rank's slots it has emptied.
        emptied: u64,
        /// From the peer: how many lines of the ring it has filled.
        filled: u64,
        /// From the peer: the address and length of its waiting receive, as flagged words.
        recv_address: [u64; 4],
        /// For each slot, the count of slots sent from which its old flags need wiping.
        wipes_due: [u64; 2],
        /// Set by this rank's CPU in a network link: the address of the channel's [`Mailbox`] for
        /// receives, which that for sends follows.
        mailboxes: u64,
        /// From the peer, in the first channel: the number of its latest long receive, and long send.
        posted: [u64; 2],
        /// From the peer: the number of the latest receive address that it is done with.
        addresses_done: u64,
    }

    /// Bytes, a call hash and then a flag, which a proxy should write at the other end of a network link.
    ///
    /// In a [`Mailbox`] each word is doubled, plus 1 in the ring's even laps. So the words need no order
    /// among themselves, and an op without bytes needs no fence.
    pub struct ProxyOp {
        /// The bytes' offset in the link. Without bytes it may be [`Self::HOLD`] or [`Self::SEND_HELD`].
        offset: u64,
        /// Their length, which may be 0.
        bytes: u64,
        /// The flag's offset in the link, plus the bits of the bytes' [`DeviceSubset`].
        flag_offset: u64,
        /// The word to store there.
        flag: u64,
        /// The offset of one of [`Signals::slot_hashes`] if these are a call's first bytes, and otherwise 0.
        hash_offset: u64,
        /// The word to store there.
        call_hash: u64,
    }

    /// A ring of ops from one writer of a network link to its proxy.
    pub struct Mailbox {
        /// A channel's count of ops. A block has its own in its [`RemoteState`].
        posted: u64,
        /// The proxy's count of ops.
        taken: u64,
        /// How many of those the network has, bar held credits and what a closed link drops. A rank's last call
        /// waits until this covers its data, since the process may then end, and the proxy with it.
        sent: u64,
        /// Keeps the ops off the cache line of the counts.
        unused: [u64; 13],
        /// Each op lies at its count, modulo [`MAILBOX_SLOTS`].
        ops: [ProxyOp; MAILBOX_SLOTS],
    }
}

impl ProxyOp {
    /// Marks a credit that the peer does not need yet, so that the proxy may hold it.
    pub const HOLD: u64 = 1;
    /// Marks an op that writes nothing itself, but has the proxy send what it holds for the flag's offset.
    pub const SEND_HELD: u64 = 2;
}

impl LinkLayout {
    /// A link for `blocks` blocks with FIFOs of at least these lengths, and at least `channels` channels.
    pub fn new(blocks: u32, channels: u32, flagged_bytes: u64, simple_bytes: u64) -> Self {
        const ALIGNMENT: u64 = 512;
        // Flagged words and plain bytes never share a channel's FIFO.
        let channels = channels.max(2);
        let flagged_bytes = flagged_bytes.next_multiple_of(ALIGNMENT);
        let simple_bytes = simple_bytes.next_multiple_of(ALIGNMENT);
        let mut end = 0;
        let mut place = |count: u32, each: u64| {
            let start = end;
            end = (start + u64::from(count) * each).next_multiple_of(ALIGNMENT);
            start
        };
        place(blocks, size_of::<Signals>() as u64);
        Self {
            states: place(blocks, size_of::<BlockState>() as u64),
            channels: place(channels, size_of::<Channel>() as u64),
            channel_fifos: place(channels, CHANNEL_BYTES),
            ll_fifos: place(blocks, flagged_bytes),
            ll128_fifos: place(blocks, flagged_bytes),
            simple_fifos: place(blocks, simple_bytes),
            bytes: end,
            flagged_bytes,
            simple_bytes,
            network_bytes: 0,
            cross_rail_bytes: u64::MAX,
            block_count: blocks,
            channel_count: channels,
        }
        .with_network_fifos(simple_bytes)
    }

    /// The same layout, with room for at least so many `bytes` of frames in a network link's FIFOs.
    pub fn with_network_fifos(self, bytes: u64) -> Self {
        let slots = u64::from(FIFO_SLOTS);
        Self {
            network_bytes: slots * bytes.div_ceil(slots).next_multiple_of(SLOT_ALIGNMENT),
            ..self
        }
    }

    /// The layout of a network link. All protocols use its Simple FIFOs, and it has no others. Its
    /// channels are fewer, and their FIFOs together half as long as the blocks' may be across rails.
    pub fn of_network(&self) -> Self {
        let fifos = u64::from(self.block_count) * self.network_bytes;
        let channel_count = self.channel_count.min(NETWORK_CHANNELS);
        let rings = fifos.min(self.cross_rail_bytes) / 2;
        let share = rings / u64::from(channel_count) / CHANNEL_BYTES * CHANNEL_BYTES;
        let each = share.clamp(CHANNEL_BYTES, NETWORK_CHANNEL_BYTES);
        let simple_fifos = self.channel_fifos + u64::from(channel_count) * each;
        Self {
            ll_fifos: simple_fifos,
            ll128_fifos: simple_fifos,
            simple_fifos,
            bytes: simple_fifos + fifos,
            flagged_bytes: 0,
            simple_bytes: self.network_bytes,
            channel_count,
            ..*self
        }
    }

    /// How many blocks have a FIFO in a network link across rails.
    pub fn cross_rail_blocks(&self) -> u32 {
        (self.cross_rail_bytes / self.network_bytes).clamp(1, self.block_count.into()) as u32
    }

    /// This layout of a network link, cut off behind those FIFOs. No offset changes, so a kernel
    /// need not know which kind a link is.
    pub fn across_rails(&self) -> Self {
        Self {
            bytes: self.simple_fifos + u64::from(self.cross_rail_blocks()) * self.simple_bytes,
            ..*self
        }
    }

    /// The length of one channel's FIFO.
    pub fn channel_bytes(&self) -> u64 {
        (self.ll_fifos - self.channel_fifos) / u64::from(self.channel_count)
    }
}
