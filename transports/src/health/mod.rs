//! The abort flag, the ranks' reports and the call log: host memory that a node's ranks share.

mod call_log;
mod events;
mod report;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::CudaContext;

pub(crate) use call_log::CallLog;
pub use call_log::{CallDescriptor, Conflict, Entry, Sequence};
pub use events::HealthPublisher;
use report::REASON_WORDS;
pub use report::{FIRST_BLOCKS, Failure, Presence, RankReport, Wait};

use crate::Error;
use crate::memory::cuda::{PinnedMemory, PinnedRange};
use crate::memory::host::HostMemory;

/// A handle to the abort flag, the [`RankReport`] of each rank that follows it, and the call log.
#[derive(Clone)]
pub struct Health {
    /// Where CPUs see the abort flag.
    address: u64,
    /// Where kernels see the abort flag.
    device_address: u64,
    ranks: usize,
    pub(crate) call_log: CallLog,
    _memory: Arc<dyn Send + Sync>,
}

/// The index of a field's first word in a [`RankReport`].
macro_rules! word {
    ($field:ident) => {
        offset_of!(RankReport, $field) / 8
    };
}

const REPORT_WORDS: usize = size_of::<RankReport>() / 8;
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

impl Health {
    /// The length of the abort flag and the reports.
    pub(crate) fn bytes(ranks: usize) -> usize {
        8 + ranks * size_of::<RankReport>()
    }

    /// `memory` must own [`Self::bytes`] at `address`, aligned and zeroed.
    fn new(address: u64, memory: Arc<dyn Send + Sync>, ranks: usize, call_log: CallLog) -> Self {
        Self {
            address,
            device_address: address,
            ranks,
            call_log,
            _memory: memory,
        }
    }

    /// The health of CPU ranks that share a process.
    pub(crate) fn on_cpus(ranks: usize) -> Result<Self, Error> {
        let memory = Arc::new(HostMemory::zeroed(Self::bytes(ranks))?);
        let call_log = CallLog::private(ranks)?;
        Ok(Self::new(memory.address, memory, ranks, call_log))
    }

    /// The health of GPU ranks that share a process. `context` is any rank's.
    pub(crate) fn on_gpus(context: &Arc<CudaContext>, ranks: usize) -> Result<Self, Error> {
        let memory = Arc::new(PinnedMemory::zeroed(context, Self::bytes(ranks))?);
        let call_log = CallLog::private(ranks)?;
        Ok(Self::new(memory.address, memory, ranks, call_log))
    }

    /// The health in a node's shared memory.
    ///
    /// # Safety
    ///
    /// `memory` must start with [`Self::bytes`] for it.
    pub(crate) unsafe fn within(memory: &Arc<HostMemory>, call_log: CallLog, ranks: usize) -> Self {
        Self::new(memory.address, memory.clone(), ranks, call_log)
    }

    /// Lets kernels reach the flag and the reports through `pinned`, which must start with them.
    pub(crate) fn map_for_gpu(&mut self, pinned: PinnedRange) {
        self.device_address = pinned.address;
        self._memory = Arc::new((pinned, self._memory.clone()));
    }

    fn words(&self) -> &[AtomicU64] {
        let length = Self::bytes(self.ranks) / 8;
        // SAFETY: each constructor provides this much, `self` owns it, and all access is atomic.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, length) }
    }

    fn report(&self, rank: usize) -> &[AtomicU64] {
        &self.words()[1 + rank * REPORT_WORDS..][..REPORT_WORDS]
    }

    fn read<const N: usize>(&self, rank: usize, field: usize) -> [u64; N] {
        std::array::from_fn(|index| self.report(rank)[field + index].load(Ordering::Acquire))
    }

    fn write(&self, rank: usize, field: usize, values: &[u64]) {
        for (word, &value) in self.report(rank)[field..].iter().zip(values) {
            word.store(value, Ordering::Release);
        }
    }

    /// How many ranks have a report.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The address of the abort flag.
    pub fn abort_address(&self) -> u64 {
        self.device_address
    }

    /// The address of a rank's [`RankReport`].
    pub fn report_address(&self, rank: usize) -> u64 {
        self.device_address + Self::bytes(rank) as u64
    }

    /// Ends every wait, now and later. Some rank's report should say why.
    pub fn abort(&self) {
        self.words()[0].store(1, Ordering::Release);
    }

    /// Whether any rank has failed.
    pub fn is_aborted(&self) -> bool {
        self.words()[0].load(Ordering::Acquire) != 0
    }

    /// Records why a rank gave up, and aborts.
    pub fn fail(&self, rank: usize, failure: Failure) {
        self.write(rank, word!(failure), &[failure.encode()]);
        self.abort();
    }

