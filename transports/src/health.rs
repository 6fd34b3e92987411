//! The abort flag and the failure reports: host memory that kernels read and write.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::device_struct;

device_struct! {
    /// What one rank's kernels tell the host.
    pub struct Report {
        /// An encoded [`Failure`], or 0. One word, so that racing threads cannot mix theirs.
        failure: u64,
        /// Direct calls that were voted down to staged.
        vetoes: u64,
    }
}

/// Why a wait gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// One of the constants of this type.
    pub cause: u8,
    /// The rank waited for.
    pub peer: u32,
    /// The tick of a collective, or the position of a message in its group.
    pub step: u32,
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
    /// The peer receives another length than we send.
    pub const WRONG_LENGTH: u8 = 5;
    /// The peer makes another call than we do.
    pub const WRONG_CALL: u8 = 6;
    /// The network connection to the peer has broken.
    pub const BROKEN: u8 = 7;
    /// The peer's process has ended. Another rank writes this into the peer's report.
    pub const LOST: u8 = u8::MAX;

    pub(crate) fn encode(self) -> u64 {
        u64::from(self.cause) << 56 | u64::from(self.peer) << 32 | u64::from(self.step)
    }

    pub(crate) fn decode(word: u64) -> Option<Self> {
        (word != 0).then_some(Self {
            cause: (word >> 56) as u8,
            peer: (word >> 32) as u32 & 0xff_ffff,
            step: word as u32,
        })
    }
}

/// A view of a mesh's abort flag, which one [`Report`] for each rank follows.
#[derive(Clone, Copy)]
pub struct Health<'a> {
    words: &'a [AtomicU64],
    /// Where kernels see the first word.
    device_address: u64,
}

const REPORT_WORDS: usize = size_of::<Report>() / 8;

impl<'a> Health<'a> {
    pub(crate) fn bytes(ranks: usize) -> usize {
        8 + ranks * size_of::<Report>()
    }

    /// # Safety
    ///
    /// `address` must be [`Self::bytes`] of aligned host memory that outlives the view.
    pub(crate) unsafe fn at(address: u64, device_address: u64, ranks: usize) -> Self {
        let length = Self::bytes(ranks) / 8;
        // SAFETY: the caller vouches for the memory, and all access to it is atomic.
        let words = unsafe { std::slice::from_raw_parts(address as *const AtomicU64, length) };
        Self {
            words,
            device_address,
        }
    }

    fn report(self, rank: usize) -> &'a [AtomicU64] {
        &self.words[1 + rank * REPORT_WORDS..][..REPORT_WORDS]
    }

    /// The address of the abort flag.
    pub fn abort_address(self) -> u64 {
        self.device_address
    }

    /// The address of a rank's [`Report`].
    pub fn report_address(self, rank: usize) -> u64 {
        self.device_address + Self::bytes(rank) as u64
    }

    /// Ends every wait, now and later.
    pub fn abort(self) {
        self.words[0].store(1, Ordering::Release);
    }

    /// Whether a wait has failed or [`Self::abort`] was called.
    pub fn is_aborted(self) -> bool {
        self.words[0].load(Ordering::Acquire) != 0
    }

    /// Records why a rank gave up, and aborts.
    pub fn fail(self, rank: usize, failure: Failure) {
        self.report(rank)[0].store(failure.encode(), Ordering::Relaxed);
        self.abort();
    }

    /// Records that a rank's process has ended, unless an earlier failure explains that.
    pub(crate) fn lose(self, rank: usize) {
        if !self.is_aborted() {
            let (cause, peer, step) = (Failure::LOST, rank as u32, 0);
            self.fail(rank, Failure { cause, peer, step });
        }
    }

    /// Why a rank gave up, if it did.
    fn failure(self, rank: usize) -> Option<Failure> {
        Failure::decode(self.report(rank)[0].load(Ordering::Relaxed))
    }

    /// The failure that `rank` should hear of, its own before any other, and whose it is.
    pub fn first_failure(self, rank: usize) -> Option<(usize, Failure)> {
        let mut ranks = [rank]
            .into_iter()
            .chain(0..(self.words.len() - 1) / REPORT_WORDS);
        ranks.find_map(|rank| Some((rank, self.failure(rank)?)))
    }

    /// A rank's [`Report::vetoes`].
    pub fn vetoes(self, rank: usize) -> &'a AtomicU64 {
        &self.report(rank)[1]
    }
}
