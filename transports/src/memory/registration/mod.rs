//! Buffer registration, which lets ranks in other processes touch a rank's buffers.
//!
//! The owner posts an allocation in a shared [`table`], and a thread of each peer maps it. Mapping
//! can be held up by a kernel that waits for the owner. So the owner waits only briefly, and its
//! calls are staged until all have answered. Unmapping is [`idle`] work at both ends.

mod allocation;
mod table;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use cudarc::driver::{CudaContext, sys};

pub use self::allocation::Allocation;
use self::table::{RegistrationTable, SLOTS};
use crate::bootstrap::Bootstrap;
use crate::memory::cuda::{self, Attempt, DeviceMemory, SetUp, idle};
use crate::memory::ipc::{Handle, Import};
use crate::timeouts::{Deadline, MAPPING_LIMIT, MAPPING_PAUSE};
use crate::{Error, lock, spawn};

/// One allocation that peers are asked to map.
struct Export {
    end: u64,
    /// How many registrations hold the export. An [`Allocation`] counts as one.
    holders: usize,
    state: State,
    /// An [`Allocation`]'s memory, which must outlive the peers' mappings.
    memory: Option<Arc<DeviceMemory>>,
}

#[derive(Clone, Copy)]
enum State {
    /// The allocation could not be exported, so calls on it are staged.
    Private,
    /// The allocation is in this slot, and the peers' answers are awaited until the deadline.
    Posted(usize, Deadline),
    /// All peers have answered, and whether all have it mapped.
    Answered(usize, bool),
}

#[derive(Default)]
struct Exports {
    /// The exports, by start address.
    exports: BTreeMap<u64, Export>,
    slots_used: usize,
}

impl Exports {
    fn find(&mut self, address: u64) -> Option<(u64, &mut Export)> {
        let (&start, export) = self.exports.range_mut(..=address).next_back()?;
        (address < export.end).then_some((start, export))
    }

    /// Ends one hold on the export at `start`, and gives the export if that was the last.
    fn unhold(&mut self, start: u64) -> Option<Export> {
        let export = self.exports.get_mut(&start)?;
        export.holders -= 1;
        (export.holders == 0).then(|| self.exports.remove(&start))?
    }
}

/// What one rank has exported to the others of its communicator, and has mapped of theirs.
pub struct Registry {
    context: Arc<CudaContext>,
    rank: usize,
    table: Arc<RegistrationTable>,
    /// For each slot and each rank, what that rank adds to one of our addresses.
    views: DeviceMemory,
    own: Mutex<Exports>,
    /// Slots whose buffers all peers have unmapped.
    vacant: Arc<Mutex<Vec<usize>>>,
    must_stop: Arc<AtomicBool>,
    mapper: Option<JoinHandle<()>>,
}

/// Keeps an allocation registered until it is dropped.
pub struct Registered(std::sync::Weak<Registry>, u64);

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(registry) = self.0.upgrade() {
            registry.release(self.1);
        }
    }
}

impl Registry {
    /// All ranks must call this, and have `p2p` links with each other.
    pub fn open(bootstrap: &Bootstrap, context: &Arc<CudaContext>) -> Result<Arc<Self>, Error> {
        let (table, rank) = (
            Arc::new(RegistrationTable::open(bootstrap)?),
            bootstrap.rank(),
        );
        let views = DeviceMemory::uninitialised(context, SLOTS * table.ranks * size_of::<u64>())?;
        let must_stop = Arc::new(AtomicBool::new(false));
        let parts = (table.clone(), context.clone(), must_stop.clone());
        let mapper = spawn("mapper", move || {
            map_peers(parts.0, rank, &parts.1, &parts.2)
        })?;
        Ok(Arc::new(Self {
            context: context.clone(),
            rank,
            table,
            views,
            own: Mutex::default(),
            vacant: Arc::default(),
            must_stop,
            mapper: Some(mapper),
        }))
    }

