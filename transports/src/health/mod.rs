//! The abort flag and the ranks' reports: host memory that kernels read and write.

mod call_log;
mod shared;

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use call_log::{CallDescriptor, CallLog, Conflict, Entry, Sequence};
pub use shared::HealthPublisher;
pub(crate) use shared::SharedHealth;

use crate::device_struct;

const REASON_WORDS: usize = 64;

device_struct! {
    /// What one rank and its kernels tell the others. Ranks on other hosts get a copy on a failure.
    pub struct Report {
        /// An encoded [`Failure`], or 0. One word, so that racing threads cannot mix theirs.
        failure: u64,
        /// Direct calls that were voted down to staged.
        vetoes: u64,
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
        /// Not 0 once a wait has given up. Later waits leave the report alone.
        stalled: u64,
        /// A [`Presence`].
        presence: u64,
        /// How many collectives the rank has made.
        calls: u64,
        /// A [`Conflict`]: its number, then the size and label of each entry.
        conflict: [u64; 5],
        /// A failure's words, as UTF-8 that zeros follow.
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
    /// A send and its receive differ in length. If the ledger found that, the step is the sender.
    pub const WRONG_LENGTH: u8 = 5;
    /// The peer makes another call than we do.
    pub const WRONG_CALL: u8 = 6;
    /// The network link to the peer has broken.
    pub const BROKEN: u8 = 7;
    /// The rank could not run a call that the others may have begun.
    pub const UNABLE: u8 = 8;
    /// The rank's program asked for the abort.
    pub const ABORTED: u8 = 9;
    /// The peer's process has ended. Another rank writes this into the peer's report.
    pub const LOST: u8 = u8::MAX;

    /// A failure that is at no step.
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
    /// It has not been heard from.
    Silent,
    /// Its process runs.
    Answering,
    /// It had dropped its communicator before.
    Left,
}

/// A wait, as its rank has noted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// Who is awaited, to do what.
    pub awaited: Failure,
    /// The number and terms of its collective, unless it is in a group of transfers.
    pub call: Option<(u64, CallDescriptor)>,
}

/// A view of a mesh's abort flag, which one [`Report`] for each rank follows.
#[derive(Clone, Copy)]
pub struct Health<'a> {
    words: &'a [AtomicU64],
    /// Where kernels see the first word.
    device_address: u64,
}

const REPORT_WORDS: usize = size_of::<Report>() / 8;
const FAILURE: usize = offset_of!(Report, failure) / 8;
const VETOES: usize = offset_of!(Report, vetoes) / 8;
const GAVE_UP: usize = offset_of!(Report, gave_up) / 8;
const RELEASED: usize = offset_of!(Report, released) / 8;
const WAIT: usize = offset_of!(Report, wait) / 8;
const CALL: usize = offset_of!(Report, call) / 8;
const WAITED: usize = offset_of!(Report, waited_ns) / 8;
const STALLED: usize = offset_of!(Report, stalled) / 8;
const PRESENCE: usize = offset_of!(Report, presence) / 8;
const CALLS: usize = offset_of!(Report, calls) / 8;
const CONFLICT: usize = offset_of!(Report, conflict) / 8;
const REASON: usize = offset_of!(Report, reason) / 8;
/// Stands for the label of an entry that could not be read.
const NO_LABEL: u64 = u64::MAX;

/// `text` in at most `bytes`, with a mark if it has been cut.
fn shortened(text: &str, bytes: usize) -> String {
    const MARK: &str = "...";
    if text.len() <= bytes {
        return text.into();
    }
    let head = (0..=bytes - MARK.len())
        .rev()
        .find_map(|end| text.get(..end));
    [head.unwrap_or_default(), MARK].concat()
}

impl<'a> Health<'a> {
    /// A wait is noted in its rank's report once it has lasted this long.
    pub const NOTEWORTHY: Duration = Duration::from_millis(50);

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

    fn read<const N: usize>(self, rank: usize, field: usize) -> [u64; N] {
        std::array::from_fn(|index| self.report(rank)[field + index].load(Ordering::Acquire))
    }

