//! Lets ranks in other processes touch a rank's buffers.
//!
//! The owner posts an allocation on a shared [`table`], and a thread of each peer maps it. Mapping
//! can be held up by a kernel that waits for the owner. So the owner waits only briefly, and its
//! calls are staged until all have answered. Unmapping is [`idle`] work at both ends.

mod allocation;
mod table;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};

pub use self::allocation::Allocation;
use self::table::{Board, SLOTS};
use crate::bootstrap::Bootstrap;
use crate::memory::cuda::{self, Attempt, DeviceMemory, SetUp};
use crate::memory::ipc::{Handle, Import};
use crate::{Error, idle, lock, spawn};

/// How long an owner waits for its peers to map or unmap an allocation.
const PATIENCE: Duration = Duration::from_millis(500);

/// One allocation that peers are asked to map.
struct Share {
    end: u64,
    /// Its registrations, and its [`Allocation`] if it has one.
    holders: usize,
    state: State,
    /// An [`Allocation`]'s memory, which must outlive the peers' mappings.
    memory: Option<Arc<DeviceMemory>>,
}

#[derive(Clone, Copy)]
enum State {
    /// Calls on it are staged.
    Private,
    /// It is in this slot, and is waited for until then.
    Posted(usize, Instant),
    /// All peers have answered, and whether all have it mapped.
    Answered(usize, bool),
}

#[derive(Default)]
struct Own {
    /// By start.
    shares: BTreeMap<u64, Share>,
    slots_used: usize,
}

impl Own {
    fn find(&mut self, address: u64) -> Option<(u64, &mut Share)> {
        let (&start, share) = self.shares.range_mut(..=address).next_back()?;
        (address < share.end).then_some((start, share))
    }

    /// Ends one hold on the share at `start`, and gives the share if that was the last.
    fn let_go(&mut self, start: u64) -> Option<Share> {
        let share = self.shares.get_mut(&start)?;
        share.holders -= 1;
        (share.holders == 0).then(|| self.shares.remove(&start))?
    }
}

/// What one rank has shared with the others of its communicator, and has mapped of theirs.
pub struct Registry {
    context: Arc<CudaContext>,
    rank: usize,
    board: Arc<Board>,
    /// For each slot and each rank, what that rank adds to one of our addresses.
    views: DeviceMemory,
    own: Mutex<Own>,
    /// Slots whose buffers all peers have unmapped.
    vacant: Arc<Mutex<Vec<usize>>>,
    must_leave: Arc<AtomicBool>,
    mapper: Option<JoinHandle<()>>,
}

/// Keeps an allocation shared until it is dropped.
pub struct Registered(std::sync::Weak<Registry>, u64);

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(shares) = self.0.upgrade() {
            shares.release(self.1);
        }
    }
}

impl Registry {
    /// All ranks must call this, and have `p2p` links with each other.
    pub fn open(bootstrap: &Bootstrap, context: &Arc<CudaContext>) -> Result<Arc<Self>, Error> {
        let (board, rank) = (Arc::new(Board::open(bootstrap)?), bootstrap.rank());
        let views = DeviceMemory::uninitialised(context, SLOTS * board.ranks * size_of::<u64>())?;
        let must_leave = Arc::new(AtomicBool::new(false));
        let parts = (board.clone(), context.clone(), must_leave.clone());
        let mapper = spawn("mapper", move || {
            map_peers(parts.0, rank, &parts.1, &parts.2)
        })?;
        Ok(Arc::new(Self {
            context: context.clone(),
            rank,
            board,
            views,
            own: Mutex::default(),
            vacant: Arc::default(),
            must_leave,
            mapper: Some(mapper),
        }))
    }

