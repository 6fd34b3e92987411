//! A link's use of one local port: its registered memory, and its queue pairs to one remote port.

use std::fmt::Display;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;

use ibverbs_sys::{self as sys, ibv_access_flags as Access, ibv_wc_status::IBV_WC_WR_FLUSH_ERR};
use serde::{Deserialize, Serialize};

use super::device::{CompletionQueue, Device, MemoryRegion, ProtectionDomain};
use super::endpoint::Endpoint;
use super::queue_pair::{Markers, QueuePair, RemoteAddress, WorkId, WorkRequest, describe};
use super::stripes::{Marker, Sequencer};
use crate::memory::host::HostMemory;
use crate::net::buffers::ConnBuffers;
use crate::net::settings::VerbsSettings;

const SLOT_BYTES: u32 = size_of::<Markers>() as u32;

/// What the other end needs to know of a rail.
#[derive(Serialize, Deserialize)]
pub(super) struct RailInfo {
    queue_pairs: Vec<u32>,
    /// Where each stretch of FIFOs starts in the inbox.
    inboxes: Vec<RemoteAddress>,
}

/// One stretch of FIFOs.
struct Fifos {
    /// The stretch's place in a link.
    range: Range<u64>,
    inbox: MemoryRegion,
    outbox: MemoryRegion,
    peers_inbox: RemoteAddress,
}

/// Holds markers back until the bytes before them are in GPU memory.
///
/// A completion in host memory says nothing about writes that are still on their way to the GPU.
/// But a PCIe read cannot pass them, so the device reads a byte of the inbox through a queue pair
/// that is connected to itself.
struct Flush {
    pair: QueuePair,
    inbox: RemoteAddress,
    /// The markers that came before the read in flight, and those that came after.
    covered: Vec<Marker>,
    uncovered: Vec<Marker>,
}

/// The fields are dropped in order: queue pairs, then regions, then the memory beneath.
pub(super) struct Rail {
    /// Our port, then the peer's.
    ends: [Endpoint; 2],
    pairs: Vec<QueuePair>,
    flush: Option<Flush>,
    depth: u32,
    domain: Rc<ProtectionDomain>,
    completions: Rc<CompletionQueue>,
    fifos: Vec<Fifos>,
    /// `depth` receives' markers for each queue pair, and a last one for flushes to read into.
    slots: MemoryRegion,
    _memory: (HostMemory, ConnBuffers),
}

impl Rail {
    /// Every rail has a domain of its own, in which the peer can write the inbox's FIFOs and nothing
    /// else. `dma_buf` is that of the buffers' GPU memory, unless `nvidia-peermem` maps it.
    pub(super) fn new(
        device: &Arc<Device>,
        ends: [Endpoint; 2],
        pairs: u16,
        buffers: &ConnBuffers,
        dma_buf: Option<BorrowedFd>,
    ) -> Result<Self, String> {
        let depth = (4096 / u32::from(pairs)).min(256);
        let slot_count = (u32::from(pairs) * depth + 1) as usize;
        let domain = ProtectionDomain::new(device)?;
        let completions = CompletionQueue::new(device, 2 * slot_count)?;
        let slot_bytes = slot_count * size_of::<Markers>();
        let memory = HostMemory::zeroed(slot_bytes).map_err(|error| error.to_string())?;
        let slots = std::ptr::slice_from_raw_parts_mut(memory.address as *mut u8, slot_bytes);
        // SAFETY: the rail owns the memory, and reads a slot only between its completion and its reuse.
        let slots =
            unsafe { MemoryRegion::new(&domain, slots, None, Access::IBV_ACCESS_LOCAL_WRITE) }?;

        let mut fifos = Vec::new();
        for range in buffers.fifo_regions() {
            let Some([inbox, outbox]) = buffers.fifo(&range) else {
                continue;
            };
            let gpu = (buffers.gpu()).filter(|gpu| gpu.contains(&(inbox.cast::<u8>() as u64)));
            let dma_buf = dma_buf.zip(gpu.map(|gpu| gpu.start));
            // Only completions tell of data, so the bus may write it in any order.
            let local = Access::IBV_ACCESS_RELAXED_ORDERING;
            // Of the queue pairs, only that of a flush allows reads.
            let remote = local | Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_READ;
            // SAFETY: the rail keeps the buffers, whose readers wait for a flag.
            let register =
                |bytes, access| unsafe { MemoryRegion::new(&domain, bytes, dma_buf, access) };
            let (inbox, outbox) = (register(inbox, remote)?, register(outbox, local)?);
            fifos.push(Fifos {
                range,
                inbox,
                outbox,
                peers_inbox: (0, 0),
            });
        }
        let pair = |index| QueuePair::new(&domain, &completions, index, depth);
        Ok(Self {
            ends,
            pairs: (0..pairs).map(pair).collect::<Result<_, _>>()?,
            flush: None,
            depth,
            domain,
            completions,
            fifos,
            slots,
            _memory: (memory, buffers.clone()),
        })
    }