    fn write(self, rank: usize, field: usize, values: &[u64]) {
        for (word, &value) in self.report(rank)[field..].iter().zip(values) {
            word.store(value, Ordering::Release);
        }
    }

    /// How many ranks it has reports of.
    pub fn ranks(self) -> usize {
        (self.words.len() - 1) / REPORT_WORDS
    }

    /// The address of the abort flag.
    pub fn abort_address(self) -> u64 {
        self.device_address
    }

    /// The address of a rank's [`Report`].
    pub fn report_address(self, rank: usize) -> u64 {
        self.device_address + Self::bytes(rank) as u64
    }

    /// Ends every wait, now and later. Some rank's report should say why.
    pub fn abort(self) {
        self.words[0].store(1, Ordering::Release);
    }

    /// Whether any rank has failed.
    pub fn is_aborted(self) -> bool {
        self.words[0].load(Ordering::Acquire) != 0
    }

    /// Records why a rank gave up, and aborts.
    pub fn fail(self, rank: usize, failure: Failure) {
        self.write(rank, FAILURE, &[failure.encode()]);
        self.abort();
    }

    /// Fails with as much of `reason` as fits, unless an earlier failure explains this one.
    pub fn fail_because(self, rank: usize, failure: Failure, reason: &str) {
        if self.first_failure(rank).is_none() {
            let reason = shortened(reason, REASON_WORDS * 8);
            let mut bytes = reason.bytes().chain(std::iter::repeat(0));
            let word = |_| u64::from_le_bytes([(); 8].map(|()| bytes.next().unwrap_or(0)));
            self.write(rank, REASON, &[(); REASON_WORDS].map(word));
            self.fail(rank, failure);
        }
    }

    /// Fails because `rank` has found a conflict, unless an earlier failure explains that.
    pub fn disagree(self, rank: usize, book: Sequence, Conflict { later, earlier }: Conflict) {
        if self.first_failure(rank).is_some() {
            return;
        }
        let (size, label) = earlier.map_or((0, NO_LABEL), |it| (it.descriptor.size, it.label()));
        let words = [
            later.number,
            later.descriptor.size,
            later.label(),
            size,
            label,
        ];
        self.write(rank, CONFLICT, &words);
        let failure = match book {
            Sequence::Collectives => Failure::of(Failure::WRONG_CALL, rank),
            Sequence::Transfers { from, to } => Failure {
                tick: from as u32,
                ..Failure::of(Failure::WRONG_LENGTH, to)
            },
        };
        self.fail(rank, failure);
    }

    /// Records that a rank's process has ended, unless an earlier failure explains that.
    pub(crate) fn lose(self, rank: usize) {
        self.fail_because(rank, Failure::of(Failure::LOST, rank), "");
    }

    fn failure_in(self, rank: usize, field: usize) -> Option<Failure> {
        let [word] = self.read(rank, field);
        Failure::decode(word).filter(|failure| (failure.peer as usize) < self.ranks())
    }

    /// The failure that `rank` should hear of, and whose it is. Any other cause explains a timeout,
    /// and its own comes before others.
    pub fn first_failure(self, rank: usize) -> Option<(usize, Failure)> {
        let ranks = [rank].into_iter().chain(0..self.ranks());
        let failures = ranks.filter_map(|rank| Some((rank, self.failure_in(rank, FAILURE)?)));
        failures.min_by_key(|(_, failure)| failure.is_timeout())
    }

    /// The words that `rank` gave [`Self::fail_because`].
    pub fn reason(self, rank: usize) -> String {
        let bytes = self.read::<REASON_WORDS>(rank, REASON);
        let bytes = bytes.map(u64::to_le_bytes);
        (String::from_utf8_lossy(bytes.as_flattened()).trim_end_matches('\0')).into()
    }

    /// What `rank` gave [`Self::disagree`].
    pub fn conflict(self, rank: usize) -> Option<Conflict> {
        let [number, size, label, earlier_size, earlier_label] = self.read(rank, CONFLICT);
        let entry = |size, label| Entry::from_words(number, [0, size, label]);
        (number != 0).then(|| Conflict {
            later: entry(size, label),
            earlier: (earlier_label != NO_LABEL).then(|| entry(earlier_size, earlier_label)),
        })
    }

