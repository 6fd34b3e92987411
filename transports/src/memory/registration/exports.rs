//! The regions that one rank has posted, from the first call on each until all peers have unmapped it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use foldhash::HashMap;

use super::allocation;
use super::budget::Budget;
use super::graph::GraphChecks;
use super::table::{Posting, RegistrationTable, SLOTS};
use crate::bootstrap::Bootstrap;
use crate::memory::cuda::{self, DeviceMemory, Event, idle};
use crate::memory::region::{Kind, Region};
use crate::timeouts::{BRIEF_MAPPING_LIMIT, MAPPING_LIMIT, MAPPING_PAUSE, SWEEP_PAUSE};
use crate::{Error, lock};

/// The bytes of pieces for which peers get [`MAPPING_LIMIT`] once more.
const BYTES_PER_LIMIT: u64 = 256 << 20;

/// Why a region is wanted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    /// After it, the program may free the region at any time.
    PlainCall,
    GraphOrRegistration,
}

/// A region that peers are asked to map. Graphs, registrations and launches hold references to it.
pub(crate) struct Export {
    pub(crate) region: Region,
    /// None if the region could not be posted.
    slot: Option<usize>,
    posted_at: Instant,
    /// Once all peers have answered: what each rank adds to an address, if all have it mapped.
    shifts: OnceLock<Option<Vec<u64>>>,
    /// The end of the copy of the shifts to `views`, until that has been seen.
    upload: Mutex<Option<Event>>,
    /// Where kernels find the shifts.
    pub(crate) views: u64,
    /// An [`Allocation`](super::Allocation) counts as one.
    registrations: AtomicUsize,
    /// Each graph that holds the export has a reference to this.
    graphs: Arc<()>,
}

impl Export {
    /// Where the rank in this `place` of the node sees `address`.
    pub(crate) fn seen_by(&self, place: usize, address: u64) -> Option<u64> {
        Some(address.wrapping_add(self.shifts.get()?.as_ref()?[place]))
    }

    /// What a graph keeps for as long as it exists.
    pub(crate) fn hold_for_graph(self: &Arc<Self>) -> Arc<dyn Send + Sync> {
        Arc::new((self.clone(), self.graphs.clone()))
    }

    /// Whether only plain calls use the region, so that the program may free it at any time.
    fn is_for_plain_calls(&self) -> bool {
        !self.is_registered() && Arc::strong_count(&self.graphs) == 1
    }

    fn is_uploading(&self) -> bool {
        let mut upload = lock(&self.upload);
        upload.take_if(|event| !event.is_pending());
        upload.is_some()
    }

    pub(super) fn count_registration(&self) {
        self.registrations.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn is_registered(&self) -> bool {
        self.registrations.load(Ordering::Relaxed) > 0
    }
}

struct Entry {
    export: Arc<Export>,
    /// An [`Allocation`](super::Allocation)'s memory, which outlives the peers' mappings.
    memory: Option<Arc<DeviceMemory>>,
}

impl Entry {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.export) > 1 || self.memory.is_some()
    }
}

#[derive(Default)]
struct State {
    /// The posted regions, by their start and end.
    posted: HashMap<(u64, u64), Entry>,
    /// Withdrawn regions that a pending call may still use.
    draining: Vec<Entry>,
    /// Withdrawn regions that the peers have been asked to unmap.
    unmapping: Vec<Entry>,
    slots_used: usize,
    vacant: Vec<usize>,
    /// When a plain call last found too little free memory.
    refused_at: Option<Instant>,
    budget: Budget,
}

impl State {
    /// Whether plain calls may have `more` bytes mapped.
    fn has_room_for(&mut self, more: u64) -> bool {
        self.count_mapped();
        let has_slot = self.slots_used < SLOTS || !self.vacant.is_empty();
        let allows = |(free, _)| self.budget.allows(more, free as u64, Instant::now());
        has_slot && result::mem_get_info().is_ok_and(allows)
    }

