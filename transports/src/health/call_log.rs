//! The call log, in which the ranks of a node compare their calls before they launch them.
//!
//! Each [`Sequence`] is a ring of slots. The first rank to make call k claims slot k with a hash of
//! all its calls so far, and every later rank compares. Nobody waits. A rank that lags by more than a
//! ring finds its slots reused, and the hash catches any difference once it has caught up.
//!
//! An entry also proposes a *choice*, and all ranks of the node take that of the first. A rank whose
//! slot has been reused keeps its own, so the choice is part of the next call's hash.
//!
//! [`CallLog::enter`] is the only comparison. Entries reach it from this node's ranks, over network
//! links ahead of a call's data, and through the bootstrap from ranks that no link joins.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;
use crate::memory::host::HostMemory;
use crate::timeouts::{Deadline, SLOT_FILL_LIMIT};

const COLLECTIVE_SLOTS: u64 = 1 << 14;
const TRANSFER_SLOTS: u64 = 1 << 10;
/// A slot's claim and label keep its lap round the ring above this many bits.
const LAP_SHIFT: u32 = 48;
/// A hash keeps the choice above this many bits.
const CHOICE_SHIFT: u32 = LAP_SHIFT - u8::BITS;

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

/// What ranks must agree on about one call. The call log gives the numbers no meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallDescriptor {
    /// A count or a length.
    pub size: u64,
    /// The other arguments, packed into one word.
    pub kind: u32,
}

impl CallDescriptor {
    /// A hash of the descriptor and of `state`.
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// The call's place in its sequence, from 1.
    pub number: u64,
    /// The choice, and a hash of the call and of those before it.
    hash: u64,
    /// The rank that made the call.
    pub rank: u16,
    /// The call's arguments.
    pub descriptor: CallDescriptor,
}

impl Entry {
    /// The call of `rank` that follows this one. The default entry comes before the first.
    #[must_use]
    pub fn next(&self, rank: usize, descriptor: CallDescriptor) -> Self {
        Self {
            number: self.number + 1,
            hash: descriptor.mixed_into(self.hash) % (1 << CHOICE_SHIFT),
            rank: rank as u16,
            descriptor,
        }
    }

    /// How the ranks run the call. The call log gives the number no meaning.
    pub fn choice(&self) -> u8 {
        (self.hash >> CHOICE_SHIFT) as u8
    }

    /// The same call with another choice than 0.
    #[must_use]
    pub fn choosing(self, choice: u8) -> Self {
        let hash = u64::from(choice) << CHOICE_SHIFT | (self.hash % (1 << CHOICE_SHIFT));
        Self { hash, ..self }
    }

    /// Its number, hash, size and label, as they are stored and sent. A label is a rank and a kind.
    pub(crate) fn to_words(self) -> [u64; 4] {
        let label = u64::from(self.rank) << 32 | u64::from(self.descriptor.kind);
        [self.number, self.hash, self.descriptor.size, label]
    }

    pub(crate) fn from_words([number, hash, size, label]: [u64; 4]) -> Self {
        let kind = label as u32;
        Self {
            number,
            hash: hash % (1 << LAP_SHIFT),
            rank: (label >> 32) as u16,
            descriptor: CallDescriptor { size, kind },
        }
    }
}

/// Two entries for one place. If their descriptors are equal, they differ in an earlier call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// The entry that was refused.
    pub later: Entry,
    /// The entry in the log, unless its rank was stopped while writing it.
    pub earlier: Option<Entry>,
}

/// The last three of an entry's words. The hash is the *claim*.
type LogSlot = [AtomicU64; 3];

/// How many laps a claim or label is ahead of `lap`.
fn laps_ahead(word: u64, lap: u16) -> i16 {
    ((word >> LAP_SHIFT) as u16).wrapping_sub(lap).cast_signed()
}

/// The sequences of one node: the collectives, and the transfers from or to one of its ranks.
#[derive(Clone)]
pub(crate) struct CallLog {
    memory: Arc<HostMemory>,
    offset: u64,
    ranks: usize,
    /// The node's ranks, in order.
    local: Arc<[usize]>,
}

impl CallLog {
    /// The length for a node with `local` of all `ranks`. Only the pages of sequences that are used
    /// take memory.
    pub(crate) fn bytes(local: usize, ranks: usize) -> u64 {
        let pairs = (local * (2 * ranks - local)) as u64;
        (COLLECTIVE_SLOTS + pairs * TRANSFER_SLOTS) * size_of::<LogSlot>() as u64
    }