    /// Notes a wait of `rank` in the collective that `call` describes, as `Patience` does on a GPU.
    pub fn note_wait(self, rank: usize, awaited: Failure, call: [u64; 3], waited: Duration) {
        if self.read(rank, STALLED) == [0] {
            self.write(rank, CALL, &call);
            self.write(rank, WAIT, &[awaited.encode()]);
            self.write(rank, WAITED, &[waited.as_nanos() as u64]);
        }
    }

    /// Notes that the wait which `rank` noted last has given up.
    pub fn stall(self, rank: usize) {
        self.write(rank, STALLED, &[1]);
    }

    /// A rank's [`Report::gave_up`].
    pub fn gave_up(self, rank: usize) -> &'a AtomicU64 {
        &self.report(rank)[GAVE_UP]
    }

    /// A rank's [`Report::released`].
    pub fn released(self, rank: usize) -> &'a AtomicU64 {
        &self.report(rank)[RELEASED]
    }

    fn wait(self, rank: usize) -> Option<Wait> {
        let awaited = self.failure_in(rank, WAIT)?;
        let [number, size, kind] = self.read(rank, CALL);
        let kind = kind as u32;
        let call = (number != 0).then_some((number, CallDescriptor { size, kind }));
        Some(Wait { awaited, call })
    }

    /// The wait that `rank` has noted since this was last asked, and how long it had lasted.
    pub fn take_long_wait(self, rank: usize) -> Option<(Wait, Duration)> {
        let waited = self.report(rank)[WAITED].swap(0, Ordering::Acquire);
        let wait = self.wait(rank).filter(|_| waited != 0)?;
        Some((wait, Duration::from_nanos(waited)))
    }

    /// The wait in which `rank` gave up, if it has.
    pub fn stalled_wait(self, rank: usize) -> Option<Wait> {
        (self.read(rank, STALLED) != [0]).then(|| self.wait(rank))?
    }

    /// Whether `rank` has been heard from since the abort.
    pub fn presence(self, rank: usize) -> Presence {
        match self.read(rank, PRESENCE) {
            [0] => Presence::Silent,
            [1] => Presence::Answering,
            _ => Presence::Left,
        }
    }

    /// Sets [`Self::presence`], unless the rank has been heard from before.
    pub fn set_presence(self, rank: usize, presence: Presence) {
        let word = &self.report(rank)[PRESENCE];
        let _ = word.compare_exchange(0, presence as u64, Ordering::AcqRel, Ordering::Relaxed);
    }

    /// A rank's [`Report::calls`].
    pub fn calls(self, rank: usize) -> &'a AtomicU64 {
        &self.report(rank)[CALLS]
    }

    /// A rank's [`Report::vetoes`].
    pub fn vetoes(self, rank: usize) -> &'a AtomicU64 {
        &self.report(rank)[VETOES]
    }

    /// The report of `rank`, for other hosts. Its flags are read before what they vouch for.
    pub(crate) fn testimony(self, rank: usize) -> Vec<u64> {
        let mut words = self.read::<REPORT_WORDS>(rank, 0).to_vec();
        words[WAIT..STALLED].copy_from_slice(&self.read::<{ STALLED - WAIT }>(rank, WAIT));
        words
    }

    /// Takes on the testimony of a rank on another host, and aborts.
    pub(crate) fn adopt(self, rank: usize, testimony: &[u64]) {
        if testimony.len() == REPORT_WORDS {
            for fields in [CALLS..REPORT_WORDS, WAIT..PRESENCE] {
                self.write(rank, fields.start, &testimony[fields]);
            }
            self.report(rank)[FAILURE].fetch_max(testimony[FAILURE], Ordering::AcqRel);
            self.set_presence(rank, Presence::Answering);
        }
        self.abort();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_that_is_cut_says_so_and_keeps_whole_characters() {
        assert_eq!(shortened("12345678", 8), "12345678");
        assert_eq!(shortened("123456789", 8), "12345...");
        assert_eq!(shortened("1234é6789", 8), "1234...");
    }
}
