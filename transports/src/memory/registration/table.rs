//! The shared memory in which ranks post buffers, and say where they have mapped each other's.
//!
//! An owner has numbered *slots*. A slot's *generation* is odd while it holds a buffer. Each peer
//! answers each generation, and the owner changes a slot's handle only once all have.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;
use crate::bootstrap::Bootstrap;
use crate::memory::host::HostMemory;
use crate::memory::ipc::Handle;

/// The most allocations that one rank exports at a time.
pub(super) const SLOTS: usize = 4096;

/// Keeps the word that every call reads on a cache line of its own.
const SWITCH_WORDS: usize = 16;
const WAKEUPS: usize = 0;
const SLOTS_USED: usize = 1;
const HAS_LEFT: usize = 2;
const HEAD_WORDS: usize = 3;
/// Set in the switch once direct calls are on. The other bits then number the first of them, and
/// until then count the calls that any rank has begun.
const SWITCHED: u64 = 1 << 63;

pub(super) struct RegistrationTable {
    memory: HostMemory,
    pub(super) ranks: usize,
}

/// One owner's slot.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a>(&'a [AtomicU64]);

fn slot_words(ranks: usize) -> usize {
    1 + Handle::WORDS + 2 * ranks
}

fn owner_words(ranks: usize) -> usize {
    HEAD_WORDS + SLOTS * slot_words(ranks)
}

fn all_words(ranks: usize) -> usize {
    SWITCH_WORDS + ranks * owner_words(ranks)
}

impl RegistrationTable {
    /// All ranks must call this, and be on one node.
    pub(super) fn open(bootstrap: &Bootstrap) -> Result<Self, Error> {
        let ranks = bootstrap.ranks();
        let memory = HostMemory::shared(bootstrap, 0, all_words(ranks) * size_of::<u64>())?;
        Ok(Self { memory, ranks })
    }

    fn words(&self) -> &[AtomicU64] {
        let start = self.memory.address as *const AtomicU64;
        // SAFETY: the mapping is this long, and all access to it is atomic.
        unsafe { std::slice::from_raw_parts(start, all_words(self.ranks)) }
    }

    fn of(&self, rank: usize) -> &[AtomicU64] {
        &self.words()[SWITCH_WORDS + rank * owner_words(self.ranks)..]
    }

    pub(super) fn slot(&self, owner: usize, index: usize) -> Slot<'_> {
        let words = slot_words(self.ranks);
        Slot(&self.of(owner)[HEAD_WORDS + index * words..][..words])
    }

    /// The slots that `owner` has ever used.
    pub(super) fn slots(&self, owner: usize) -> impl Iterator<Item = Slot<'_>> {
        let used = self.of(owner)[SLOTS_USED].load(Ordering::Acquire) as usize;
        (0..used.min(SLOTS)).map(move |index| self.slot(owner, index))
    }

    /// Puts a buffer into a slot that all have answered, or empties it, and wakes the peers.
    pub(super) fn post(&self, owner: usize, index: usize, handle: Option<Handle>) {
        let slot = self.slot(owner, index);
        for (word, value) in slot.0[1..].iter().zip(handle.iter().flat_map(|it| it.0)) {
            word.store(value, Ordering::Relaxed);
        }
        slot.0[0].fetch_add(1, Ordering::Release);
        self.of(owner)[SLOTS_USED].fetch_max(index as u64 + 1, Ordering::Release);
        (0..self.ranks).for_each(|rank| self.wake(rank));
    }

    /// Whether all peers have answered a slot's latest generation.
    pub(super) fn is_answered(&self, owner: usize, index: usize) -> bool {
        let slot = self.slot(owner, index);
        (0..self.ranks).all(|peer| {
            peer == owner || slot.answer(peer).0 == slot.generation() || self.has_left(peer)
        })
    }

    /// Says that `rank` has nothing mapped, and will answer no more.
    pub(super) fn leave(&self, rank: usize) {
        self.of(rank)[HAS_LEFT].store(1, Ordering::Release);
    }

    fn has_left(&self, rank: usize) -> bool {
        self.of(rank)[HAS_LEFT].load(Ordering::Acquire) != 0
    }

    /// How often `rank` has been woken.
    pub(super) fn wakeups(&self, rank: usize) -> u32 {
        self.of(rank)[WAKEUPS].load(Ordering::Acquire) as u32
    }

    pub(super) fn wake(&self, rank: usize) {
        self.of(rank)[WAKEUPS].fetch_add(1, Ordering::Release);
        self.futex(rank, nix::libc::FUTEX_WAKE, 1);
    }

    /// Sleeps until `rank` is woken, unless its count has moved on from `wakeups`.
    pub(super) fn sleep(&self, rank: usize, wakeups: u32) {
        self.futex(rank, nix::libc::FUTEX_WAIT, wakeups);
    }

    fn futex(&self, rank: usize, operation: i32, value: u32) {
        let (word, no_timeout) = (self.of(rank)[WAKEUPS].as_ptr(), std::ptr::null::<u8>());
        // SAFETY: the kernel only reads the word's low half, which comes first on every CPU that CUDA supports.
        unsafe { nix::libc::syscall(nix::libc::SYS_futex, word, operation, value, no_timeout) };
    }

    /// Whether the call with this number may be direct. The first rank to begin it decides for all.
    pub(super) fn begin_call(&self, call: u64, is_shared: impl Fn() -> bool) -> bool {
        decide(&self.words()[0], call, is_shared)
    }

    /// Whether any call has been allowed to be direct.
    pub(super) fn is_switched(&self) -> bool {
        self.words()[0].load(Ordering::Relaxed) & SWITCHED != 0
    }
}

fn decide(switch: &AtomicU64, call: u64, is_shared: impl Fn() -> bool) -> bool {
    let next = |word: u64| {
        (word <= call).then(|| match is_shared() {
            true => SWITCHED | call,
            false => call + 1,
        })
    };
    let _ = switch.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
    let word = switch.load(Ordering::Relaxed);
    word & SWITCHED != 0 && call >= word & !SWITCHED
}

impl Slot<'_> {
    pub(super) fn generation(self) -> u64 {
        self.0[0].load(Ordering::Acquire)
    }

    pub(super) fn handle(self) -> Handle {
        Handle(std::array::from_fn(|word| {
            self.0[1 + word].load(Ordering::Relaxed)
        }))
    }

    /// The generation that `peer` has seen, and where it has that one mapped, or 0.
    pub(super) fn answer(self, peer: usize) -> (u64, u64) {
        let answer = &self.0[1 + Handle::WORDS + 2 * peer..];
        let generation = answer[0].load(Ordering::Acquire);
        (generation, answer[1].load(Ordering::Relaxed))
    }

    pub(super) fn reply(self, peer: usize, generation: u64, address: u64) {
        let answer = &self.0[1 + Handle::WORDS + 2 * peer..];
        answer[1].store(address, Ordering::Relaxed);
        answer[0].store(generation, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_ranks_switch_at_the_same_call_whoever_leads() {
        let switch = AtomicU64::new(0);
        let run = |calls: std::ops::Range<u64>, shared_from| -> Vec<bool> {
            let begin = |call| decide(&switch, call, || call >= shared_from);
            calls.map(begin).collect()
        };
        // A rank with plain buffers leads, so one that has shared its own must wait its turn.
        assert_eq!(run(0..2, u64::MAX), [false, false]);
        assert_eq!(run(0..4, 0), [false, false, true, true]);
        assert_eq!(run(2..5, u64::MAX), [true; 3]);
        assert_eq!(run(0..3, 0), [false, false, true]);
    }
}