    /// A log for ranks that share a process.
    pub(super) fn private(ranks: usize) -> Result<Self, Error> {
        let memory = Arc::new(HostMemory::zeroed(Self::bytes(ranks, ranks) as usize)?);
        // SAFETY: the memory is new, and as long as it must be.
        Ok(unsafe { Self::within(memory, 0, (0..ranks).collect(), ranks) })
    }

    /// # Safety
    ///
    /// `memory` must have [`Self::bytes`] from the aligned `offset` on, which only call logs touch.
    pub(crate) unsafe fn within(
        memory: Arc<HostMemory>,
        offset: u64,
        local: Arc<[usize]>,
        ranks: usize,
    ) -> Self {
        Self {
            memory,
            offset,
            ranks,
            local,
        }
    }

    /// The first slot of a sequence, and how many it has.
    fn extent(&self, sequence: Sequence) -> (u64, u64) {
        let Sequence::Transfers { from, to } = sequence else {
            return (0, COLLECTIVE_SLOTS);
        };
        assert!(from < self.ranks && to < self.ranks);
        let count = self.local.len();
        // The node's sends come first, and then what it receives from other nodes.
        let pair = match self.local.binary_search(&from) {
            Ok(sender) => sender * self.ranks + to,
            Err(locals_before) => {
                let receiver = self.local.binary_search(&to);
                let receiver = receiver.expect("a node checks only its own ranks' transfers");
                count * self.ranks + (from - locals_before) * count + receiver
            }
        } as u64;
        (COLLECTIVE_SLOTS + pair * TRANSFER_SLOTS, TRANSFER_SLOTS)
    }

    /// The slot of call `number`, and its lap. Zeroed memory is lap 0, so the first is 1.
    fn slot(&self, sequence: Sequence, number: u64) -> (&LogSlot, u16) {
        let (first, slots) = self.extent(sequence);
        let start = (self.memory.address + self.offset) as *const LogSlot;
        let (lap, index) = (number >> slots.trailing_zeros(), number & (slots - 1));
        // SAFETY: the memory holds every sequence, and all access to it is atomic.
        let slot = unsafe { &*start.add((first + index) as usize) };
        (slot, (lap as u16).wrapping_add(1))
    }

    /// Records `entry` if it is the first for its place, and else compares it and takes the first's choice.
    pub(super) fn enter(&self, sequence: Sequence, entry: &Entry) -> Result<Entry, Conflict> {
        let ([claim, size, label], lap) = self.slot(sequence, entry.number);
        let tag = u64::from(lap) << LAP_SHIFT;
        let take = |found| (laps_ahead(found, lap) < 0).then_some(tag | entry.hash);
        let adopting = |found: u64| entry.choosing((found >> CHOICE_SHIFT) as u8);
        match claim.fetch_update(Ordering::AcqRel, Ordering::Acquire, take) {
            Ok(_) => {
                size.store(entry.descriptor.size, Ordering::Release);
                label.store(tag | entry.to_words()[3], Ordering::Release);
                Ok(*entry)
            }
            Err(found) if found == tag | adopting(found).hash => Ok(adopting(found)),
            Err(found) if laps_ahead(found, lap) > 0 => Ok(*entry),
            Err(_) => Err(Conflict {
                later: *entry,
                earlier: self.read(sequence, entry.number),
            }),
        }
    }

    /// Call `number`, if a rank has made it and its slot has not been reused.
    fn read(&self, sequence: Sequence, number: u64) -> Option<Entry> {
        let (slot @ [claim, _, label], lap) = self.slot(sequence, number);
        let is_ours = |word: &AtomicU64| laps_ahead(word.load(Ordering::Acquire), lap) == 0;
        let mut deadline = None;
        while is_ours(claim) && !deadline.is_some_and(Deadline::has_passed) {
            if is_ours(label) {
                let [hash, size, label] = slot.each_ref().map(|word| word.load(Ordering::Acquire));
                return is_ours(claim).then(|| Entry::from_words([number, hash, size, label]));
            }
            deadline.get_or_insert_with(|| Deadline::after(SLOT_FILL_LIMIT));
            std::thread::yield_now();
        }
        None
    }