    /// Registers the allocation that holds `address`, which must outlive the result. Calls on memory
    /// that the driver does not know as an allocation are staged.
    pub fn register(self: &Arc<Self>, address: u64) -> Result<Option<Registered>, Error> {
        let _set_up = SetUp::enter(&self.context)?;
        let mut own = lock(&self.own);
        let start = match self.find(&mut own, address) {
            Some((start, export)) => {
                export.holders += 1;
                start
            }
            None => {
                let (mut start, mut bytes) = (0, 0);
                // SAFETY: the outputs are locals, and the driver checks the address.
                let found =
                    unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut bytes, address) };
                if let Err(error) = found.to("find their allocation") {
                    log::info!(target: "oxccl::reg", "calls on the bytes at {address:#x} are staged: {error}");
                    return Ok(None);
                }
                self.post(&mut own, start, bytes, None);
                start
            }
        };
        Ok(Some(Registered(Arc::downgrade(self), start)))
    }

    /// The export that holds `address`. An [`Allocation`] gets one now.
    fn find<'a>(
        self: &Arc<Self>,
        own: &'a mut Exports,
        address: u64,
    ) -> Option<(u64, &'a mut Export)> {
        if own.find(address).is_none() {
            let memory = allocation::adopt(address, self)?;
            self.post(own, memory.address(), memory.bytes(), Some(memory));
        }
        own.find(address)
    }

    fn post(&self, own: &mut Exports, start: u64, bytes: usize, memory: Option<Arc<DeviceMemory>>) {
        let posted = Handle::export(&self.context, start)
            .map_err(|error| error.to_string())
            .and_then(|handle| {
                let slot = self.vacant_slot(own);
                let slot = slot.ok_or(format!("{SLOTS} allocations are shared already"))?;
                self.table.post(self.rank, slot, Some(handle));
                Ok(State::Posted(slot, Deadline::after(MAPPING_LIMIT)))
            });
        let state = posted.unwrap_or_else(|reason| {
            log::info!(target: "oxccl::reg", "calls on the {bytes} bytes at {start:#x} are staged: {reason}");
            State::Private
        });
        let export = Export {
            end: start + bytes as u64,
            holders: 1,
            state,
            memory,
        };
        own.exports.insert(start, export);
    }

    fn vacant_slot(&self, own: &mut Exports) -> Option<usize> {
        let reused = lock(&self.vacant).pop();
        reused.or_else(|| {
            (own.slots_used < SLOTS).then(|| {
                own.slots_used += 1;
                own.slots_used - 1
            })
        })
    }

    fn await_answers(&self, slot: usize, deadline: Deadline) -> bool {
        while !self.table.is_answered(self.rank, slot) {
            if deadline.has_passed() {
                return false;
            }
            std::thread::sleep(MAPPING_PAUSE);
        }
        true
    }

    fn views_of(&self, slot: usize) -> u64 {
        self.views.address() + (slot * self.table.ranks * size_of::<u64>()) as u64
    }

    /// The offset that `peer` adds to the addresses of the allocation in `slot`, if it has that mapped.
    fn shift(&self, slot: usize, start: u64, peer: usize) -> Option<u64> {
        let slot = self.table.slot(self.rank, slot);
        let (generation, address) = slot.answer(peer);
        match peer == self.rank {
            true => Some(0),
            false => (generation == slot.generation() && address != 0)
                .then(|| address.wrapping_sub(start)),
        }
    }

    /// The slot and start of the allocation that holds `address`, if all peers have it mapped.
    fn mapped(self: &Arc<Self>, address: u64) -> Option<(usize, u64)> {
        let mut own = lock(&self.own);
        let (start, export) = self.find(&mut own, address)?;
        if let State::Posted(slot, deadline) = export.state
            && self.await_answers(slot, deadline)
        {
            let shifts = (0..self.table.ranks).map(|peer| self.shift(slot, start, peer));
            let is_mapped = shifts.collect::<Option<Vec<u64>>>().is_some_and(|shifts| {
                let (from, bytes) = (shifts.as_ptr() as u64, size_of_val(&shifts[..]));
                // SAFETY: both ranges have a word for each rank, and no call uses a new slot yet.
                unsafe { cuda::copy(&self.context, self.views_of(slot), from, bytes) }.is_ok()
            });
            export.state = State::Answered(slot, is_mapped);
        }
        match export.state {
            State::Answered(slot, true) => Some((slot, start)),
            _ => None,
        }
    }

    /// Where kernels find what each rank adds to `address`, if all can reach it.
    pub fn views(self: &Arc<Self>, address: u64) -> Option<u64> {
        Some(self.views_of(self.mapped(address)?.0))
    }

    /// Where `peer` sees `address`.
    pub fn seen_by(self: &Arc<Self>, peer: usize, address: u64) -> Option<u64> {
        if peer == self.rank {
            return Some(address);
        }
        let (slot, start) = self.mapped(address)?;
        Some(address.wrapping_add(self.shift(slot, start, peer)?))
    }

    fn are_shared(self: &Arc<Self>, buffers: [u64; 2]) -> bool {
        (buffers.iter()).all(|&address| address == 0 || self.mapped(address).is_some())
    }

    /// Whether the collective with the number `call` may be direct. All ranks get the same answer,
    /// however often they ask: no until a call begins on shared buffers, so that others never pay
    /// for a veto.
    pub fn begin_call(self: &Arc<Self>, call: u64, buffers: [u64; 2]) -> bool {
        self.table.begin_call(call, || self.are_shared(buffers))
    }

    /// What [`Self::begin_call`] would say if all ranks' buffers were of one kind.
    pub fn expects_direct(self: &Arc<Self>, buffers: [u64; 2]) -> bool {
        self.table.is_switched() || (buffers != [0; 2] && self.are_shared(buffers))
    }

    /// Ends one hold on the export at `start`, and with the last the peers' mappings.
    fn release(&self, start: u64) {
        let last = lock(&self.own).unhold(start);
        self.withdraw(last);
    }

    /// Has the peers unmap `exports` once our calls have ended, and with them the peers' accesses.
    ///
    /// If no call is pending, this waits briefly for the peers, so that freeing the memory gives it back.
    fn withdraw(&self, exports: impl IntoIterator<Item = Export>) {
        let posted = |Export { state, memory, .. }| match state {
            State::Posted(slot, _) | State::Answered(slot, _) => Some((slot, memory)),
            State::Private => None,
        };
        let (slots, mut memory): (Vec<_>, Vec<_>) = exports.into_iter().filter_map(posted).unzip();
        if slots.is_empty() {
            return;
        }
        let (table, rank) = (self.table.clone(), self.rank);
        let ask = move |table: &RegistrationTable, slots: &[usize]| {
            slots.iter().for_each(|&slot| table.post(rank, slot, None));
        };
        let mut has_asked = idle::if_idle(|| ask(&table, &slots)).is_some();
        let deadline = Deadline::after(MAPPING_LIMIT);
        for &slot in slots.iter().filter(|_| has_asked) {
            self.await_answers(slot, deadline);
        }
        let (vacant, must_stop) = (self.vacant.clone(), self.must_stop.clone());
        idle::retry_when_idle(move || {
            if !std::mem::replace(&mut has_asked, true) {
                ask(&table, &slots);
            }
            // A peer that was killed never answers.
            let is_unmapped = slots.iter().all(|&slot| table.is_answered(rank, slot))
                || must_stop.load(Ordering::Acquire);
            if is_unmapped {
                memory.clear();
                lock(&vacant).extend(&slots);
            }
            is_unmapped
        });
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let exports = std::mem::take(&mut lock(&self.own).exports);
        self.withdraw(exports.into_values());
        self.must_stop.store(true, Ordering::Release);
        self.table.wake(self.rank);
        if let Some(mapper) = self.mapper.take() {
            let _ = mapper.join();
        }
    }
}

