//! The thread that maps what the peers post, sweeps the rank's own exports and answers its graphs,
//! and the server of the rank's pieces.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::exports::Exports;
use super::table::{Posting, SLOTS};
use crate::Error;
use crate::bootstrap::{Answer, Descriptors};
use crate::memory::cuda::{SetUp, idle};
use crate::memory::ipc::Import;
use crate::memory::pieces::{self, Pieces};
use crate::memory::region::Region;
use crate::spinner::{Spinner, reduce_timer_slack};
use crate::timeouts::{DESCRIPTOR_LIMIT, SHARED_CORE_CHECK_POLL, SWEEP_PAUSE};

/// The cores of a rank with which the thread may spin. With two, half of all runs had one
/// rank answer 150 microseconds late, and short sleeps cost only 50.
const CORES_TO_SPIN: usize = 3;

/// A peer's region in this process.
enum Mapping {
    MemAlloc(Import),
    MemCreate(Pieces),
}

impl Mapping {
    fn open(
        exports: &Exports,
        descriptors: &Descriptors,
        (owner, slot): (usize, usize),
    ) -> Result<Self, Error> {
        match exports.table.slot(owner, slot).posting() {
            Posting::MemAlloc(handle) => Import::open(&exports.context, handle).map(Self::MemAlloc),
            Posting::MemCreate(region) => {
                let mut answer = descriptors.ask(exports.node[owner], slot as u16)?;
                let mut pieces = Pieces::reserve(&exports.context, region.bytes() as usize)?;
                pieces.import(|| answer.receive())?;
                Ok(Self::MemCreate(pieces))
            }
        }
    }

    fn address(&self) -> u64 {
        match self {
            Self::MemAlloc(import) => import.address,
            Self::MemCreate(pieces) => pieces.address,
        }
    }
}

/// By owner and slot: the latest generation seen, and its mapping.
type Known = BTreeMap<(usize, usize), (u64, Option<Mapping>)>;

/// Works until the exports are closed. The rank has so many `cores`.
pub(super) fn run(exports: &Exports, descriptors: &Descriptors, cores: usize) {
    let (table, rank) = (exports.table.clone(), exports.rank);
    let (_set_up, mut known, mut handled) = (SetUp::enter(&exports.context), Known::new(), None);
    // When the next sweep is due, if there is anything to sweep.
    let mut sweep_at: Option<Instant> = None;
    let mut spinner = Spinner::new();
    let has_spare_core = cores >= CORES_TO_SPIN;
    reduce_timer_slack();
    loop {
        let wakeups = table.wakeups(rank);
        if exports.is_closed.load(Ordering::Acquire) {
            break;
        }
        let is_woken = handled.replace(wakeups) != Some(wakeups);
        if is_woken {
            follow_peers(exports, descriptors, &mut known);
        }
        if sweep_at.map_or(is_woken, |due| due <= Instant::now()) {
            sweep_at = exports.sweep().then(|| Instant::now() + SWEEP_PAUSE);
        }
        let until_sweep = sweep_at.map(|due| due.saturating_duration_since(Instant::now()));
        match exports.checks.answer().or(until_sweep) {
            Some(Duration::ZERO) if has_spare_core && spinner.may_spin(Instant::now()) => {
                spinner.yield_now()
            }
            Some(Duration::ZERO) => table.sleep(rank, wakeups, Some(SHARED_CORE_CHECK_POLL)),
            limit => table.sleep(rank, wakeups, limit),
        }
    }
    idle::when_idle(move || {
        drop(known);
        table.leave(rank);
    });
}

fn follow_peers(exports: &Exports, descriptors: &Descriptors, known: &mut Known) {
    let (table, rank) = (&exports.table, exports.rank);
    // Each rank begins with the one after it, so that they ask different owners for pieces.
    for owner in (1..table.ranks).map(|distance| (rank + distance) % table.ranks) {
        let mut is_stopped = false;
        for (index, slot) in table.slots(owner).enumerate() {
            let (seen, mapping) = known.entry((owner, index)).or_default();
            let generation = slot.generation();
            if std::mem::replace(seen, generation) == generation {
                continue;
            }
            if generation % 2 == 1 {
                if is_stopped || exports.is_closed.load(Ordering::Acquire) {
                    slot.reply(rank, generation, 0);
                    continue;
                }
                let start = Instant::now();
                let tell = |error: &Error| log::info!(target: "oxccl::reg", "calls on a buffer of rank {} are staged: {error}", exports.node[owner]);
                let opened = Mapping::open(exports, descriptors, (owner, index));
                *mapping = opened.inspect_err(tell).ok();
                is_stopped = mapping.is_none() && start.elapsed() >= DESCRIPTOR_LIMIT;
                slot.reply(
                    rank,
                    generation,
                    mapping.as_ref().map_or(0, Mapping::address),
                );
                continue;
            }
            // Only closing an IPC handle waits for kernels.
            let waits = matches!(mapping, Some(Mapping::MemAlloc(_)));
            let (table, mapping) = (table.clone(), mapping.take());
            let unmap = move || {
                drop(mapping);
                table.slot(owner, index).reply(rank, generation, 0);
            };
            if waits { idle::defer(unmap) } else { unmap() }
        }
    }
}

/// Sends the pieces of the region in one of our slots, a descriptor at a time, since the program
/// needs those too. If they have been replaced meanwhile, no call will use the mapping.
pub(super) fn send_pieces(exports: &Exports, slot: usize, answer: &Answer) {
    let slot = exports.table.slot(exports.rank, slot % SLOTS);
    let (Posting::MemCreate(region), Ok(_set_up)) =
        (slot.posting(), SetUp::enter(&exports.context))
    else {
        return;
    };
    let mut address = region.start;
    while let Some(piece) = Region::piece_at(address).filter(|_| address < region.end) {
        let sent = pieces::export(address).and_then(|file| answer.send(file, piece.bytes()));
        if let Err(error) = sent {
            log::info!(target: "oxccl::reg", "calls on {:#x} are staged: {error}", region.start);
            return;
        }
        address = piece.end;
    }
}
