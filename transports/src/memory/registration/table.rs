//! The shared memory in which ranks post regions, and say where they have mapped each other's.
//!
//! An owner has numbered *slots*. A slot's *generation* is odd while it holds a region. Each peer
//! answers each generation, and the owner changes a slot's posting only once all have.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::CudaContext;
use nix::sys::time::TimeSpec;

use crate::Error;
use crate::bootstrap::Bootstrap;
use crate::memory::host::HostMemory;
use crate::memory::ipc::Handle;
use crate::memory::region::{Kind, Region};

/// The most regions that one rank exports at a time.
pub(super) const SLOTS: usize = 4096;

const WAKEUPS: usize = 0;
const SLOTS_USED: usize = 1;
const HAS_LEFT: usize = 2;
const HEAD_WORDS: usize = 3;

/// What a slot holds.
#[derive(Clone, Copy)]
pub(super) enum Posting {
    MemAlloc(Handle),
    /// Peers ask the owner for the pieces.
    MemCreate(Region),
}

impl Posting {
    const WORDS: usize = 1 + Handle::WORDS;

    pub(super) fn of(context: &CudaContext, region: Region) -> Result<Self, Error> {
        match region.kind {
            Kind::MemAlloc => Handle::export(context, region.start).map(Self::MemAlloc),
            Kind::MemCreate => Ok(Self::MemCreate(region)),
        }
    }

    fn words(self) -> Vec<u64> {
        match self {
            Self::MemAlloc(handle) => [&[0], &handle.0[..]].concat(),
            Self::MemCreate(region) => vec![1, region.start, region.end, region.id],
        }
    }

    fn from_words(words: [u64; Self::WORDS]) -> Self {
        match words {
            [0, handle @ ..] => Self::MemAlloc(Handle(handle)),
            [_, start, end, id, ..] => Self::MemCreate(Region {
                start,
                end: end.max(start),
                kind: Kind::MemCreate,
                id,
            }),
        }
    }
}

pub(super) struct RegistrationTable {
    memory: HostMemory,
    pub(super) ranks: usize,
}

/// One owner's slot.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a>(&'a [AtomicU64]);

fn slot_words(ranks: usize) -> usize {
    1 + Posting::WORDS + 2 * ranks
}

fn owner_words(ranks: usize) -> usize {
    HEAD_WORDS + SLOTS * slot_words(ranks)
}

fn all_words(ranks: usize) -> usize {
    ranks * owner_words(ranks)
}

impl RegistrationTable {
    /// All ranks must call this. Those of a `node` share a table.
    pub(super) fn open(bootstrap: &Bootstrap, node: &[usize]) -> Result<Self, Error> {
        let ranks = node.len();
        let memory = HostMemory::shared(bootstrap, node[0], all_words(ranks) * size_of::<u64>())?;
        Ok(Self { memory, ranks })
    }

    fn words(&self) -> &[AtomicU64] {
        let start = self.memory.address as *const AtomicU64;
        // SAFETY: the mapping is this long, and all access to it is atomic.
        unsafe { std::slice::from_raw_parts(start, all_words(self.ranks)) }
    }

    fn of(&self, rank: usize) -> &[AtomicU64] {
        &self.words()[rank * owner_words(self.ranks)..]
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

    /// Puts a region into a slot that all have answered, or empties it, and wakes the peers.
    pub(super) fn post(&self, owner: usize, index: usize, posting: Option<Posting>) {
        let slot = self.slot(owner, index);
        for (word, value) in slot.0[1..]
            .iter()
            .zip(posting.into_iter().flat_map(Posting::words))
        {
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
        self.futex(rank, nix::libc::FUTEX_WAKE, 1, None);
    }

    /// Sleeps until `rank` is woken or `limit` has passed, unless its count has moved on from `wakeups`.
    pub(super) fn sleep(&self, rank: usize, wakeups: u32, limit: Option<Duration>) {
        self.futex(rank, nix::libc::FUTEX_WAIT, wakeups, limit);
    }

    fn futex(&self, rank: usize, operation: i32, value: u32, limit: Option<Duration>) {
        let (word, limit) = (self.of(rank)[WAKEUPS].as_ptr(), limit.map(TimeSpec::from));
        let limit = limit
            .as_ref()
            .map_or(std::ptr::null(), |it| std::ptr::from_ref(it.as_ref()));
        // SAFETY: the kernel only reads the limit and the word's low half, which comes first on every
        // CPU that CUDA supports.
        unsafe { nix::libc::syscall(nix::libc::SYS_futex, word, operation, value, limit) };
    }
}

impl Slot<'_> {
    pub(super) fn generation(self) -> u64 {
        self.0[0].load(Ordering::Acquire)
    }

    pub(super) fn posting(self) -> Posting {
        Posting::from_words(std::array::from_fn(|word| {
            self.0[1 + word].load(Ordering::Relaxed)
        }))
    }

    /// The generation that `peer` has seen, and where it has that one mapped, or 0.
    pub(super) fn answer(self, peer: usize) -> (u64, u64) {
        let answer = &self.0[1 + Posting::WORDS + 2 * peer..];
        let generation = answer[0].load(Ordering::Acquire);
        (generation, answer[1].load(Ordering::Relaxed))
    }

    pub(super) fn reply(self, peer: usize, generation: u64, address: u64) {
        let answer = &self.0[1 + Posting::WORDS + 2 * peer..];
        answer[1].store(address, Ordering::Relaxed);
        answer[0].store(generation, Ordering::Release);
    }
}