    /// Tells the budget of the bytes that are mapped for plain calls, or are on their way back.
    fn count_mapped(&mut self) {
        let plain = self
            .posted
            .values()
            .filter(|it| it.export.is_for_plain_calls());
        let entries = plain.chain(&self.draining).chain(&self.unmapping);
        (self.budget).set_mapped(entries.map(|entry| entry.export.region.bytes()).sum());
    }

    fn take_slot(&mut self) -> Option<usize> {
        self.vacant.pop().or_else(|| {
            (self.slots_used < SLOTS).then(|| {
                self.slots_used += 1;
                self.slots_used - 1
            })
        })
    }

    fn remove_if(&mut self, mut is_due: impl FnMut(&Entry) -> bool) -> Vec<Entry> {
        let removed = self.posted.extract_if(|_, entry| is_due(entry));
        removed.map(|(_, entry)| entry).collect()
    }
}

/// What a registry shares with its threads, its registrations and its graphs.
pub(super) struct Exports {
    pub(super) context: Arc<CudaContext>,
    /// The ranks on our node, and our own place among them.
    pub(super) node: Vec<usize>,
    pub(super) rank: usize,
    pub(super) table: Arc<RegistrationTable>,
    /// For each slot and each rank, what that rank adds to one of our addresses.
    views: DeviceMemory,
    state: Mutex<State>,
    pub(super) checks: GraphChecks,
    pub(super) is_closed: AtomicBool,
}

impl Exports {
    pub(super) fn open(
        bootstrap: &Bootstrap,
        node: Vec<usize>,
        context: &Arc<CudaContext>,
    ) -> Result<Self, Error> {
        let table = Arc::new(RegistrationTable::open(bootstrap, &node)?);
        Ok(Self {
            context: context.clone(),
            rank: node.partition_point(|&rank| rank < bootstrap.rank()),
            node,
            views: DeviceMemory::uninitialised(context, SLOTS * table.ranks * size_of::<u64>())?,
            table,
            state: Mutex::default(),
            checks: GraphChecks::new(context)?,
            is_closed: AtomicBool::new(false),
        })
    }

    /// The export of `buffer`. A new one is posted for a `reason`, or for an allocation of ours. The
    /// rank's context must be current.
    pub(super) fn find(
        self: &Arc<Self>,
        buffer: Range<u64>,
        reason: Option<Reason>,
    ) -> Option<Arc<Export>> {
        let Some(region) = Region::of(buffer.clone()) else {
            log::debug!(target: "oxccl::reg", "calls on {buffer:#x?} are staged: the driver exports no such memory");
            return None;
        };
        let (mut state, key) = (lock(&self.state), (region.start, region.end));
        match state.posted.get(&key) {
            Some(entry) if entry.export.region == region => return Some(entry.export.clone()),
            Some(_) => self.withdraw_freed(&mut state),
            None => {}
        }
        let memory = allocation::adopt(region.start, self);
        if memory.is_none() && reason? == Reason::PlainCall {
            if (state.refused_at).is_some_and(|at| at.elapsed() < SWEEP_PAUSE) {
                return None;
            }
            if !state.has_room_for(region.bytes()) {
                if state.refused_at.replace(Instant::now()).is_none() {
                    log::info!(target: "oxccl::reg", "plain calls on new buffers are staged while GPU memory is short");
                }
                return None;
            }
        }
        let slot = self.post(&mut state, region).inspect_err(|reason| {
            log::info!(target: "oxccl::reg", "calls on {buffer:#x?} are staged: {reason}");
        });
        let first_view = slot.as_ref().map_or(0, |slot| slot * self.table.ranks);
        let export = Arc::new(Export {
            region,
            slot: slot.ok(),
            posted_at: Instant::now(),
            shifts: OnceLock::new(),
            upload: Mutex::default(),
            views: self.views.address() + (first_view * size_of::<u64>()) as u64,
            registrations: AtomicUsize::new(memory.is_some().into()),
            graphs: Arc::default(),
        });
        let entry = Entry {
            export: export.clone(),
            memory,
        };
        state.posted.insert(key, entry);
        Some(export)
    }