    /// Adds a [`Flush`] of the FIFOs. Call this before [`Self::connect`].
    pub(super) fn flush_before_flags(&mut self) -> Result<(), String> {
        let index = self.pairs.len() as u16;
        let pair = QueuePair::new(&self.domain, &self.completions, index, 1)?;
        self.flush = self.fifos.last().map(|Fifos { inbox, .. }| Flush {
            pair,
            inbox: (inbox.address, inbox.remote_key()),
            covered: Vec::new(),
            uncovered: Vec::new(),
        });
        Ok(())
    }

    pub(super) fn info(&self) -> RailInfo {
        let inbox = |fifos: &Fifos| (fifos.inbox.address, fifos.inbox.remote_key());
        RailInfo {
            queue_pairs: self.pairs.iter().map(QueuePair::number).collect(),
            inboxes: self.fifos.iter().map(inbox).collect(),
        }
    }

    /// Puts the rail's two ports in front of an error, and the last news of ours behind it.
    fn with_endpoints(&self, words: impl Display) -> String {
        let [here, there] = &self.ends;
        let events = self.domain.device.events();
        let news = events.ports.get(&here.port.into());
        let news = news.map_or(String::new(), |news| format!("; {} {news}", here.name()));
        format!("from {here} to {there}: {words}{news}")
    }

    /// Fails if an event has ended the rail's work. This makes a system call.
    pub(super) fn check_events(&self) -> Result<(), String> {
        (self.completions.fault()).map_or(Ok(()), |fault| Err(self.with_endpoints(fault)))
    }

    fn slot(&self, index: u32) -> sys::ibv_sge {
        (self.slots).sge(u64::from(index * SLOT_BYTES), SLOT_BYTES)
    }

    pub(super) fn connect(
        &mut self,
        info: &RailInfo,
        settings: &VerbsSettings,
    ) -> Result<(), String> {
        if (info.queue_pairs.len(), info.inboxes.len()) != (self.pairs.len(), self.fifos.len()) {
            return Err(self.with_endpoints("the peer has other queue pairs or FIFOs than ours"));
        }
        for (fifos, &inbox) in self.fifos.iter_mut().zip(&info.inboxes) {
            fifos.peers_inbox = inbox;
        }
        let [here, there] = &self.ends;
        let connect_all = || {
            for ((index, pair), &number) in (0..).zip(&self.pairs).zip(&info.queue_pairs) {
                let access = Access::IBV_ACCESS_REMOTE_WRITE;
                pair.connect([here, there], number, access, settings)?;
                let mut slots = index * self.depth..(index + 1) * self.depth;
                slots.try_for_each(|slot| pair.receive(slot, self.slot(slot)))?;
            }
            self.flush.iter().try_for_each(|Flush { pair, .. }| {
                let access = Access::IBV_ACCESS_REMOTE_READ;
                pair.connect([here, here], pair.number(), access, settings)
            })
        };
        connect_all().map_err(|error| {
            self.with_endpoints(format_args!(
                "could not connect a queue pair: {error}; NCCL_IB_HCA and NCCL_IB_GID_INDEX choose \
                 other ports and addresses"
            ))
        })
    }

    /// Queues a write of `piece`, which lies in the outbox's FIFOs.
    pub(super) fn write(&mut self, pair: usize, piece: Range<u64>) {
        let holds = |it: &&Fifos| it.range.start <= piece.start && piece.end <= it.range.end;
        let Some(fifos) = self.fifos.iter().find(holds) else {
            return;
        };
        let (offset, (address, key)) = (piece.start - fifos.range.start, fifos.peers_inbox);
        let sge = fifos.outbox.sge(offset, (piece.end - piece.start) as u32);
        self.pairs[pair].queue(WorkRequest::Write(sge, (address.wrapping_add(offset), key)));
    }