    /// Registry the allocation that holds `address`, which must outlive the result. Calls on memory
    /// that the driver does not know as an allocation are staged.
    pub fn register(self: &Arc<Self>, address: u64) -> Result<Option<Registered>, Error> {
        let _set_up = SetUp::enter(&self.context)?;
        let mut own = lock(&self.own);
        let start = match self.find(&mut own, address) {
            Some((start, share)) => {
                share.holders += 1;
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

    /// The share that holds `address`. An [`Allocation`] gets one now.
    fn find<'a>(self: &Arc<Self>, own: &'a mut Own, address: u64) -> Option<(u64, &'a mut Share)> {
        if own.find(address).is_none() {
            let memory = allocation::adopt(address, self)?;
            self.post(own, memory.address(), memory.bytes(), Some(memory));
        }
        own.find(address)
    }

    fn post(&self, own: &mut Own, start: u64, bytes: usize, memory: Option<Arc<DeviceMemory>>) {
        let posted = Handle::export(&self.context, start)
            .map_err(|error| error.to_string())
            .and_then(|handle| {
                let slot = self.vacant_slot(own);
                let slot = slot.ok_or(format!("{SLOTS} allocations are shared already"))?;
                self.board.post(self.rank, slot, Some(handle));
                Ok(State::Posted(slot, Instant::now() + PATIENCE))
            });
        let state = posted.unwrap_or_else(|reason| {
            log::info!(target: "oxccl::reg", "calls on the {bytes} bytes at {start:#x} are staged: {reason}");
            State::Private
        });
        let share = Share {
            end: start + bytes as u64,
            holders: 1,
            state,
            memory,
        };
        own.shares.insert(start, share);
    }

    fn vacant_slot(&self, own: &mut Own) -> Option<usize> {
        let reused = lock(&self.vacant).pop();
        reused.or_else(|| {
            (own.slots_used < SLOTS).then(|| {
                own.slots_used += 1;
                own.slots_used - 1
            })
        })
    }

    fn await_answers(&self, slot: usize, until: Instant) -> bool {
        while !self.board.is_answered(self.rank, slot) {
            if Instant::now() > until {
                return false;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        true
    }

    fn views_of(&self, slot: usize) -> u64 {
        self.views.address() + (slot * self.board.ranks * size_of::<u64>()) as u64
    }

    /// What `peer` adds to the addresses of the allocation in `slot`, if it has that mapped.
    fn shift(&self, slot: usize, start: u64, peer: usize) -> Option<u64> {
        let slot = self.board.slot(self.rank, slot);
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
        let (start, share) = self.find(&mut own, address)?;
        if let State::Posted(slot, until) = share.state
            && self.await_answers(slot, until)
        {
            let shifts = (0..self.board.ranks).map(|peer| self.shift(slot, start, peer));
            let is_mapped = shifts.collect::<Option<Vec<u64>>>().is_some_and(|shifts| {
                let (from, bytes) = (shifts.as_ptr() as u64, size_of_val(&shifts[..]));
                // SAFETY: both ranges have a word for each rank, and no call uses a new slot yet.
                unsafe { cuda::copy(&self.context, self.views_of(slot), from, bytes) }.is_ok()
            });
            share.state = State::Answered(slot, is_mapped);
        }
        match share.state {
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
        self.board.begin_call(call, || self.are_shared(buffers))
    }

    /// What [`Self::begin_call`] would say if all ranks' buffers were of one kind.
    pub fn expects_direct(self: &Arc<Self>, buffers: [u64; 2]) -> bool {
        self.board.is_switched() || (buffers != [0; 2] && self.are_shared(buffers))
    }

    /// Ends one hold on the share at `start`, and with the last the peers' mappings.
    fn release(&self, start: u64) {
        let last = lock(&self.own).let_go(start);
        self.withdraw(last);
    }

    /// Has the peers unmap `shares` once our calls have ended, which they do after the peers' visits.
    ///
    /// If that is now, it waits briefly for the peers, so that freeing the memory gives it back.
    fn withdraw(&self, shares: impl IntoIterator<Item = Share>) {
        let posted = |Share { state, memory, .. }| match state {
            State::Posted(slot, _) | State::Answered(slot, _) => Some((slot, memory)),
            State::Private => None,
        };
        let (slots, mut memory): (Vec<_>, Vec<_>) = shares.into_iter().filter_map(posted).unzip();
        if slots.is_empty() {
            return;
        }
        let (board, rank) = (self.board.clone(), self.rank);
        let ask = move |board: &Board, slots: &[usize]| {
            slots.iter().for_each(|&slot| board.post(rank, slot, None));
        };
        let mut has_asked = idle::if_idle(|| ask(&board, &slots)).is_some();
        let until = Instant::now() + PATIENCE;
        for &slot in slots.iter().filter(|_| has_asked) {
            self.await_answers(slot, until);
        }
        let (vacant, must_leave) = (self.vacant.clone(), self.must_leave.clone());
        idle::retry_when_idle(move || {
            if !std::mem::replace(&mut has_asked, true) {
                ask(&board, &slots);
            }
            // A peer that was killed never answers.
            let is_unmapped = slots.iter().all(|&slot| board.is_answered(rank, slot))
                || must_leave.load(Ordering::Acquire);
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
        let shares = std::mem::take(&mut lock(&self.own).shares);
        self.withdraw(shares.into_values());
        self.must_leave.store(true, Ordering::Release);
        self.board.ring(self.rank);
        if let Some(mapper) = self.mapper.take() {
            let _ = mapper.join();
        }
    }
}

/// Keeps the mappings of `rank` in step with its peers' slots.
fn map_peers(board: Arc<Board>, rank: usize, context: &Arc<CudaContext>, must_leave: &AtomicBool) {
    // By owner and slot: the latest generation seen, and its mapping.
    let mut known: BTreeMap<_, (u64, Option<Import>)> = BTreeMap::new();
    loop {
        let rings = board.rings(rank);
        if must_leave.load(Ordering::Acquire) {
            break;
        }
        for owner in (0..board.ranks).filter(|&owner| owner != rank) {
            for (index, slot) in board.slots(owner).enumerate() {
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
                    let (board, import) = (board.clone(), import.take());
                    idle::when_idle(move || {
                        drop(import);
                        board.slot(owner, index).reply(rank, generation, 0);
                    });
                }
            }
        }
        board.sleep(rank, rings);
    }
    idle::when_idle(move || {
        drop(known);
        board.leave(rank);
    });
}
