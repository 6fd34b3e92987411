//! Searches once for each narrow class of counts, so that a new count costs little.
//!
//! One fixed count stands for a class, so no choice depends on which calls came before.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use oxccl_kernels::Extent;

use super::{Candidate, Selection, Selector, SizeClass};
use crate::{Call, Error, lock};

/// The classes between one power of two and the next.
const CLASSES_PER_DOUBLING: usize = 8;

impl Selector {
    /// The call that stands for the class of `call`. It is the longest, since what suits a shorter
    /// one may overflow a FIFO.
    pub(super) fn representative(&self, call: &Call) -> Call {
        let width = (call.count.next_power_of_two() / (2 * CLASSES_PER_DOUBLING)).max(1);
        let with = |count| Call { count, ..*call };
        let longest = with(call.count.next_multiple_of(width));
        // Only long calls may take all blocks.
        let is_long = |call: &Call| call.bytes(self.ranks) >= Extent::LONG_BYTES;
        match is_long(&longest) == is_long(call) {
            true => longest,
            false => with(longest.count - width),
        }
    }

    /// The schedule, protocol and blocks of `selection`, with the slices that suit `call`.
    pub(super) fn resized(&self, selection: &Selection, call: &Call) -> Option<Selection> {
        let Selection { candidate, cut, .. } = selection;
        self.fastest_with(candidate, call, cut.protocol, cut.blocks)
    }

    /// What [`Self::search`] finds for the class of `call`.
    pub(super) fn select_by_class(
        &self,
        loaded: Option<&Arc<Candidate>>,
        call: &Call,
    ) -> Result<Selection, Error> {
        let representative = self.representative(call);
        let class = SizeClass {
            loaded: loaded.map(|candidate| Arc::as_ptr(candidate).addr()),
            collective: call.collective,
            root: call.root,
            data_type: call.data_type,
            count: representative.count,
        };
        let search = |call| self.search(loaded, call);
        let of_class = match lock(&self.size_classes).entry(class) {
            Entry::Occupied(known) => Some(known.get().clone()),
            Entry::Vacant(new) => (search(&representative).ok()).map(|it| new.insert(it).clone()),
        };
        // A refusal must be about the call itself.
        (of_class.and_then(|selection| self.resized(&selection, call)))
            .map_or_else(|| search(call), Ok)
    }
}
