//! Communicators with `blocking = 0`, which are made and finalized on a thread while the program polls.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use oxccl_transports::bootstrap::Interrupt;
use oxccl_transports::{lock, spawn};

use crate::abi::error::{ApiError, Code, IN_PROGRESS, Outcome, SUCCESS, SYSTEM_ERROR, guard};
use crate::state::comm::Comm;
use crate::state::teardown;
use crate::timeouts::POLL;

/// A creation in the background. It is kept until it succeeds or the program ends the rank.
struct Start {
    parent: Option<Comm>,
    code: Code,
    is_cancelled: Arc<AtomicBool>,
}

static STARTS: Mutex<BTreeMap<Comm, Start>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Whether the exported function that this thread is in has left work in the background.
    static HAS_LEFT_WORK: Cell<bool> = const { Cell::new(false) };
}

/// Makes or finalizes `comm` on a thread. `make` should return when its interrupt is raised.
pub(crate) fn start(
    comm: Comm,
    parent: Option<Comm>,
    make: impl FnOnce(Interrupt) -> Outcome + Send + 'static,
) -> Outcome {
    let is_cancelled = Arc::<AtomicBool>::default();
    let mut starts = lock(&STARTS);
    // One parent's children are made in the order of the calls, as on the other ranks.
    let is_pending_sibling = move |it: &Start| it.parent == parent && it.code == IN_PROGRESS;
    let must_wait = move || {
        parent.is_some() && (lock(&STARTS).range(..comm)).any(|it| is_pending_sibling(it.1))
    };
    let flag = is_cancelled.clone();
    let work = move || {
        while must_wait() {
            std::thread::sleep(POLL);
        }
        let code = guard("a non-blocking call", || make(Interrupt::of(&flag)));
        let mut starts = lock(&STARTS);
        match starts.get_mut(&comm) {
            Some(start) if code != SUCCESS && !flag.load(Ordering::Acquire) => start.code = code,
            _ => drop(starts.remove(&comm)),
        }
        drop(starts);
        if flag.load(Ordering::Acquire) {
            guard("ncclCommAbort", || {
                forget(comm);
                teardown::stop_calls(comm)?;
                teardown::free_aborted(comm)
            });
        }
    };
    spawn("start", work).map_err(|error| ApiError::new(SYSTEM_ERROR, error))?;
    let start = Start {
        parent,
        code: IN_PROGRESS,
        is_cancelled,
    };
    starts.insert(comm, start);
    HAS_LEFT_WORK.set(true);
    Ok(())
}

/// The result of a function that ends with `code`: `ncclInProgress` if it has started a creation.
pub(crate) fn result(code: Code) -> Code {
    match HAS_LEFT_WORK.take() && code == SUCCESS {
        true => IN_PROGRESS,
        false => code,
    }
}

/// The code for a poll while `comm` or a child of it is being made, or after that has failed.
pub(crate) fn state(comm: Comm) -> Option<Code> {
    let starts = lock(&STARTS);
    let child = || (starts.values()).find(|it| it.parent == Some(comm) && it.code == IN_PROGRESS);
    starts.get(&comm).or_else(child).map(|start| start.code)
}

/// Forgets a rank that the program ends. One that is still being made is ended by its thread.
pub(crate) fn forget(comm: Comm) {
    let mut starts = lock(&STARTS);
    match starts.get(&comm) {
        Some(start) if start.code == IN_PROGRESS => {
            start.is_cancelled.store(true, Ordering::Release);
            // A split or shrink holds its parent, and heeds only the parent's interrupt.
            if let Some(parent) = start.parent {
                let _ = parent.with_metadata(|it| it.abort.interrupt());
            }
        }
        _ => drop(starts.remove(&comm)),
    }
}
