//! Carries the call log across a network link, ahead of the flags that release a call's data.
//!
//! Each field of an entry goes as a flag, at an offset beyond any link's signals, so entries keep
//! their place among a link's writes on every network. The hash comes last, and makes the receiver
//! check the entry. The other fields are sent only if they change, so a repeated call costs one flag.

use std::sync::Mutex;

use super::write::RemoteWrite;
use crate::{Entry, Health, Sequence, lock};

/// An entry's number, hash, size and label.
type Fields = [u64; 4];
const NUMBER: usize = 0;
const HASH: usize = 1;

/// The offset of the first of the two sequences' fields. They are the last that fit the 32 bits of a flag's offset.
const FIRST_OFFSET: u64 = (1 << 32) - size_of::<[Fields; 2]>() as u64;

fn sequences(from: usize, to: usize) -> [Sequence; 2] {
    [Sequence::Collectives, Sequence::Transfers { from, to }]
}

/// Turns this node's new entries into flags for one peer.
pub struct CallLogSender {
    health: Health,
    sequences: [Sequence; 2],
    /// The last call of each sequence that has been sent.
    seen: [u64; 2],
    /// The fields as the peer's receiver has them.
    sent: [Fields; 2],
}

impl CallLogSender {
    pub fn new(health: &Health, rank: usize, peer: usize) -> Self {
        Self {
            health: health.clone(),
            sequences: sequences(rank, peer),
            seen: [0; 2],
            sent: [[0; 4]; 2],
        }
    }

    /// The flags for the calls that are new. Call this between taking a flag's op and posting it.
    pub fn new_entries(&mut self) -> Vec<RemoteWrite> {
        let mut writes = Vec::new();
        for (index, sequence) in self.sequences.into_iter().enumerate() {
            let sent = &mut self.sent[index];
            for entry in self.health.call_log.after(sequence, &mut self.seen[index]) {
                let fields = entry.to_words();
                sent[NUMBER] += 1;
                let changed = (0..fields.len()).filter(|&at| at != HASH && fields[at] != sent[at]);
                for at in changed.chain([HASH]) {
                    let offset = FIRST_OFFSET + 8 * (index * fields.len() + at) as u64;
                    let value = fields[at];
                    writes.push(RemoteWrite::Flag { offset, value });
                }
                *sent = fields;
            }
        }
        writes
    }
}

/// Rebuilds a peer's entries from its flags, and checks them against this node's.
pub struct CallLogReceiver {
    health: Health,
    rank: usize,
    sequences: [Sequence; 2],
    fields: Mutex<[Fields; 2]>,
}

impl CallLogReceiver {
    pub fn new(health: &Health, rank: usize, peer: usize) -> Self {
        Self {
            health: health.clone(),
            rank,
            sequences: sequences(peer, rank),
            fields: Mutex::new([[1, 0, 0, 0]; 2]),
        }
    }

    /// After an abort the peer's flags must be dropped: they could release the data of another call.
    pub(super) fn is_aborted(&self) -> bool {
        self.health.is_aborted()
    }

    /// Takes a flag if `offset` is that of a field.
    pub(super) fn take(&self, offset: u64, value: u64) -> Option<()> {
        let word = offset.checked_sub(FIRST_OFFSET).filter(|it| it % 8 == 0)? / 8;
        let (index, at) = (word as usize / 4, word as usize % 4);
        let mut all = lock(&self.fields);
        let fields = all.get_mut(index)?;
        fields[at] = value;
        if at == HASH {
            (self.health).check_call(
                self.rank,
                self.sequences[index],
                &Entry::from_words(*fields),
            );
            fields[NUMBER] = fields[NUMBER].wrapping_add(1);
        }
        Some(())
    }
}