    pub(super) fn send_marker(&mut self, pair: usize, marker: Marker) {
        self.pairs[pair].queue_marker(marker);
    }

    /// Posts queued work, and gives `sequencer` the markers whose bytes have arrived. Returns whether
    /// anything moved.
    pub(super) fn progress(&mut self, sequencer: &mut Sequencer) -> Result<bool, String> {
        let outcome = self.collect(sequencer).and_then(|has_completed| {
            let has_posted = self.send();
            Ok(
                has_posted.map_err(|error| format!("could not post work: {error}"))?
                    | has_completed,
            )
        });
        outcome.map_err(|words| self.with_endpoints(words))
    }

    fn send(&mut self) -> std::io::Result<bool> {
        let mut landing = self.slot(self.pairs.len() as u32 * self.depth);
        landing.length = 1;
        if let Some(flush) = &mut self.flush
            && flush.covered.is_empty()
            && !flush.uncovered.is_empty()
        {
            std::mem::swap(&mut flush.covered, &mut flush.uncovered);
            flush.pair.queue(WorkRequest::Read(landing, flush.inbox));
        }
        let flush = self.flush.as_mut().map(|flush| &mut flush.pair);
        let mut pairs = self.pairs.iter_mut().chain(flush);
        pairs.try_fold(false, |has_posted, pair| Ok(pair.send()? | has_posted))
    }

    fn collect(&mut self, sequencer: &mut Sequencer) -> Result<bool, String> {
        let mut room = [sys::ibv_wc::default(); 32];
        let all = (self.completions.poll(&mut room)).map_err(|error| error.to_string())?;
        if all.iter().any(|completion| completion.error().is_some()) {
            return Err(self.cause(all));
        }
        for completion in all {
            let id = bytemuck::cast::<_, WorkId>(completion.wr_id());
            match (self.pairs.get_mut(usize::from(id.pair)), &mut self.flush) {
                (Some(_), _) if id.is_receive != 0 => {
                    self.take_markers(id, completion.len(), sequencer)?
                }
                (Some(pair), _) => pair.retire(id),
                (None, Some(flush)) => {
                    flush.pair.retire(id);
                    (flush.covered.drain(..)).try_for_each(|marker| sequencer.arrive(marker))?;
                }
                (None, None) => return Err("the device completed work that is not ours".into()),
            }
        }
        Ok(!all.is_empty())
    }

    fn take_markers(
        &mut self,
        id: WorkId,
        bytes: usize,
        sequencer: &mut Sequencer,
    ) -> Result<(), String> {
        if bytes == 0 || !bytes.is_multiple_of(size_of::<Marker>()) {
            return Err(format!("the peer sent a flag of {bytes} bytes"));
        }
        let slot = self.slot(id.number);
        // SAFETY: the device has finished with this slot, and any bytes are markers.
        let markers = unsafe { (slot.addr as *const Markers).read_volatile() };
        let pair = &self.pairs[usize::from(id.pair)];
        (pair.receive(id.number, slot))
            .map_err(|error| format!("could not post a receive: {error}"))?;
        for marker in markers.into_iter().take(bytes / size_of::<Marker>()) {
            match &mut self.flush {
                Some(flush) if marker.follows_bytes() => flush.uncovered.push(marker),
                _ => sequencer.arrive(marker)?,
            }
        }
        Ok(())
    }

    /// Describes the error that came first. It flushes all other work of its queue pair, and those
    /// errors may be polled before it.
    fn cause(&self, seen: &[sys::ibv_wc]) -> String {
        let mut room = vec![sys::ibv_wc::default(); 2 * self.pairs.len() * self.depth as usize];
        let rest = self.completions.poll(&mut room).unwrap_or_default();
        let errors = seen.iter().chain(rest).filter_map(sys::ibv_wc::error);
        let cause = errors.min_by_key(|&(status, _)| status == IBV_WC_WR_FLUSH_ERR);
        let cause = cause.map(describe).into_iter();
        let fault = self.completions.fault().map(String::from);
        Vec::from_iter(cause.chain(fault)).join("; ")
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.pairs.iter().any(QueuePair::has_backlog)
    }

    pub(super) fn is_drained(&self) -> bool {
        self.pairs.iter().all(QueuePair::is_idle)
    }
}
