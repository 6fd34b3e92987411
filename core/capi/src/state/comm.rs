//! What an `ncclComm_t` stands for, and the questions that it answers.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use oxccl::{AbortHandle, Communicator, Error, Registration, StatusHandle};
use oxccl_transports::lock;

use crate::abi::failure::{Code, Failure, Outcome, SUCCESS, answer, place, put};
use crate::exports::operators::Operators;

/// No address is this high, so another library's communicator is never taken for ours.
const FIRST_HANDLE: usize = usize::from_be_bytes(*b"ox\0\0\0\0\0\0");

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
/// The ranks that have been made and have yet to end. It is held only to look up or change.
static LIVING: RwLock<BTreeMap<Comm, Arc<Rank>>> = RwLock::new(BTreeMap::new());

/// `ncclComm_t`: a number that is never given out twice. So a call on a rank that has ended gets an
/// error, even one that loses a race with `ncclCommAbort`, and nothing of the rank need be kept.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Comm(usize);

/// Its end empties it, since other threads may still hold it.
pub(crate) struct Rank {
    /// Held for the whole of a call.
    pub(crate) communicator: Mutex<Option<Communicator>>,
    /// Never held while waiting, nor during a CUDA call.
    pub(crate) front: Mutex<Option<Front>>,
    /// The process that made it, which a fork is not.
    process: u32,
}

impl Rank {
    /// Whether this is a forked child's copy, which has no threads and shares the parent's links.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

/// All of a rank that other threads can use while one is in a call.
pub(crate) struct Front {
    rank: usize,
    pub(crate) ranks: usize,
    pub(crate) device: c_int,
    status: StatusHandle,
    pub(crate) abort: AbortHandle,
    has_reported: bool,
    pub(crate) is_revoked: bool,
    pub(crate) operators: Operators,
    /// By handle.
    pub(crate) registrations: BTreeMap<usize, Registration>,
}

fn gone() -> Failure {
    Failure::usage("the communicator has been destroyed or aborted, or has yet to be made")
}

impl Comm {
    pub(crate) const NULL: Self = Self(0);

    /// A handle that can be given out before its rank is made.
    pub(crate) fn reserve() -> Self {
        // Spaced as pointers are.
        Self(NEXT_HANDLE.fetch_add(16, Ordering::Relaxed))
    }

    pub(crate) fn fill(self, rank: Communicator, device: c_int) {
        let front = Front {
            rank: rank.rank(),
            ranks: rank.ranks(),
            device,
            status: rank.status_handle(),
            abort: rank.abort_handle(),
            has_reported: false,
            is_revoked: false,
            operators: Operators::default(),
            registrations: BTreeMap::new(),
        };
        let rank = Arc::new(Rank {
            communicator: Mutex::new(Some(rank)),
            front: Mutex::new(Some(front)),
            process: std::process::id(),
        });
        crate::exports::end::see_off_at_exit();
        (LIVING.write().unwrap_or_else(PoisonError::into_inner)).insert(self, rank);
    }

    /// Whether this library has given it out.
    pub(crate) fn check(self) -> Outcome {
        match self.0 {
            0 => Err(Failure::argument("the communicator is null")),
            own if (FIRST_HANDLE..NEXT_HANDLE.load(Ordering::Relaxed)).contains(&own) => Ok(()),
            _ => Err(Failure::argument("the communicator is not oxccl's")),
        }
    }

    /// Its rank, if that has been made and has yet to end.
    pub(crate) fn rank(self) -> Option<Arc<Rank>> {
        let living = LIVING.read().unwrap_or_else(PoisonError::into_inner);
        living.get(&self).cloned()
    }

    /// As [`Self::rank`], for the last time.
    pub(crate) fn take(self) -> Option<Arc<Rank>> {
        (LIVING.write().unwrap_or_else(PoisonError::into_inner)).remove(&self)
    }

    /// Whether a thread is in a call on its rank.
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

    pub(crate) fn with_front<T>(self, act: impl FnOnce(&mut Front) -> T) -> Outcome<T> {
        self.check()?;
        let rank = self.rank().ok_or_else(gone)?;
        Ok(act(lock(&rank.front).as_mut().ok_or_else(gone)?))
    }
}

/// Visits this process's ranks that are in no call. It waits for no lock.
pub(crate) fn for_each_idle(visit: fn(&Communicator)) {
    for rank in LIVING.try_read().iter().flat_map(|living| living.values()) {
        if !rank.is_inherited()
            && let Ok(communicator) = rank.communicator.try_lock()
        {
            communicator.iter().for_each(visit);
        }
    }
}

/// Exports functions that give one `int` of a communicator.
macro_rules! questions {
    ($($name:ident: $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(comm: Comm, result: *mut c_int) -> Code {
            let question: fn(&mut Front) -> c_int = $answer;
            // SAFETY: the crate's contract.
            answer(stringify!($name), || unsafe { put(result, comm.with_front(question)?) })
        }
    )*};
}

questions! {
    ncclCommCount: |front| front.ranks as c_int;
    ncclCommUserRank: |front| front.rank as c_int;
    ncclCommCuDevice: |front| front.device;
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, result: *mut Code) -> Code {
    const NAME: &str = "ncclCommGetAsyncError";
    answer(NAME, || {
        // SAFETY: the crate's contract.
        let code = unsafe { place(result) }?.write(SUCCESS);
        if let Some(state) = crate::state::background::state(comm) {
            *code = state;
            return Ok(());
        }
        let handle = comm.with_front(|front| (!front.is_revoked).then(|| front.status.clone()))?;
        let status = handle.as_ref().map(StatusHandle::status);
        if let Some(Err(error)) = status {
            let failure = Failure::from(error);
            *code = failure.code;
            if !comm.with_front(|front| std::mem::replace(&mut front.has_reported, true))? {
                failure.report(NAME);
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommMemStats(comm: Comm, stat: c_int, value: *mut u64) -> Code {
    answer("ncclCommMemStats", || {
        // SAFETY: the crate's contract.
        let value = unsafe { place(value) }?;
        value.write(match stat {
            // What can be suspended, and whether it is.
            0 | 1 => comm.with_front(|_| 0)?,
            // What cannot, and the total.
            2 | 3 => comm.with(|rank| Ok(rank.memory_bytes() as u64))?,
            _ => return Err(Failure::argument(format!("there is no statistic {stat}"))),
        });
        Ok(())
    })
}
