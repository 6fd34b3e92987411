//! Spreads one ordered stream of bytes and flags over several queue pairs, and restores its order.
//!
//! Nothing orders writes on different queue pairs, least of all on different devices. But a receive
//! completes only after all earlier writes on its own queue pair are in memory. So a flag travels as
//! a [`Marker`] on every stripe that has carried bytes since the flag before it, and the receiver
//! stores it once all copies have come and all earlier flags are stored.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::link::DeviceSubset;
use crate::net::loads::Loads;

/// A write is split only into pieces of about this length or more, and after this many bytes the lightest stripe has its turn.
const MIN_PIECE: u64 = 32 << 10;
/// Every device takes a message of this length.
const MAX_PIECE: u64 = 1 << 30;
/// A marker has so many low bits of its flag's sequence number.
const SEQUENCE_BITS: u32 = 20;
/// The most flags that may wait for earlier ones. A link's credits allow far fewer.
const MAX_WAITING: u64 = 1 << (SEQUENCE_BITS - 1);
/// The most copies that a marker can count. Further stripes stay unused.
const MAX_STRIPES: usize = (u32::MAX >> SEQUENCE_BITS) as usize;

/// A flag on the wire. It is short enough for two to go inline on any adapter.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marker {
    /// The copies, and below them the low bits of the sequence number.
    copies_and_sequence: u32,
    offset: u32,
    value: u64,
}

impl Marker {
    /// For the flag that follows `sequence` others.
    fn new(sequence: u64, copies: usize, offset: u64, value: u64) -> Self {
        Self {
            copies_and_sequence: (copies as u32) << SEQUENCE_BITS
                | (sequence % (1 << SEQUENCE_BITS)) as u32,
            // The peer refuses a flag at the largest offset, as it would at a larger one.
            offset: offset.try_into().unwrap_or(u32::MAX),
            value,
        }
    }

    /// How many stripes carry the marker behind bytes. If none does, it comes once.
    fn copies(&self) -> u32 {
        self.copies_and_sequence >> SEQUENCE_BITS
    }

    pub(super) fn follows_bytes(&self) -> bool {
        self.copies() > 0
    }
}

/// Deals a sender's writes out to the stripes.
pub(super) struct Splitter {
    current: usize,
    /// Bytes that the current stripe has had in this turn.
    load: u64,
    totals: Loads,
    /// The stripes that have carried bytes since the last flag.
    unmarked: Vec<usize>,
    /// The stripe of the latest marker. A flag without bytes goes there, so that they can share a send.
    marked: usize,
    flags: u64,
}

impl Splitter {
    /// For stripes through the ports with these indices.
    pub(super) fn new(ports: &[usize]) -> Self {
        Self {
            current: 0,
            load: 0,
            totals: Loads::new(&ports[..ports.len().min(MAX_STRIPES)]),
            unmarked: Vec::new(),
            marked: 0,
            flags: 0,
        }
    }

    /// Calls `send` with each piece of `range`, and its stripe.
    pub(super) fn bytes(
        &mut self,
        range: Range<u64>,
        subset: DeviceSubset,
        mut send: impl FnMut(usize, Range<u64>),
    ) {
        if !self.totals.subset_has_path(subset, self.current) {
            (self.current, self.load) = (self.totals.lightest(subset), 0);
        }
        for Range { start, end } in self.totals.pieces(range, subset, MIN_PIECE..=MAX_PIECE) {
            send(self.current, start..end);
            if !self.unmarked.contains(&self.current) {
                self.unmarked.push(self.current);
            }
            self.load += end - start;
            self.totals.add(subset, self.current, end - start);
            if self.load >= MIN_PIECE {
                (self.current, self.load) = (self.totals.lightest(subset), 0);
            }
        }
    }

    /// Calls `send` with each copy of a flag, and its stripe.
    pub(super) fn flag(&mut self, offset: u64, value: u64, mut send: impl FnMut(usize, Marker)) {
        let marker = Marker::new(self.flags, self.unmarked.len(), offset, value);
        self.flags += 1;
        match self.unmarked.last() {
            Some(&stripe) => self.marked = stripe,
            None => send(self.marked, marker),
        }
        (self.unmarked.drain(..)).for_each(|stripe| send(stripe, marker));
    }
}

/// Puts the flags that a receiver gets back in order.
#[derive(Default)]
pub(super) struct Sequencer {
    released: u64,
    /// By sequence: a marker, and how many copies of it have come.
    waiting: BTreeMap<u64, (Marker, u32)>,
}

impl Sequencer {
    pub(super) fn arrive(&mut self, marker: Marker) -> Result<(), String> {
        let ahead = u64::from(marker.copies_and_sequence).wrapping_sub(self.released)
            % (1 << SEQUENCE_BITS);
        let (first, copies) = self
            .waiting
            .entry(self.released + ahead)
            .or_insert((marker, 0));
        *copies += 1;
        match ahead < MAX_WAITING && *first == marker && *copies <= marker.copies().max(1) {
            true => Ok(()),
            false => Err("the peer sent a flag that is out of sequence".to_owned()),
        }
    }

