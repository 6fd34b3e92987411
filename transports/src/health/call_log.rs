//! Where the ranks of a host compare their calls before they launch them.
//!
//! A *book* is a ring of slots: one book for the collectives, and one for the transfers from each
//! rank to each other. The first rank to make call k claims slot k with a hash of all its calls so
//! far, and every later rank compares. Nobody waits. A rank that lags by more than a ring finds its
//! slots reused, and the hash catches any difference once it is within a ring of the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::memory::host::HostMemory;

const COLLECTIVE_SLOTS: u64 = 1 << 14;
const TRANSFER_SLOTS: u64 = 1 << 10;
/// A slot's claim and label keep its lap round the ring above this many bits.
const LAP_SHIFT: u32 = 48;
/// How long a reader waits for the rank that has claimed a slot to fill in the rest.
const DESCRIPTION_TIME: Duration = Duration::from_millis(100);

/// A sequence of calls that several ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequence {
    /// The collectives.
    Collectives,
    /// The sends of one rank, which are the receives of another.
    Transfers {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
    },
}

/// What ranks must agree on about one call. The ledger gives the numbers no meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallDescriptor {
    /// A count or a length.
    pub size: u64,
    /// All else.
    pub kind: u32,
}

impl CallDescriptor {
    /// A hash of them and of `state`.
    pub fn mixed_into(self, state: u64) -> u64 {
        let mix = |state: u64, word: u64| {
            let product = u128::from(state ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        [state, self.size, self.kind.into()]
            .into_iter()
            .fold(0, mix)
    }
}

/// One rank's call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its place in its book, from 1.
    pub number: u64,
    /// A hash of it and of the calls before it.
    pub(crate) history: u64,
    /// Who made it.
    pub rank: u16,
    /// What it was.
    pub descriptor: CallDescriptor,
}

impl Entry {
    /// The call of `rank` that follows this one. The default entry comes before the first.
    #[must_use]
    pub fn next(&self, rank: usize, descriptor: CallDescriptor) -> Self {
        Self {
            number: self.number + 1,
            history: descriptor.mixed_into(self.history) % (1 << LAP_SHIFT),
            rank: rank as u16,
            descriptor,
        }
    }

    /// The rank and the kind, in one word.
    pub(crate) fn label(&self) -> u64 {
        u64::from(self.rank) << 32 | u64::from(self.descriptor.kind)
    }

    pub(crate) fn from_words(number: u64, [history, size, label]: [u64; 3]) -> Self {
        let kind = label as u32;
        Self {
            number,
            history: history % (1 << LAP_SHIFT),
            rank: (label >> 32) as u16,
            descriptor: CallDescriptor { size, kind },
        }
    }
}

/// Two entries for one place. If their terms are equal, they differ in an earlier call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// The entry that was refused.
    pub later: Entry,
    /// The one in the book, unless its rank was stopped while writing it.
    pub earlier: Option<Entry>,
}

/// A claim, a size and a label.
type Slot = [AtomicU64; 3];

/// How many laps a claim or label is ahead of `lap`.
fn laps_ahead(word: u64, lap: u16) -> i16 {
    ((word >> LAP_SHIFT) as u16).wrapping_sub(lap).cast_signed()
}

/// The books of one host.
#[derive(Clone)]
pub struct CallLog {
    memory: Arc<HostMemory>,
    offset: u64,
    ranks: usize,
}

impl CallLog {
    /// Only the pages of books that are used take memory.
    pub(crate) fn bytes(ranks: usize) -> u64 {
        (COLLECTIVE_SLOTS + ranks.pow(2) as u64 * TRANSFER_SLOTS) * size_of::<Slot>() as u64
    }

    /// For ranks that share a process.
    pub(crate) fn private(ranks: usize) -> Result<Self, Error> {
        let memory = Arc::new(HostMemory::zeroed(Self::bytes(ranks) as usize)?);
        // SAFETY: the memory is new, and as long as it must be.
        Ok(unsafe { Self::within(memory, 0, ranks) })
    }

    /// # Safety
    ///
    /// `memory` must have [`Self::bytes`] from the aligned `offset` on, which only ledgers touch.
    pub(crate) unsafe fn within(memory: Arc<HostMemory>, offset: u64, ranks: usize) -> Self {
        Self {
            memory,
            offset,
            ranks,
        }
    }

    /// The first slot of a book, and how many it has.
    fn extent(&self, book: Sequence) -> (u64, u64) {
        let Sequence::Transfers { from, to } = book else {
            return (0, COLLECTIVE_SLOTS);
        };
        assert!(from < self.ranks && to < self.ranks);
        let pair = (from * self.ranks + to) as u64;
        (COLLECTIVE_SLOTS + pair * TRANSFER_SLOTS, TRANSFER_SLOTS)
    }