    /// Fails with as much of `reason` as fits, unless an earlier failure explains this one.
    pub fn fail_because(&self, rank: usize, failure: Failure, reason: &str) {
        self.note_cause(rank, failure, reason);
        self.abort();
    }

    /// Records the cause of an abort that must follow, unless an earlier failure explains it.
    fn note_cause(&self, rank: usize, failure: Failure, reason: &str) {
        if self.first_failure(rank).is_none() {
            let reason = shortened(reason, REASON_WORDS * 8);
            let mut bytes = reason.bytes().chain(std::iter::repeat(0));
            let word = |_| u64::from_le_bytes([(); 8].map(|()| bytes.next().unwrap_or(0)));
            self.write(rank, word!(reason), &[(); REASON_WORDS].map(word));
            self.write(rank, word!(failure), &[failure.encode()]);
        }
    }

    /// Fails with a [`RankReport::bad_count`], as a kernel does on a GPU.
    pub fn fail_for_count(&self, rank: usize, failure: Failure, bad_count: [u64; 3]) {
        self.write(rank, word!(bad_count), &bad_count);
        self.fail(rank, failure);
    }

    /// A rank's [`RankReport::bad_count`].
    pub fn bad_count(&self, rank: usize) -> [u64; 3] {
        self.read(rank, word!(bad_count))
    }

    /// Compares a call with the same call of other ranks. A difference fails the local `rank`,
    /// unless an earlier failure explains it. Gives the entry with the choice that holds for all.
    pub fn check_call(&self, rank: usize, sequence: Sequence, entry: &Entry) -> Entry {
        let entered = self.call_log.enter(sequence, entry);
        (entered.inspect_err(|conflict| self.fail_for(rank, sequence, conflict))).unwrap_or(*entry)
    }

    fn fail_for(&self, rank: usize, sequence: Sequence, conflict: &Conflict) {
        if self.first_failure(rank).is_some() {
            return self.abort();
        }
        let [number, _, size, label] = conflict.later.to_words();
        let earlier = conflict.earlier.map_or([NO_LABEL; 4], Entry::to_words);
        self.write(
            rank,
            word!(conflict),
            &[number, size, label, earlier[2], earlier[3]],
        );
        let failure = match sequence {
            Sequence::Collectives => Failure::of(Failure::WRONG_CALL, rank),
            Sequence::Transfers { from, to } => Failure {
                tick: from as u32,
                ..Failure::of(Failure::WRONG_LENGTH, to)
            },
        };
        self.fail(rank, failure);
    }

    fn failure_in(&self, rank: usize, field: usize) -> Option<Failure> {
        let [word] = self.read(rank, field);
        Failure::decode(word).filter(|failure| (failure.peer as usize) < self.ranks())
    }

    /// The failure to report on `rank`, and whose it is. Any other cause comes before a timeout,
    /// and the rank's own failure before others'.
    pub fn first_failure(&self, rank: usize) -> Option<(usize, Failure)> {
        let ranks = [rank].into_iter().chain(0..self.ranks());
        let failures =
            ranks.filter_map(|rank| Some((rank, self.failure_in(rank, word!(failure))?)));
        failures.min_by_key(|(_, failure)| failure.is_timeout())
    }

    /// The text that `rank` gave [`Self::fail_because`].
    pub fn reason(&self, rank: usize) -> String {
        let bytes = self.read::<REASON_WORDS>(rank, word!(reason));
        let bytes = bytes.map(u64::to_le_bytes);
        (String::from_utf8_lossy(bytes.as_flattened()).trim_end_matches('\0')).into()
    }

    /// The conflict that [`Self::check_call`] found on `rank`.
    pub fn conflict(&self, rank: usize) -> Option<Conflict> {
        let [number, size, label, earlier_size, earlier_label] = self.read(rank, word!(conflict));
        let entry = |size, label| Entry::from_words([number, 0, size, label]);
        (number != 0).then(|| Conflict {
            later: entry(size, label),
            earlier: (earlier_label != NO_LABEL).then(|| entry(earlier_size, earlier_label)),
        })
    }

    /// Notes a wait of `rank` in the collective that `call` describes, as a kernel does on a GPU.
    pub fn note_wait(&self, rank: usize, awaited: Failure, call: [u64; 3], waited: Duration) {
        if self.read(rank, word!(stalled)) == [0] {
            self.write(rank, word!(call), &call);
            self.write(rank, word!(wait), &[awaited.encode()]);
            self.write(rank, word!(waited_ns), &[waited.as_nanos() as u64]);
        }
    }

    /// Notes that the wait which `rank` noted last has given up.
    pub fn stall(&self, rank: usize) {
        self.write(rank, word!(stalled), &[1]);
    }