/// Keeps the mappings of `rank` in step with its peers' slots.
fn map_peers(
    table: Arc<RegistrationTable>,
    rank: usize,
    context: &Arc<CudaContext>,
    must_stop: &AtomicBool,
) {
    // By owner and slot: the latest generation seen, and its mapping.
    let mut known: BTreeMap<_, (u64, Option<Import>)> = BTreeMap::new();
    loop {
        let wakeups = table.wakeups(rank);
        if must_stop.load(Ordering::Acquire) {
            break;
        }
        for owner in (0..table.ranks).filter(|&owner| owner != rank) {
            for (index, slot) in table.slots(owner).enumerate() {
                let (seen, import) = known.entry((owner, index)).or_default();
                let generation = slot.generation();
                if std::mem::replace(seen, generation) == generation {
                    continue;
                }
                if generation % 2 == 1 {
                    let tell = |error: &Error| log::info!(target: "oxccl::reg", "calls on a buffer of rank {owner} are staged: {error}");
                    *import = Import::open(context, slot.handle()).inspect_err(tell).ok();
                    slot.reply(rank, generation, import.as_ref().map_or(0, |it| it.address));
                } else {
                    let (table, import) = (table.clone(), import.take());
                    idle::when_idle(move || {
                        drop(import);
                        table.slot(owner, index).reply(rank, generation, 0);
                    });
                }
            }
        }
        table.sleep(rank, wakeups);
    }
    idle::when_idle(move || {
        drop(known);
        table.leave(rank);
    });
}