    /// The slot of call `number`, and its lap. Zeroed memory is lap 0, so the first is 1.
    fn slot(&self, book: Sequence, number: u64) -> (&Slot, u16) {
        let (first, slots) = self.extent(book);
        let start = (self.memory.address + self.offset) as *const Slot;
        let (lap, index) = (number >> slots.trailing_zeros(), number & (slots - 1));
        // SAFETY: the memory holds every book, and all access to it is atomic.
        let slot = unsafe { &*start.add((first + index) as usize) };
        (slot, (lap as u16).wrapping_add(1))
    }

    /// Records `entry` if it is the first for its place, and else compares it.
    pub fn enter(&self, book: Sequence, entry: &Entry) -> Result<(), Conflict> {
        let ([claim, size, label], lap) = self.slot(book, entry.number);
        let tag = u64::from(lap) << LAP_SHIFT;
        let take = |found| (laps_ahead(found, lap) < 0).then_some(tag | entry.history);
        match claim.fetch_update(Ordering::AcqRel, Ordering::Acquire, take) {
            Ok(_) => {
                size.store(entry.descriptor.size, Ordering::Release);
                label.store(tag | entry.label(), Ordering::Release);
                Ok(())
            }
            Err(found) if found == tag | entry.history || laps_ahead(found, lap) > 0 => Ok(()),
            Err(_) => Err(Conflict {
                later: *entry,
                earlier: self.read(book, entry.number),
            }),
        }
    }

    /// Call `number`, if a rank has made it and its slot has not been reused.
    fn read(&self, book: Sequence, number: u64) -> Option<Entry> {
        let (slot @ [claim, _, label], lap) = self.slot(book, number);
        let is_ours = |word: &AtomicU64| laps_ahead(word.load(Ordering::Acquire), lap) == 0;
        let mut since = None;
        while is_ours(claim) && since.is_none_or(|it: Instant| it.elapsed() < DESCRIPTION_TIME) {
            if is_ours(label) {
                let words = slot.each_ref().map(|word| word.load(Ordering::Acquire));
                return is_ours(claim).then(|| Entry::from_words(number, words));
            }
            since.get_or_insert_with(Instant::now);
            std::thread::yield_now();
        }
        None
    }

    /// The entries that a book still has after call `seen`, which moves on with them.
    pub(crate) fn after(&self, book: Sequence, seen: &mut u64) -> impl Iterator<Item = Entry> {
        let slots = self.extent(book).1;
        std::iter::from_fn(move || {
            loop {
                let ([claim, ..], lap) = self.slot(book, *seen + 1);
                let laps = u64::try_from(laps_ahead(claim.load(Ordering::Acquire), lap)).ok()?;
                *seen += 1 + laps.saturating_sub(1) * slots;
                if let Some(entry) = (laps == 0).then(|| self.read(book, *seen)).flatten() {
                    return Some(entry);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOK: Sequence = Sequence::Transfers { from: 1, to: 0 };

    fn calls(rank: usize, sizes: impl Iterator<Item = u64>) -> impl Iterator<Item = Entry> {
        sizes.scan(Entry::default(), move |entry, size| {
            *entry = entry.next(rank, CallDescriptor { size, kind: 0 });
            Some(*entry)
        })
    }

    #[test]
    fn a_difference_in_a_reused_slot_is_caught_once_the_rank_catches_up() {
        let (ledger, count) = (CallLog::private(2).unwrap(), 3 * TRANSFER_SLOTS + 5);
        calls(0, 0..count).for_each(|entry| ledger.enter(BOOK, &entry).unwrap());
        calls(1, 0..count).for_each(|entry| ledger.enter(BOOK, &entry).unwrap());
        let mut odd = calls(1, [7].into_iter().chain(1..count));
        let conflict = odd.find_map(|entry| ledger.enter(BOOK, &entry).err());
        let Conflict { later, earlier } = conflict.unwrap();
        assert_eq!(later.number, count - TRANSFER_SLOTS + 1);
        assert_eq!(earlier, calls(0, 0..later.number).last());

        let kept = calls(0, 0..count).skip((count - TRANSFER_SLOTS) as usize);
        assert!(ledger.after(BOOK, &mut 0).eq(kept));
        assert_eq!(ledger.after(Sequence::Collectives, &mut 0).count(), 0);
    }

    #[test]
    fn of_two_ranks_that_race_with_different_calls_one_is_refused() {
        let (ledger, count) = (CallLog::private(2).unwrap(), COLLECTIVE_SLOTS - 1);
        let refusals = |rank: usize| {
            let entries = calls(rank, (0..count).map(|_| rank as u64));
            let conflicts = entries.filter_map(|it| ledger.enter(Sequence::Collectives, &it).err());
            conflicts.count() as u64
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| refusals(1));
            assert_eq!(refusals(0) + other.join().unwrap(), count);
        });
    }
}