    /// The offset and value of the next flag, if everything before it has arrived.
    pub(super) fn release(&mut self) -> Option<(u64, u64)> {
        let entry = self.waiting.first_entry()?;
        let (marker, copies) = *entry.get();
        (*entry.key() == self.released && copies >= marker.copies()).then(|| {
            entry.remove();
            self.released += 1;
            (marker.offset.into(), marker.value)
        })
    }

    pub(super) fn released(&self) -> u64 {
        self.released
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn no_flag_overtakes_a_byte_however_the_stripes_lag() {
        let mut random = fastrand::Rng::with_seed(1);
        for stripes in [1, 2, 3, 8].repeat(20) {
            let (mut splitter, mut wires) = (
                Splitter::new(&Vec::from_iter(0..stripes)),
                vec![VecDeque::new(); stripes],
            );
            // The bytes are consecutive, and a flag holds the count of those before it.
            let (mut sent, mut flags) = (0, Vec::new());
            for _ in 0..200 {
                if random.bool() {
                    let end = sent + (random.u64(..1 << 20) >> random.u32(..20)) + 1;
                    let subset = [DeviceSubset::ALL, DeviceSubset::new(1, 2)][random.usize(..2)];
                    splitter.bytes(sent..end, subset, |stripe, piece| {
                        assert_eq!(piece.start, sent);
                        sent = piece.end;
                        wires[stripe].push_back(Ok(piece));
                    });
                    assert_eq!(sent, end);
                } else {
                    let offset = flags.len() as u64;
                    splitter.flag(offset, sent, |stripe, it| wires[stripe].push_back(Err(it)));
                    flags.push((offset, sent));
                }
            }
            let (mut sequencer, mut stored) = (Sequencer::default(), Vec::new());
            while wires.iter().any(|wire| !wire.is_empty()) {
                let stripe = random.usize(..stripes).min(random.usize(..stripes));
                if let Some(Err(marker)) = wires[stripe].pop_front() {
                    sequencer.arrive(marker).unwrap();
                }
                while let Some(flag) = sequencer.release() {
                    let mut on_the_way = wires.iter().flatten().flatten();
                    assert!(on_the_way.all(|piece| piece.start >= flag.1));
                    stored.push(flag);
                }
            }
            assert_eq!(stored, flags);
        }
    }

    #[test]
    fn stripes_get_even_loads_of_large_and_small_writes() {
        for length in [64, 5000, 40_000, 1 << 20] {
            let (mut splitter, mut loads) = (Splitter::new(&[0, 1, 2, 3]), [0; 4]);
            for _ in 0..(8 << 20) / length {
                splitter.bytes(0..length, DeviceSubset::ALL, |stripe, piece| {
                    loads[stripe] += piece.end - piece.start
                });
            }
            assert!(loads.iter().all(|&load| load > 1_900_000), "{loads:?}");
        }
    }

    #[test]
    fn a_flag_without_bytes_takes_the_stripe_of_the_marker_before_it() {
        let (mut splitter, mut stripes) = (Splitter::new(&[0, 1, 2]), Vec::new());
        for _ in 0..2 {
            splitter.bytes(0..MIN_PIECE, DeviceSubset::ALL, |_, _| {});
            (0..2).for_each(|_| splitter.flag(0, 1, |stripe, _| stripes.push(stripe)));
        }
        assert_eq!(stripes, [0, 0, 1, 1]);
    }

    #[test]
    fn flags_keep_their_order_where_a_markers_sequence_number_wraps() {
        let released = 3 * (1 << SEQUENCE_BITS) - 2;
        let mut sequencer = Sequencer {
            released,
            ..Sequencer::default()
        };
        for ahead in [3, 1, 2, 0] {
            assert_eq!(sequencer.release(), None);
            sequencer
                .arrive(Marker::new(released + ahead, 1, 8, ahead))
                .unwrap();
        }
        let flags = std::iter::from_fn(|| sequencer.release());
        assert!(flags.eq([(8, 0), (8, 1), (8, 2), (8, 3)]));
    }

    #[test]
    fn repeated_and_contradictory_markers_are_refused() {
        let marker = |sequence, copies, value| Marker::new(sequence, copies, 0, value);
        for (first, second) in [
            (marker(0, 1, 7), marker(0, 1, 7)),
            (marker(1, 0, 7), marker(1, 0, 7)),
            (marker(0, 2, 7), marker(0, 2, 8)),
        ] {
            let mut sequencer = Sequencer::default();
            sequencer.arrive(first).unwrap();
            sequencer.release();
            assert!(sequencer.arrive(second).is_err());
        }
    }
}
