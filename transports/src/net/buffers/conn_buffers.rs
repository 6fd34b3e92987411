//! A rank's buffers for one peer on another node.
//!
//! Host memory holds the inbox, the outbox, then the mailboxes. The FIFOs can lie in GPU
//! memory instead: the inbox's, then the outbox's.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaContext;

use super::call_log::CallLogReceiver;
use super::mailbox::MailboxView;
use crate::Error;
use crate::link::{Channel, FIFO_SLOTS, LinkLayout, Mailbox, RemoteState, Route, Signals};
use crate::memory::cuda::DeviceMemory;
use crate::memory::host::{HostMemory, PAGE};
use crate::memory::ipc::EXPORTED_BLOCK;

/// Behind the blocks' mailboxes each channel has one for receives and one for sends.
const CHANNEL_MAILBOXES: u64 = 2;

/// The index of a channel's first mailbox.
fn channel_mailbox(layout: &LinkLayout, channel: u32) -> u64 {
    u64::from(layout.block_count) + u64::from(channel) * CHANNEL_MAILBOXES
}

#[derive(Clone)]
pub(crate) struct ConnBuffers {
    pub(crate) memory: Arc<HostMemory>,
    gpu: Option<Arc<DeviceMemory>>,
    layout: LinkLayout,
    /// How much of one link lies in host memory.
    link_bytes: u64,
    /// Checks the entries of the call log that come among the peer's flags.
    pub call_log: Option<Arc<CallLogReceiver>>,
}

impl ConnBuffers {
    /// With a `context`, the FIFOs lie on its GPU.
    pub fn new(layout: LinkLayout, context: Option<&Arc<CudaContext>>) -> Result<Self, Error> {
        let fifos = layout.bytes - layout.channel_fifos;
        let on_gpu = |context| {
            let bytes = (2 * fifos as usize).next_multiple_of(EXPORTED_BLOCK);
            DeviceMemory::uninitialised(context, bytes).map(Arc::new)
        };
        let gpu = context.map(on_gpu).transpose()?;
        let link_bytes = context.map_or(layout.bytes, |_| layout.channel_fifos);
        let mailboxes =
            channel_mailbox(&layout, layout.channel_count) * size_of::<Mailbox>() as u64;
        let bytes = (2 * link_bytes + mailboxes).next_multiple_of(PAGE);
        Ok(Self {
            memory: Arc::new(HostMemory::zeroed(bytes as usize)?),
            gpu,
            layout,
            link_bytes,
            call_log: None,
        })
    }

    /// The addresses of the host memory, which is whole pages and starts with the inbox.
    pub fn host(&self) -> Range<u64> {
        let start = self.memory.address;
        start..start + self.memory.bytes as u64
    }

    /// The addresses of the GPU memory, which is one allocation.
    pub fn gpu(&self) -> Option<Range<u64>> {
        (self.gpu.as_ref()).map(|memory| memory.address()..memory.address() + memory.bytes() as u64)
    }

    /// The links, given where their host memory is seen.
    fn route(&self, start: u64) -> Route {
        Route {
            inbox: start,
            outbox: start + self.link_bytes,
        }
    }

    /// What the offsets of the FIFOs count from, if those are in GPU memory.
    pub fn gpu_route(&self) -> Option<Route> {
        let inbox = self.gpu()?.start.wrapping_sub(self.layout.channel_fifos);
        let outbox = inbox.wrapping_add(self.layout.bytes - self.layout.channel_fifos);
        Some(Route { inbox, outbox })
    }

    fn mailbox_offset(&self, index: u64) -> u64 {
        2 * self.link_bytes + index * size_of::<Mailbox>() as u64
    }

    /// Tells the channels, which see the memory at `start`, where their mailboxes are. Gives the links, and
    /// the state with which each block begins.
    pub fn open(&self, start: u64) -> (Route, Vec<RemoteState>) {
        let (layout, mailbox) = (&self.layout, |index| start + self.mailbox_offset(index));
        for channel in 0..layout.channel_count {
            let field = channel as usize * size_of::<Channel>() + offset_of!(Channel, mailboxes);
            // SAFETY: the layout has these words.
            unsafe { self.word(layout.channels + field as u64) }
                .store(mailbox(channel_mailbox(layout, channel)), Ordering::Release);
        }
        let state = |block: u32| RemoteState {
            mailbox: mailbox(block.into()),
            ..RemoteState::default()
        };
        let states = (0..layout.block_count).map(state);
        (self.route(start), states.collect())
    }

