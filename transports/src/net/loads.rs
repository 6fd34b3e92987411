//! Evens out the bytes on a link's rails or stripes.
//!
//! Taking them in turn would not: long and short writes that alternate would leave
//! all the long ones to every other rail.

use std::ops::{Range, RangeInclusive};

/// Pieces are whole packets of any RDMA network.
const PACKET_BYTES: u64 = 4096;

/// The bytes that each has been given.
pub(crate) struct Loads(Vec<u64>);

impl Loads {
    pub(crate) fn new(count: usize) -> Self {
        Self(vec![0; count])
    }

    /// Cuts a write into a piece for each, or into as many as keep within `lengths`. They are about equal,
    /// since a short rest would cost a message as a long piece does.
    pub(crate) fn pieces(
        &self,
        write: Range<u64>,
        lengths: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Range<u64>> + use<> {
        let ((shortest, longest), bytes) = (lengths.into_inner(), write.end - write.start);
        let count = (bytes / shortest).min(self.0.len() as u64).max(1);
        let length =
            (bytes.div_ceil(count).next_multiple_of(PACKET_BYTES)).clamp(shortest, longest);
        (write.clone().step_by(length as usize))
            .map(move |start| start..write.end.min(start + length))
    }

    /// The first of those that have been given the least.
    pub(crate) fn lightest(&self) -> usize {
        (0..self.0.len()).min_by_key(|&at| self.0[at]).unwrap_or(0)
    }

    pub(crate) fn add(&mut self, index: usize, bytes: u64) {
        self.0[index] += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_cut_into_about_equal_pieces_without_a_short_rest() {
        const K: u64 = 1024;
        for (bytes, expected) in [
            (64, &[64][..]),
            (32 * K + 64, &[32 * K + 64]),
            (86 * K, &[44 * K, 42 * K]),
            (128 * K, &[32 * K; 4]),
            (1024 * K, &[256 * K; 4]),
            (1280 * K, &[256 * K; 5]),
        ] {
            let pieces = Loads::new(4).pieces(64..64 + bytes, 32 * K..=256 * K);
            assert_eq!(Vec::from_iter(pieces.map(|it| it.end - it.start)), expected);
        }
    }
}
