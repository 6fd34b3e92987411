//! A rank's memory for its two network links with one peer: inbox, outbox, then mailboxes.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::MailboxView;
use crate::Error;
use crate::host::{HostMemory, PAGE};
use crate::link::{Lane, LinkLayout, Mailbox, Route, Signals};

/// Behind the blocks' mailboxes come one for grouped receives and one for grouped sends.
const LANE_MAILBOXES: u64 = 2;

#[derive(Clone)]
pub(crate) struct Images {
    pub(crate) memory: Arc<HostMemory>,
    layout: LinkLayout,
}

impl Images {
    /// The length of the memory, in whole pages.
    pub(crate) fn bytes(layout: &LinkLayout) -> u64 {
        let mailboxes = u64::from(layout.block_count) + LANE_MAILBOXES;
        (2 * layout.bytes + mailboxes * size_of::<Mailbox>() as u64).next_multiple_of(PAGE)
    }

    pub(crate) fn new(layout: LinkLayout) -> Result<Self, Error> {
        let memory = Arc::new(HostMemory::zeroed(Self::bytes(&layout) as usize)?);
        Ok(Self { memory, layout })
    }

    fn mailbox_offset(&self, index: u64) -> u64 {
        2 * self.layout.bytes + index * size_of::<Mailbox>() as u64
    }

    /// Tells the rank's kernels, which see the memory at `start`, where their mailboxes are.
    pub(crate) fn open(&self, start: u64) -> Route {
        let of_block = |block| block * size_of::<Signals>() + offset_of!(Signals, mailbox);
        let fields = (0..self.layout.block_count as usize).map(|block| of_block(block) as u64);
        let of_lanes = self.layout.lanes + offset_of!(Lane, mailboxes) as u64;
        for (index, field) in (0..).zip(fields.chain([of_lanes])) {
            // SAFETY: the layout has these words.
            unsafe { self.word(field) }
                .store(start + self.mailbox_offset(index), Ordering::Release);
        }
        Route {
            inbox: start,
            outbox: start + self.layout.bytes,
        }
    }

    /// They must not be used once all clones of `self` are gone.
    pub(super) fn mailboxes(&self) -> impl Iterator<Item = MailboxView> {
        let indices = 0..u64::from(self.layout.block_count) + LANE_MAILBOXES;
        let addresses = indices.map(|index| self.memory.address + self.mailbox_offset(index));
        // SAFETY: the memory holds this many mailboxes, and the iterator borrows it.
        addresses.filter_map(|address| unsafe { MailboxView::at(address) })
    }

    /// # Safety
    ///
    /// `offset` must be that of a word of the inbox that is only accessed atomically.
    unsafe fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { AtomicU64::from_ptr((self.memory.address + offset) as *mut u64) }
    }

    /// The inbox's word at `offset`, if it is one of those that a peer writes.
    pub(super) fn flag(&self, offset: u64) -> Option<&AtomicU64> {
        let (layout, each) = (&self.layout, size_of::<Signals>() as u64);
        let is_progress = offset / each < u64::from(layout.block_count)
            && offset % each == offset_of!(Signals, progress) as u64;
        let of_ring = [offset_of!(Lane, filled), offset_of!(Lane, emptied)];
        let is_of_ring = of_ring
            .map(|field| layout.lanes + field as u64)
            .contains(&offset);
        // SAFETY: these are aligned words of the inbox, which its reader polls atomically.
        (is_progress || is_of_ring).then(|| unsafe { self.word(offset) })
    }

    /// Where `range` is in the inbox and in the outbox, if it lies within the lanes' FIFOs or the
    /// Simple ones.
    pub(super) fn fifo(&self, range: &Range<u64>) -> Option<[*mut [u8]; 2]> {
        let layout = &self.layout;
        let regions = [
            layout.lane_fifos..layout.ll_fifos,
            layout.simple_fifos..layout.bytes,
        ];
        let holds = |region: &Range<u64>| region.start <= range.start && range.end <= region.end;
        let place = |image: u64| {
            let start = (self.memory.address + image + range.start) as *mut u8;
            std::ptr::slice_from_raw_parts_mut(start, (range.end - range.start) as usize)
        };
        (!range.is_empty() && regions.iter().any(holds)).then(|| [0, layout.bytes].map(place))
    }
}
