//! What an `ncclComm_t` points to, and the questions that it answers.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use oxccl::{AbortHandle, Communicator, Error, Registration, StatusHandle};
use oxccl_transports::lock;

use crate::failure::{Code, Failure, IN_PROGRESS, Outcome, SUCCESS, answer, place, put};
use crate::operators::Operators;

const MAGIC: u64 = u64::from_le_bytes(*b"oxcclcom");

/// One rank. It is emptied but never freed, so a call that loses a race with `ncclCommAbort` gets an
/// error.
#[repr(C)]
pub(crate) struct Comm {
    magic: u64,
    /// Held for the whole of a call.
    pub(crate) rank: Mutex<Option<Communicator>>,
    /// Never held while waiting, nor during a CUDA call.
    pub(crate) front: Mutex<Option<Box<Front>>>,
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
    /// A handle that can be given out before its rank is made.
    pub(crate) fn empty() -> &'static Self {
        Box::leak(Box::new(Self {
            magic: MAGIC,
            rank: Mutex::default(),
            front: Mutex::default(),
        }))
    }

    pub(crate) fn fill(&'static self, rank: Communicator, device: c_int) {
        *lock(&self.front) = Some(Box::new(Front {
            rank: rank.rank(),
            ranks: rank.ranks(),
            device,
            status: rank.status_handle(),
            abort: rank.abort_handle(),
            has_reported: false,
            is_revoked: false,
            operators: Operators::default(),
            registrations: BTreeMap::new(),
        }));
        *lock(&self.rank) = Some(rank);
        crate::end::see_off_at_exit(self);
    }

    /// # Safety
    ///
    /// `handle` must be null or readable.
    pub(crate) unsafe fn of(handle: *const Self) -> Outcome<&'static Self> {
        if handle.is_null() {
            return Err(Failure::argument("the communicator is null"));
        }
        // SAFETY: the caller's promise. Only `empty` writes the magic, and it never frees.
        unsafe {
            match handle.cast::<u64>().read_unaligned() {
                MAGIC => Ok(&*handle),
                _ => Err(Failure::argument("the communicator is not oxccl's")),
            }
        }
    }

    pub(crate) fn with<T>(
        &self,
        act: impl FnOnce(&mut Communicator) -> Result<T, Error>,
    ) -> Outcome<T> {
        Ok(act(lock(&self.rank).as_mut().ok_or_else(gone)?)?)
    }

    pub(crate) fn with_front<T>(&self, act: impl FnOnce(&mut Front) -> T) -> Outcome<T> {
        Ok(act(lock(&self.front).as_mut().ok_or_else(gone)?))
    }
}

/// Exports functions that give one `int` of a communicator.
macro_rules! questions {
    ($($name:ident: $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(comm: *const Comm, result: *mut c_int) -> Code {
            let question: fn(&mut Front) -> c_int = $answer;
            // SAFETY: the crate's contract.
            answer(stringify!($name), || unsafe { put(result, Comm::of(comm)?.with_front(question)?) })
        }
    )*};
}

questions! {
    ncclCommCount: |front| front.ranks as c_int;
    ncclCommUserRank: |front| front.rank as c_int;
    ncclCommCuDevice: |front| front.device;
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommGetAsyncError(
    comm: *const Comm,
    result: *mut Code,
) -> Code {
    const NAME: &str = "ncclCommGetAsyncError";
    answer(NAME, || {
        // SAFETY: the crate's contract.
        let (comm, code) = unsafe { (Comm::of(comm)?, place(result)?.write(SUCCESS)) };
        let handle = comm.with_front(|front| (!front.is_revoked).then(|| front.status.clone()))?;
        let status = handle.as_ref().map(StatusHandle::status);
        if let Some(Err(Error::Unchecked { .. })) = status {
            *code = IN_PROGRESS;
        } else if let Some(Err(error)) = status {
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
unsafe extern "C" fn ncclCommMemStats(comm: *const Comm, stat: c_int, value: *mut u64) -> Code {
    answer("ncclCommMemStats", || {
        // SAFETY: the crate's contract.
        let (comm, value) = unsafe { (Comm::of(comm)?, place(value)?) };
        value.write(match stat {
            // What can be suspended, and whether it is.
            0 | 1 => 0,
            // What cannot, and the total.
            2 | 3 => comm.with(|rank| Ok(rank.memory_bytes() as u64))?,
            _ => return Err(Failure::argument(format!("there is no statistic {stat}"))),
        });
        Ok(())
    })
}
