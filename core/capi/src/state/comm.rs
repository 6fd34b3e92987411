//! The table of handles: what each `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError, RwLock};

use oxccl::{AbortHandle, Communicator, DataType, Error, ReduceOp, Registration, StatusHandle};
use oxccl_transports::lock;

use crate::abi::error::{ApiError, Outcome, guard};

/// The first handle. No address is this high, so another library's is never taken for ours.
const FIRST_HANDLE: usize = usize::from_be_bytes(*b"ox\0\0\0\0\0\0");

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
/// The ranks that have been made and have yet to end. The lock is never held during a call.
static RANKS: RwLock<BTreeMap<Comm, Arc<Rank>>> = RwLock::new(BTreeMap::new());

/// `ncclComm_t`: a number that is never given out twice. So a call on a rank that has ended gets an
/// error, even one that loses a race with `ncclCommAbort`, and nothing of the rank need be kept.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Comm(usize);

/// A handle's rank. Teardown empties both mutexes, since other threads may still hold the rank.
pub(crate) struct Rank {
    /// Locked for the whole of a call.
    pub(crate) communicator: Mutex<Option<Communicator>>,
    /// Never locked while waiting, nor during a CUDA call.
    pub(crate) metadata: Mutex<Option<Metadata>>,
    /// The id of the process that made the rank. A forked child has another.
    process: u32,
}

impl Rank {
    /// Whether this is a forked child's copy, which has no threads and shares the parent's links.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

/// The part of a rank that other threads can use while one is in a call.
pub(crate) struct Metadata {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) device: c_int,
    pub(crate) status: StatusHandle,
    pub(crate) abort: AbortHandle,
    /// Whether `ncclCommGetAsyncError` has printed the error.
    pub(crate) has_reported: bool,
    /// Whether splits, shrinks and finalizing run in the background.
    pub(crate) is_non_blocking: bool,
    pub(crate) is_revoked: bool,
    /// The operators that the program has created, by their numbers.
    pub(crate) operators: BTreeMap<c_int, (DataType, ReduceOp)>,
    /// The registered buffers, by their handles.
    pub(crate) registrations: BTreeMap<usize, Registration>,
}

fn gone() -> ApiError {
    ApiError::usage("the communicator has been destroyed or aborted, or has yet to be made")
}

impl Comm {
    pub(crate) const NULL: Self = Self(0);

    /// A handle that can be given out before its rank is made.
    pub(crate) fn reserve() -> Self {
        // Handles are aligned, as pointers would be.
        Self(NEXT_HANDLE.fetch_add(16, Ordering::Relaxed))
    }

    /// Makes a reserved handle stand for `rank`.
    pub(crate) fn fill(self, mut rank: Communicator, device: c_int, is_non_blocking: bool) {
        // Each rank may have a thread of its own, which must not take another's abort for a result.
        rank.release_only_own_calls();
        let metadata = Metadata {
            rank: rank.rank(),
            ranks: rank.ranks(),
            device,
            status: rank.status_handle(),
            abort: rank.abort_handle(),
            has_reported: false,
            is_non_blocking,
            is_revoked: false,
            operators: BTreeMap::new(),
            registrations: BTreeMap::new(),
        };
        let rank = Arc::new(Rank {
            communicator: Mutex::new(Some(rank)),
            metadata: Mutex::new(Some(metadata)),
            process: std::process::id(),
        });
        static EXIT_HOOK: Once = Once::new();
        // SAFETY: the library is never unloaded.
        EXIT_HOOK.call_once(|| _ = unsafe { on_exit(announce_exit, std::ptr::null_mut()) });
        (RANKS.write().unwrap_or_else(PoisonError::into_inner)).insert(self, rank);
    }

    /// Refuses a handle that this library has not given out.
    pub(crate) fn check(self) -> Outcome {
        match self.0 {
            0 => Err(ApiError::argument("the communicator is null")),
            own if (FIRST_HANDLE..NEXT_HANDLE.load(Ordering::Relaxed)).contains(&own) => Ok(()),
            _ => Err(ApiError::argument("the communicator is not oxccl's")),
        }
    }

    /// The handle's rank, if that has been made and has yet to end.
    pub(crate) fn rank(self) -> Option<Arc<Rank>> {
        let ranks = RANKS.read().unwrap_or_else(PoisonError::into_inner);
        ranks.get(&self).cloned()
    }

    /// Removes the handle's rank from the table.
    pub(crate) fn remove(self) {
        (RANKS.write().unwrap_or_else(PoisonError::into_inner)).remove(&self);
    }

    /// Whether a thread is in a call on the handle's rank.
    pub(crate) fn is_busy(self) -> bool {
        (self.rank()).is_some_and(|rank| rank.communicator.try_lock().is_err())
    }

    pub(crate) fn with<T>(
        self,
        act: impl FnOnce(&mut Communicator) -> Result<T, Error>,
    ) -> Outcome<T> {
        self.check()?;
        let rank = self.rank().ok_or_else(gone)?;
        Ok(act(lock(&rank.communicator).as_mut().ok_or_else(gone)?)?)
    }

    pub(crate) fn with_metadata<T>(self, act: impl FnOnce(&mut Metadata) -> T) -> Outcome<T> {
        self.check()?;
        let rank = self.rank().ok_or_else(gone)?;
        Ok(act(lock(&rank.metadata).as_mut().ok_or_else(gone)?))
    }
}

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Many programs exit without destroying their ranks. After a clean exit, this hook keeps their
/// peers from seeing a crash. It skips ranks that are in a call, and waits for no lock.
extern "C" fn announce_exit(status: c_int, _: *mut c_void) {
    if status != 0 {
        return;
    }
    guard("exit", || {
        for rank in RANKS.try_read().iter().flat_map(|ranks| ranks.values()) {
            if !rank.is_inherited()
                && let Ok(communicator) = rank.communicator.try_lock()
            {
                communicator.iter().for_each(Communicator::announce_exit);
            }
        }
        Ok(())
    });
}