    fn post(&self, state: &mut State, region: Region) -> Result<usize, String> {
        let posting = Posting::of(&self.context, region).map_err(|error| error.to_string())?;
        let slot = (state.take_slot()).ok_or(format!("{SLOTS} regions are shared already"))?;
        self.table.post(self.rank, slot, Some(posting));
        Ok(slot)
    }

    /// Whether all peers have `export` mapped. A plain call gives them little time, since the next
    /// one can ask again.
    pub(super) fn await_mapping(&self, export: &Export, is_captured: bool) -> bool {
        let (Some(slot), region) = (export.slot, export.region) else {
            return false;
        };
        if let Some(shifts) = export.shifts.get() {
            return shifts.is_some() && !export.is_uploading();
        }
        let limit = match region.kind {
            _ if !is_captured && !export.is_registered() => BRIEF_MAPPING_LIMIT,
            Kind::MemAlloc => MAPPING_LIMIT,
            Kind::MemCreate => MAPPING_LIMIT * region.bytes().div_ceil(BYTES_PER_LIMIT) as u32,
        };
        if !self.await_answers(slot, export.posted_at, limit) {
            log::debug!(target: "oxccl::reg", "a call on {:#x} is staged: a peer has yet to map it", region.start);
            return false;
        }
        let slot = self.table.slot(self.rank, slot);
        let shift = |peer| match slot.answer(peer) {
            _ if peer == self.rank => Some(0),
            (generation, address) => (generation == slot.generation() && address != 0)
                .then(|| address.wrapping_sub(region.start)),
        };
        let shifts: Option<Vec<u64>> = (0..self.table.ranks).map(shift).collect();
        let shifts = shifts.filter(|shifts| {
            // SAFETY: the slot has a word for each rank, no call uses it yet, and it is not vacated
            // during the copy.
            let upload = unsafe { cuda::begin_upload(&self.context, export.views, shifts) };
            upload
                .map(|event| *lock(&export.upload) = Some(event))
                .is_ok()
        });
        let (is_mapped, since) = (
            export.shifts.get_or_init(|| shifts).is_some(),
            Instant::now(),
        );
        is_mapped && holds_within(since, limit, || !export.is_uploading())
    }

    fn await_answers(&self, slot: usize, since: Instant, limit: Duration) -> bool {
        holds_within(since, limit, || self.table.is_answered(self.rank, slot))
    }

    /// Ends one registration, and with the last hold the peers' mappings.
    pub(super) fn deregister(&self, export: Arc<Export>) {
        export.registrations.fetch_sub(1, Ordering::Relaxed);
        let region = export.region;
        drop(export);
        self.withdraw_and_wait(|entry| entry.export.region == region && !entry.is_held());
    }

    /// Ends the peers' mappings of all but the live regions of graphs and registrations. The rank's
    /// context must be current.
    pub(super) fn withdraw_unheld(&self) {
        self.withdraw_and_wait(|entry| !entry.is_held() || !entry.export.region.is_alive());
    }

    /// If no call is pending, this waits briefly for the peers, so that a free gives the memory back.
    fn withdraw_and_wait(&self, is_due: impl FnMut(&Entry) -> bool) {
        let mut state = lock(&self.state);
        let entries = state.remove_if(is_due);
        let slots: Vec<_> = entries.iter().flat_map(|it| it.export.slot).collect();
        state.draining.extend(entries);
        // Peers that have yet to answer an earlier request are busy, perhaps waiting for this rank.
        let are_peers_busy = !state.unmapping.iter().all(|entry| self.is_unmapped(entry));
        if !slots.is_empty() && self.ask_if_drained(&mut state) && !are_peers_busy {
            drop(state);
            let since = Instant::now();
            (slots.into_iter()).for_each(|slot| _ = self.await_answers(slot, since, MAPPING_LIMIT));
            drop(self.vacate());
        }
    }

