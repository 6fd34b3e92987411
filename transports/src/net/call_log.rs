//! Carries the ledger across a network link, ahead of the flags that release a call's data.
//!
//! An entry goes as flags for *registers*, at offsets beyond any link's signals. Its hash comes
//! last, and makes the receiver enter it. The other registers keep their values, so a repeated call
//! costs one flag.

use std::sync::Mutex;

use super::RemoteWrite;
use crate::{Entry, Health, Sequence, lock};

const NUMBER: usize = 0;
const HISTORY: usize = 1;
/// An entry's number, hash, size and label.
type Registers = [u64; 4];

/// The offset of the first of the two books' registers.
const FIRST_OFFSET: u64 = (1 << 32) - size_of::<[Registers; 2]>() as u64;

fn books(from: usize, to: usize) -> [Sequence; 2] {
    [Sequence::Collectives, Sequence::Transfers { from, to }]
}

/// The sending end.
pub(super) struct CallLogSender {
    shared: Health,
    books: [Sequence; 2],
    /// The last call of each book that it has looked at.
    seen: [u64; 2],
    /// What the peer's registers hold.
    theirs: [Registers; 2],
}

impl CallLogSender {
    pub(super) fn new(shared: &Health, rank: usize, peer: usize) -> Self {
        Self {
            shared: shared.clone(),
            books: books(rank, peer),
            seen: [0; 2],
            theirs: [[0; 4]; 2],
        }
    }

    /// The flags for the calls that are new. Ask between taking a flag's note and posting it.
    pub(super) fn news(&mut self) -> Vec<RemoteWrite> {
        let mut writes = Vec::new();
        for (index, book) in self.books.into_iter().enumerate() {
            let theirs = &mut self.theirs[index];
            for entry in self.shared.calls_after(book, &mut self.seen[index]) {
                let ours = entry.to_words();
                theirs[NUMBER] += 1;
                let changed = (0..ours.len()).filter(|&at| at != HISTORY && ours[at] != theirs[at]);
                for at in changed.chain([HISTORY]) {
                    let offset = FIRST_OFFSET + 8 * (index * ours.len() + at) as u64;
                    let value = ours[at];
                    writes.push(RemoteWrite::Flag { offset, value });
                }
                *theirs = ours;
            }
        }
        writes
    }
}

/// The receiving end.
pub(super) struct CallLogReceiver {
    shared: Health,
    rank: usize,
    peer: usize,
    registers: Mutex<[Registers; 2]>,
}

impl CallLogReceiver {
    pub(super) fn new(shared: &Health, rank: usize, peer: usize) -> Self {
        Self {
            shared: shared.clone(),
            rank,
            peer,
            registers: Mutex::new([[1, 0, 0, 0]; 2]),
        }
    }

    /// Whether the peer's flags must be dropped, since they could release the data of another call.
    pub(super) fn objects(&self) -> bool {
        self.shared.is_aborted()
    }

    /// Takes a flag if `offset` is that of a register.
    pub(super) fn take(&self, offset: u64, value: u64) -> Option<()> {
        let word = offset.checked_sub(FIRST_OFFSET).filter(|it| it % 8 == 0)? / 8;
        let (index, at) = (word as usize / 4, word as usize % 4);
        let mut all = lock(&self.registers);
        let registers = all.get_mut(index)?;
        registers[at] = value;
        if at == HISTORY {
            let entry = Entry::from_words(*registers);
            let book = books(self.peer, self.rank)[index];
            self.shared.check_call(self.rank, book, &entry);
            registers[NUMBER] = entry.number.wrapping_add(1);
        }
        Some(())
    }
}
