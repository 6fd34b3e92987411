//! What a rank reports about its failure and its waits.

use super::call_log::CallDescriptor;
use crate::device_struct;

pub(super) const REASON_WORDS: usize = 64;
/// How many of a link's blocks can be a call's first.
pub const FIRST_BLOCKS: usize = 32;

device_struct! {
    /// What one rank and its kernels tell the others. Other nodes get a copy on a failure.
    pub struct RankReport {
        /// An encoded [`Failure`], or 0. One word, so that racing threads cannot mix theirs.
        failure: u64,
        /// Direct calls that were voted down to staged, by their first block.
        vetoes: [u64; FIRST_BLOCKS],
        /// Not 0 once a call of the rank has ended without its result.
        gave_up: u64,
        /// While this is 0, a kernel that has given up does not end, and so blocks its stream.
        released: u64,
        /// The latest wait that was long or was cut short, encoded as a [`Failure`].
        wait: u64,
        /// The number, size and kind of that wait's collective. They are 0 for a group of transfers.
        call: [u64; 3],
        /// How long that wait has lasted.
        waited_ns: u64,
        /// Not 0 while some of a call's blocks have long waited for others. Each call has another value.
        awaits_blocks: u64,
        /// Not 0 once that wait must end.
        blocks_are_overdue: u64,
        /// Not 0 once a wait has given up. Later waits leave the report alone.
        stalled: u64,
        /// A [`Presence`].
        presence: u64,
        /// How many collectives the rank has made.
        calls: u64,
        /// How many it had made when it last captured one, and loaded its kernel.
        captured_calls: u64,
        /// The numbers of the first and the last of some collectives, in the high and low half. The last one's
        /// wait for the network to take its data stands for the others'.
        series: u64,
        /// The same for groups of sends, which have numbers of their own.
        group_series: u64,
        /// Grows while the rank's watchdog runs.
        heartbeats: u64,
        /// A [`Conflict`]: its number, then the size and label of each entry.
        conflict: [u64; 5],
        /// An all-to-all-v's count that does not fit, the rows before it, and the rows of its buffer.
        bad_count: [u64; 3],
        /// The failure's text, as UTF-8 padded with zeros.
        reason: [[u64; 32]; REASON_WORDS / 32],
    }
}

/// Why a rank gave up, or what it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// One of the constants of this type.
    pub cause: u8,
    /// The rank waited for.
    pub peer: u32,
    /// The tick of a collective, or the position of a message in its group.
    pub tick: u32,
}

impl Failure {
    /// The peer's data did not come.
    pub const NO_DATA: u8 = 1;
    /// The peer did not make room.
    pub const NO_ROOM: u8 = 2;
    /// The peer did not enter the call.
    pub const NO_ENTRY: u8 = 3;
    /// The peer did not finish with our buffers.
    pub const NO_EXIT: u8 = 4;
    /// A send and its receive differ in length. If the call log found that, `tick` is the sender.
    pub const WRONG_LENGTH: u8 = 5;
    /// The peer makes another call than we do.
    pub const WRONG_CALL: u8 = 6;
    /// The network link to the peer has broken.
    pub const BROKEN: u8 = 7;
    /// The rank could not run a call that the others may have begun.
    pub const UNABLE: u8 = 8;
    /// The rank's program asked for the abort.
    pub const ABORTED: u8 = 9;
    /// The peer has left without making the call that the rank waits in.
    pub const DEPARTED: u8 = 10;
    /// The rank's count of rows for the peer is negative, or reaches beyond its input.
    pub const BAD_SEND_COUNT: u8 = 11;
    /// The peer's rows reach beyond the rank's output.
    pub const BAD_RECV_COUNT: u8 = 12;
    /// An all-to-all-v has found a send of the peer that the rank has yet to receive.
    pub const UNRECEIVED_SEND: u8 = 13;
    /// Some blocks of the rank's call have got no SM by the deadline, and the others wait for them.
    pub const NO_SM: u8 = 14;
    /// The peer's process has ended. Another rank writes this into the peer's report.
    pub const LOST: u8 = u8::MAX;

    /// A failure that is at no tick.
    pub fn of(cause: u8, peer: usize) -> Self {
        let (peer, tick) = (peer as u32, 0);
        Self { cause, peer, tick }
    }

    /// Whether a wait has passed its deadline.
    pub fn is_timeout(self) -> bool {
        self.cause <= Self::NO_EXIT
    }

    pub(crate) fn encode(self) -> u64 {
        u64::from(self.cause) << 56 | u64::from(self.peer) << 32 | u64::from(self.tick)
    }

    pub(crate) fn decode(word: u64) -> Option<Self> {
        (word != 0).then_some(Self {
            cause: (word >> 56) as u8,
            peer: (word >> 32) as u32 & 0xff_ffff,
            tick: word as u32,
        })
    }
}

/// What is known of a rank after an abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The rank has not been heard from.
    Silent,
    /// The rank's process runs.
    Answering,
    /// The rank had dropped its communicator before the abort.
    Left,
}

/// A wait, as its rank has noted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The awaited peer, and what it has yet to do.
    pub awaited: Failure,
    /// The number and descriptor of its collective, unless it is in a group of transfers.
    pub call: Option<(u64, CallDescriptor)>,
}