    /// A program frees pieces only once its calls on them have ended, so the peers are asked at once.
    /// `cuMemFree` waits for calls by itself, and may still be doing so.
    fn withdraw_freed(&self, state: &mut State) {
        let freed = state.remove_if(|entry| !entry.export.region.is_alive());
        state.draining.extend(freed);
        let is_unused = |entry: &mut Entry| {
            entry.export.region.kind == Kind::MemCreate && !entry.export.region.is_alive()
        };
        let unused = state.draining.extract_if(.., is_unused).collect();
        self.ask_to_unmap(state, unused);
        self.ask_if_drained(state);
    }

    /// Peers touch a buffer only while our own call on it runs.
    fn ask_if_drained(&self, state: &mut State) -> bool {
        let is_drained = !state.draining.is_empty() && !idle::is_any_call_pending();
        if is_drained {
            let entries = std::mem::take(&mut state.draining);
            self.ask_to_unmap(state, entries);
        }
        is_drained
    }

    fn ask_to_unmap(&self, state: &mut State, entries: Vec<Entry>) {
        let slots = entries.iter().flat_map(|entry| entry.export.slot);
        slots.for_each(|slot| self.table.post(self.rank, slot, None));
        state.unmapping.extend(entries);
    }

    fn is_unmapped(&self, Entry { export, .. }: &Entry) -> bool {
        (export.slot).is_none_or(|slot| self.table.is_answered(self.rank, slot))
            && !export.is_uploading()
    }

    /// Frees the slots that all peers have unmapped, and gives the memory that was kept for them.
    fn vacate(&self) -> Vec<Arc<DeviceMemory>> {
        let state = &mut *lock(&self.state);
        let unmapped = (state.unmapping).extract_if(.., |entry| self.is_unmapped(entry));
        let vacate = |entry: Entry| {
            state.vacant.extend(entry.export.slot);
            entry.memory
        };
        unmapped.filter_map(vacate).collect()
    }

    /// Withdraws what the program has freed, and when memory is short all that nothing holds. Says
    /// whether anything is left to watch. The rank's context must be current.
    pub(super) fn sweep(&self) -> bool {
        self.checks.sweep();
        let memory = self.vacate();
        if !memory.is_empty() {
            idle::defer(move || drop(memory));
        }
        let mut state = lock(&self.state);
        if state.posted.values().any(|entry| !entry.is_held()) && !state.has_room_for(0) {
            let unheld = state.remove_if(|entry| !entry.is_held());
            state.draining.extend(unheld);
        }
        self.withdraw_freed(&mut state);
        state.count_mapped();
        state.posted.len() + state.draining.len() + state.unmapping.len() > 0
    }

    /// Withdraws all, and stops the mapper. What a failed call still uses, the peers unmap when they end.
    pub(super) fn close(&self) {
        let mut state = lock(&self.state);
        let all = state.remove_if(|_| true);
        state.draining.extend(all);
        self.ask_if_drained(&mut state);
        self.is_closed.store(true, Ordering::Release);
        self.table.wake(self.rank);
    }
}

impl allocation::Exporter for Exports {
    /// Ends the peers' mappings of our own allocation at `start`.
    fn release(&self, start: u64) {
        self.withdraw_and_wait(|entry| {
            entry.memory.is_some() && entry.export.region.start == start
        });
    }
}

fn holds_within(since: Instant, limit: Duration, condition: impl Fn() -> bool) -> bool {
    while !condition() {
        if since.elapsed() > limit {
            return false;
        }
        std::thread::sleep(MAPPING_PAUSE);
    }
    true
}