    /// A rank's [`RankReport::gave_up`].
    pub fn gave_up(&self, rank: usize) -> &AtomicU64 {
        &self.report(rank)[word!(gave_up)]
    }

    /// A rank's [`RankReport::released`].
    pub fn released(&self, rank: usize) -> &AtomicU64 {
        &self.report(rank)[word!(released)]
    }

    fn wait(&self, rank: usize) -> Option<Wait> {
        let awaited = self.failure_in(rank, word!(wait))?;
        let [number, size, kind] = self.read(rank, word!(call));
        let kind = kind as u32;
        let call = (number != 0).then_some((number, CallDescriptor { size, kind }));
        Some(Wait { awaited, call })
    }

    /// The wait that `rank` has noted since the last call of this, and how long it had lasted.
    pub fn take_long_wait(&self, rank: usize) -> Option<(Wait, Duration)> {
        let waited = self.report(rank)[word!(waited_ns)].swap(0, Ordering::Acquire);
        let wait = self.wait(rank).filter(|_| waited != 0)?;
        Some((wait, Duration::from_nanos(waited)))
    }

    /// The [`RankReport::awaits_blocks`] that `rank` has noted since the last call of this.
    pub fn take_wait_for_blocks(&self, rank: usize) -> Option<u64> {
        Some(self.report(rank)[word!(awaits_blocks)].swap(0, Ordering::Relaxed))
            .filter(|&it| it != 0)
    }

    /// Makes the blocks of `rank` give up that wait for others.
    pub fn end_wait_for_blocks(&self, rank: usize) {
        self.write(rank, word!(blocks_are_overdue), &[1]);
    }

    /// The wait in which `rank` gave up, if it has.
    pub fn stalled_wait(&self, rank: usize) -> Option<Wait> {
        (self.read(rank, word!(stalled)) != [0]).then(|| self.wait(rank))?
    }

    /// Whether `rank` has been heard from since the abort.
    pub fn presence(&self, rank: usize) -> Presence {
        match self.read(rank, word!(presence)) {
            [0] => Presence::Silent,
            [1] => Presence::Answering,
            _ => Presence::Left,
        }
    }

    /// Sets [`Self::presence`], unless the rank has been heard from before.
    pub fn set_presence(&self, rank: usize, presence: Presence) {
        let word = &self.report(rank)[word!(presence)];
        let _ = word.compare_exchange(0, presence as u64, Ordering::AcqRel, Ordering::Relaxed);
    }

    /// A rank's [`RankReport::calls`].
    pub fn calls(&self, rank: usize) -> &AtomicU64 {
        &self.report(rank)[word!(calls)]
    }

    /// A rank's [`RankReport::captured_calls`], which only its own node sees.
    pub fn captured_calls(&self, rank: usize) -> &AtomicU64 {
        &self.report(rank)[word!(captured_calls)]
    }

    /// Sets a rank's [`RankReport::series`].
    pub fn set_series(&self, rank: usize, series: u64) {
        self.write(rank, word!(series), &[series]);
    }

    /// Sets a rank's [`RankReport::group_series`].
    pub fn set_group_series(&self, rank: usize, series: u64) {
        self.write(rank, word!(group_series), &[series]);
    }

    /// A rank's [`RankReport::heartbeats`], which only its own node sees.
    pub fn heartbeats(&self, rank: usize) -> u64 {
        self.report(rank)[word!(heartbeats)].load(Ordering::Relaxed)
    }

    /// Shows that the process of `rank` runs.
    pub fn beat(&self, rank: usize) {
        self.report(rank)[word!(heartbeats)].fetch_add(1, Ordering::Relaxed);
    }

    /// A rank's [`RankReport::vetoes`].
    pub fn vetoes(&self, rank: usize) -> &[AtomicU64] {
        &self.report(rank)[word!(vetoes)..][..FIRST_BLOCKS]
    }

    /// The report of `rank`, for other nodes. `stalled` is read before the wait that it freezes.
    fn export_report(&self, rank: usize) -> Vec<u64> {
        let mut words = self.read::<REPORT_WORDS>(rank, 0).to_vec();
        let wait = self.read::<{ word!(stalled) - word!(wait) }>(rank, word!(wait));
        words[word!(wait)..word!(stalled)].copy_from_slice(&wait);
        words
    }

    /// Stores the report of a rank on another node, and aborts.
    fn import_report(&self, rank: usize, words: &[u64]) {
        if words.len() == REPORT_WORDS {
            for fields in [word!(calls)..REPORT_WORDS, word!(wait)..word!(presence)] {
                self.write(rank, fields.start, &words[fields]);
            }
            self.report(rank)[word!(failure)].fetch_max(words[word!(failure)], Ordering::AcqRel);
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