    /// The entries that a sequence still has after call `seen`, which moves on with them.
    pub(crate) fn after(&self, sequence: Sequence, seen: &mut u64) -> impl Iterator<Item = Entry> {
        let slots = self.extent(sequence).1;
        std::iter::from_fn(move || {
            loop {
                let ([claim, ..], lap) = self.slot(sequence, *seen + 1);
                let laps = u64::try_from(laps_ahead(claim.load(Ordering::Acquire), lap)).ok()?;
                *seen += 1 + laps.saturating_sub(1) * slots;
                if let Some(entry) = (laps == 0).then(|| self.read(sequence, *seen)).flatten() {
                    return Some(entry);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEQUENCE: Sequence = Sequence::Transfers { from: 1, to: 0 };

    fn calls(rank: usize, sizes: impl Iterator<Item = u64>) -> impl Iterator<Item = Entry> {
        sizes.scan(Entry::default(), move |entry, size| {
            *entry = entry.next(rank, CallDescriptor { size, kind: 0 });
            Some(*entry)
        })
    }

    #[test]
    fn a_difference_in_a_reused_slot_is_caught_once_the_rank_catches_up() {
        let (log, count) = (CallLog::private(2).unwrap(), 3 * TRANSFER_SLOTS + 5);
        calls(0, 0..count).for_each(|entry| _ = log.enter(SEQUENCE, &entry).unwrap());
        calls(1, 0..count).for_each(|entry| _ = log.enter(SEQUENCE, &entry).unwrap());
        let mut odd = calls(1, [7].into_iter().chain(1..count));
        let conflict = odd.find_map(|entry| log.enter(SEQUENCE, &entry).err());
        let Conflict { later, earlier } = conflict.unwrap();
        assert_eq!(later.number, count - TRANSFER_SLOTS + 1);
        assert_eq!(earlier, calls(0, 0..later.number).last());

        let kept = calls(0, 0..count).skip((count - TRANSFER_SLOTS) as usize);
        assert!(log.after(SEQUENCE, &mut 0).eq(kept));
        assert_eq!(log.after(Sequence::Collectives, &mut 0).count(), 0);
    }

    #[test]
    fn a_nodes_sequences_fill_its_log_without_overlap() {
        let (local, ranks) = ([1, 4, 5], 7);
        let bytes = CallLog::bytes(local.len(), ranks);
        let memory = Arc::new(HostMemory::zeroed(bytes as usize).unwrap());
        // SAFETY: the memory is new, and as long as it must be.
        let log = unsafe { CallLog::within(memory, 0, local.into(), ranks) };
        let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        let own = pairs.filter(|(from, to)| local.contains(from) || local.contains(to));
        let sequences = own.map(|(from, to)| Sequence::Transfers { from, to });
        let sequences = sequences.chain([Sequence::Collectives]);
        let mut extents: Vec<_> = sequences.map(|it| log.extent(it)).collect();
        extents.sort_unstable();
        let end = extents.into_iter().fold(0, |end, (first, slots)| {
            assert_eq!(first, end);
            first + slots
        });
        assert_eq!(end * size_of::<LogSlot>() as u64, bytes);
    }

    #[test]
    fn the_first_choice_holds_and_one_that_was_missed_is_caught() {
        let log = CallLog::private(2).unwrap();
        let make = |latest: Entry, rank, choice| {
            let entry = latest.next(rank, CallDescriptor::default());
            log.enter(SEQUENCE, &entry.choosing(choice))
        };
        let first = make(Entry::default(), 0, 200).unwrap();
        let second = make(Entry::default(), 1, 3).unwrap();
        assert_eq!([first.choice(), second.choice()], [200, 200]);
        (0..=TRANSFER_SLOTS).fold(first, |latest, _| make(latest, 0, 7).unwrap());
        for (choice, is_caught) in [(7, false), (8, true)] {
            let late = make(second, 1, choice).unwrap();
            assert_eq!(make(late, 1, choice).is_err(), is_caught);
        }
    }

    #[test]
    fn of_two_ranks_that_race_with_different_calls_one_is_refused() {
        let (log, count) = (CallLog::private(2).unwrap(), COLLECTIVE_SLOTS - 1);
        let refusals = |rank: usize| {
            let entries = calls(rank, (0..count).map(|_| rank as u64));
            let conflicts = entries.filter_map(|it| log.enter(Sequence::Collectives, &it).err());
            conflicts.count() as u64
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| refusals(1));
            assert_eq!(refusals(0) + other.join().unwrap(), count);
        });
    }
}
