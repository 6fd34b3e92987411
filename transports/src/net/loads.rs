//! Evens out the bytes on a link's rails or stripes.
//!
//! Taking them in turn would not: long and short writes that alternate would leave all the long ones
//! to every other rail.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use crate::link::DeviceSubset;

/// Pieces are whole packets of any RDMA network.
const PACKET_BYTES: u64 = 4096;

/// A link's rails or stripes, which are its *paths* here.
pub(crate) struct Loads {
    /// Each path's device, numbered from 0 in the order that all ranks with these devices have.
    devices: Vec<usize>,
    device_count: usize,
    /// The bytes that each has been given: of writes for all devices, and of the others, which other ranks even out.
    bytes: [Vec<u64>; 2],
}

/// Which of [`Loads::bytes`] counts a write.
fn counter_index(subset: DeviceSubset) -> usize {
    usize::from(subset != DeviceSubset::ALL)
}

impl Loads {
    /// For paths through the rank's devices with these `indices`.
    pub(crate) fn new(indices: &[usize]) -> Self {
        let distinct = BTreeSet::from_iter(indices);
        Self {
            devices: Vec::from_iter(
                indices
                    .iter()
                    .map(|it| distinct.range::<&usize, _>(..it).count()),
            ),
            device_count: distinct.len(),
            bytes: [(); 2].map(|()| vec![0; indices.len()]),
        }
    }

    pub(crate) fn subset_has_path(&self, subset: DeviceSubset, path: usize) -> bool {
        subset.contains(self.devices[path], self.device_count)
    }

    fn paths(&self, subset: DeviceSubset) -> impl Iterator<Item = usize> {
        (0..self.devices.len()).filter(move |&path| self.subset_has_path(subset, path))
    }

    /// Cuts a write into a piece for each path of its `subset`, or into as many as keep within `lengths`.
    /// They are about equal, since a short rest would cost a message as a long piece does.
    pub(crate) fn pieces(
        &self,
        write: Range<u64>,
        subset: DeviceSubset,
        lengths: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Range<u64>> + use<> {
        let ((shortest, longest), bytes) = (lengths.into_inner(), write.end - write.start);
        let paths = self.paths(subset).take((bytes / shortest) as usize).count();
        let count = (paths as u64).max(bytes.div_ceil(longest));
        let start_of = move |piece: u64| {
            let offset = (piece * bytes / count).next_multiple_of(PACKET_BYTES);
            write.start + offset.min(bytes)
        };
        (0..count).map(move |piece| start_of(piece)..start_of(piece + 1))
    }

    /// The first of the `subset`'s paths that have been given the least.
    pub(crate) fn lightest(&self, subset: DeviceSubset) -> usize {
        let bytes = &self.bytes[counter_index(subset)];
        self.paths(subset).min_by_key(|&at| bytes[at]).unwrap_or(0)
    }

    pub(crate) fn add(&mut self, subset: DeviceSubset, path: usize, bytes: u64) {
        self.bytes[counter_index(subset)][path] += bytes;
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
            (128 * K + 64, &[36 * K, 32 * K, 32 * K, 28 * K + 64]),
            (
                1024 * K + 64,
                &[208 * K, 204 * K, 204 * K, 204 * K, 204 * K + 64],
            ),
        ] {
            let pieces = Loads::new(&[0, 1, 2, 3]).pieces(
                64..64 + bytes,
                DeviceSubset::ALL,
                32 * K..=256 * K,
            );
            assert_eq!(Vec::from_iter(pieces.map(|it| it.end - it.start)), expected);
        }
    }

    #[test]
    fn a_subset_follows_the_devices_order_and_leaves_other_writes_even() {
        let (mut loads, second) = (Loads::new(&[7, 2, 7, 2]), DeviceSubset::new(1, 2));
        let mut deal = |subset| {
            let path = loads.lightest(subset);
            loads.add(subset, path, 100);
            path
        };
        assert_eq!([second; 3].map(&mut deal), [0, 2, 0]);
        assert_eq!([DeviceSubset::ALL; 4].map(&mut deal), [0, 1, 2, 3]);
    }
}
