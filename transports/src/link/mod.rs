//! The one layout of a link.
//!
//! Every block of a kernel has its own signals and its own FIFO for each protocol. They stay in
//! place from call to call, whatever the schedule. Grouped sends and receives have separate
//! *lanes*, because only two ranks take part in each. A new link is all zeros, but for the
//! addresses of a network link's mailboxes.

pub mod access;
mod device_struct;
mod kind;

pub use device_struct::{DeviceField, DeviceStruct};
pub use kind::{LinkKind, Paths};

use crate::device_struct;

/// FIFO bytes of one lane.
pub const LANE_BYTES: u64 = 8192;
/// Notes that fit into a [`Mailbox`].
pub const MAILBOX_NOTES: usize = 32;

device_struct! {
    /// The two links between a rank and one peer.
    pub struct Route {
        /// The address of the link that the peer writes.
        inbox: u64,
        /// The address of the link that the peer reads.
        outbox: u64,
    }

    /// Where the parts of a link lie. All links of a mesh are alike.
    pub struct LinkLayout {
        /// The offset of one [`BlockState`] for each block. [`Signals`] start at 0.
        states: u64,
        /// The offset of one [`Lane`] for each lane.
        lanes: u64,
        /// The offset of the lanes' FIFOs.
        lane_fifos: u64,
        /// The offset of the blocks' LL FIFOs.
        ll_fifos: u64,
        /// The offset of their LL128 FIFOs. LL128 data could pass for LL flags, so none is shared.
        ll128_fifos: u64,
        /// The offset of their Simple FIFOs.
        simple_fifos: u64,
        /// The length of the link.
        bytes: u64,
        /// The length of one LL or LL128 FIFO.
        flagged_bytes: u64,
        /// The length of one Simple FIFO.
        simple_bytes: u64,
        /// How many blocks it serves.
        block_count: u32,
        /// How many lanes it has.
        lane_count: u32,
    }

    /// What one block hears from the same block of a peer.
    pub struct Signals {
        /// How many ticks the peer has finished, over all calls.
        progress: u64,
        /// Written by the reader: the peer's progress at which our FIFOs to it are empty.
        owed: u64,
        /// The peer's input, output, scalar and seal as flagged words. Meetings alternate
        /// between the two copies, since a peer can be one meeting ahead.
        greetings: [[u64; 8]; 2],
        /// Set by the reader's host: the block's [`Mailbox`] for this peer, or 0 if it needs none.
        mailbox: u64,
        /// The seal of the call whose data the peer has put into our Simple FIFO.
        seal: u64,
        /// Keeps each block on cache lines of its own.
        unused: [u64; 12],
    }

    /// What a block remembers between calls. Only a rank's link to itself uses it.
    ///
    /// The counters live here, not in a launch's arguments, so that graphs can replay.
    pub struct BlockState {
        /// Ticks finished.
        ticks: u64,
        /// A hash of the calls finished. With the next call's signature added, it is that call's *seal*.
        history: u64,
        /// Slices sent by LL, whose low bits are in its flags.
        ll_slices: u64,
        /// What `ll_slices` was when old flags were last wiped.
        ll_wiped: u64,
        /// Direct calls begun.
        meetings: u64,
        /// How many of those were voted down to staged.
        vetoes: u64,
        /// Non-zero once any block of the rank has given up. The counters then no longer match the
        /// peers', and later calls' inputs may be void.
        failed: u64,
        /// How many blocks serve the running group of transfers, until the block has read that.
        group_blocks: u64,
    }

    /// One lane of grouped sends and receives between a rank and a peer.
    pub struct Lane {
        /// Our count of slots sent.
        sent: u64,
        /// Our count of the peer's offers that we took.
        offers_taken: u64,
        /// Our count of slots received.
        received: u64,
        /// Our count of offers made.
        offers_made: u64,
        /// From the peer: how many of our slots it has emptied.
        emptied: u64,
        /// From the peer: the last of our offers that it has filled.
        filled: u64,
        /// From the peer: address and length of the buffer it waits with, as flagged words.
        offer: [u64; 4],
        /// For each slot, the count of slots sent from which its old flags need wiping.
        wipes_due: [u64; 2],
        /// Set by our host in the first lane of a network link: the address of the [`Mailbox`] for
        /// receives, which that for sends follows.
        mailboxes: u64,
        /// From the peer, in the first lane: the number of its latest long receive, and long send.
        posted: [u64; 2],
        /// Keeps each lane on a cache line of its own.
        unused: u64,
    }

    /// One write that a proxy should repeat at the other end of a network link.
    pub struct Note {
        /// Where it is in the link.
        offset: u64,
        /// How many bytes of the outbox to send, or 0 to send `flag`.
        bytes: u64,
        /// The word to store.
        flag: u64,
    }

    /// A ring of notes from one writer of a network link to its proxy.
    pub struct Mailbox {
        /// The writer's count of notes.
        posted: u64,
        /// Keeps the counts on different cache lines.
        unused: [u64; 15],
        /// The proxy's count.
        taken: u64,
        /// Keeps the notes off its line.
        unused_too: [u64; 15],
        /// Each note lies at its count, modulo their number.
        notes: [Note; MAILBOX_NOTES],
    }
}

impl LinkLayout {
    /// A link for `blocks` blocks with FIFOs of at least these lengths, and `lanes` lanes.
    pub fn new(blocks: u32, lanes: u32, flagged_bytes: u64, simple_bytes: u64) -> Self {
        const ALIGNMENT: u64 = 512;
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
            lanes: place(lanes, size_of::<Lane>() as u64),
            lane_fifos: place(lanes, LANE_BYTES),
            ll_fifos: place(blocks, flagged_bytes),
            ll128_fifos: place(blocks, flagged_bytes),
            simple_fifos: place(blocks, simple_bytes),
            bytes: end,
            flagged_bytes,
            simple_bytes,
            block_count: blocks,
            lane_count: lanes,
        }
    }
}