    /// The blocks' mailboxes, which must not be used once all clones of `self` are gone.
    pub fn block_mailboxes(&self) -> impl Iterator<Item = MailboxView> + use<> {
        self.mailboxes(0..self.layout.block_count.into())
    }

    /// The same for the first channel, or for `all`.
    pub fn channel_mailboxes(&self, all: bool) -> impl Iterator<Item = MailboxView> + use<> {
        let channels = [0, if all { self.layout.channel_count } else { 1 }];
        let [first, end] = channels.map(|it| channel_mailbox(&self.layout, it));
        self.mailboxes(first..end)
    }

    /// See [`MailboxView::abandon`].
    pub fn abandon(&self) {
        (self.block_mailboxes().chain(self.channel_mailboxes(true))).for_each(MailboxView::abandon);
    }

    fn mailboxes(&self, indices: Range<u64>) -> impl Iterator<Item = MailboxView> + use<> {
        let first = self.memory.address + self.mailbox_offset(0);
        let addresses = indices.map(move |index| first + index * size_of::<Mailbox>() as u64);
        // SAFETY: the memory holds this many mailboxes.
        addresses.filter_map(|address| unsafe { MailboxView::at(address) })
    }

    /// # Safety
    ///
    /// `offset` must be that of a word of the inbox that is only accessed atomically.
    unsafe fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { AtomicU64::from_ptr((self.memory.address + offset) as *mut u64) }
    }

    /// Stores a peer's flag. Returns false if `offset` is not one that a peer may write.
    #[must_use]
    pub fn store(&self, offset: u64, value: u64) -> bool {
        let call_log = self.call_log.as_deref();
        let Some(flag) = self.flag(offset) else {
            return call_log
                .and_then(|call_log| call_log.take(offset, value))
                .is_some();
        };
        if !call_log.is_some_and(CallLogReceiver::is_aborted) {
            flag.store(value, Ordering::Release);
        }
        true
    }

    /// The inbox's word at `offset`, if it is one of those that a peer writes.
    fn flag(&self, offset: u64) -> Option<&AtomicU64> {
        let (layout, each) = (&self.layout, size_of::<Signals>() as u64);
        let (field, first_hash) = ((offset % each) as usize, offset_of!(Signals, slot_hashes));
        let mut hashes = (first_hash..)
            .step_by(size_of::<u64>())
            .take(FIFO_SLOTS as usize);
        let is_of_block = offset / each < u64::from(layout.block_count)
            && (field == offset_of!(Signals, progress) || hashes.any(|it| it == field));
        let of_ring = [offset_of!(Channel, filled), offset_of!(Channel, emptied)];
        let (within, each) = (
            offset.wrapping_sub(layout.channels),
            size_of::<Channel>() as u64,
        );
        let is_of_ring = within / each < u64::from(layout.channel_count)
            && of_ring.contains(&((within % each) as usize));
        // SAFETY: these are aligned words of the inbox, which its reader polls atomically.
        (is_of_block || is_of_ring).then(|| unsafe { self.word(offset) })
    }

    /// The parts of a link whose bytes cross the network: the channels' FIFOs, then the Simple ones.
    pub fn fifo_regions(&self) -> [Range<u64>; 2] {
        let layout = &self.layout;
        [
            layout.channel_fifos..layout.ll_fifos,
            layout.simple_fifos..layout.bytes,
        ]
    }

    /// As [`Self::fifo`], if the range lies in host memory.
    pub fn host_fifo(&self, range: &Range<u64>) -> Option<[*mut [u8]; 2]> {
        (self.fifo(range)).filter(|[inbox, _]| self.host().contains(&(inbox.addr() as u64)))
    }

    /// Where `range` is in the inbox and in the outbox, if it lies within the channels' FIFOs or the
    /// Simple ones. They are at GPU addresses if there is [`Self::gpu`] memory.
    pub fn fifo(&self, range: &Range<u64>) -> Option<[*mut [u8]; 2]> {
        let regions = self.fifo_regions();
        let holds = |region: &Range<u64>| region.start <= range.start && range.end <= region.end;
        let Route { inbox, outbox } = self.gpu_route().unwrap_or(self.route(self.memory.address));
        let place = |link: u64| {
            let start = link.wrapping_add(range.start) as *mut u8;
            std::ptr::slice_from_raw_parts_mut(start, (range.end - range.start) as usize)
        };
        (!range.is_empty() && regions.iter().any(holds)).then(|| [inbox, outbox].map(place))
    }
}
