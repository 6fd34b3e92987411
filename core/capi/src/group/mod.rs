//! A thread's group: the work that is deferred from `ncclGroupStart` to the outermost `ncclGroupEnd`.
//! Outside a group, each `add_` function does its work at once.

mod batches;

use std::cell::{Cell, RefCell};

use oxccl::cudarc::driver::sys::{CUevent, CUstream};
use oxccl::tools::CallOptions;
use oxccl::{AllToAllV, Call, RmsNorm, Transfer};

use self::batches::{Batches, enqueue};
use crate::abi::error::{ApiError, Code, Outcome, SUCCESS};
use crate::state::comm::Comm;
use crate::state::creation::{self, Creation};
use crate::state::device;

/// A deferred finalize, destroy or abort.
type Teardown = Box<dyn FnOnce() -> Outcome>;

#[derive(Default)]
struct Pending {
    creations: Vec<Creation>,
    batches: Batches,
    teardowns: Vec<Teardown>,
}

thread_local! {
    // These two have no destructor, so calls outside a group work while a process exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static FIRST_ERROR: Cell<Code> = const { Cell::new(SUCCESS) };
    static PENDING: RefCell<Pending> = RefCell::default();
}

/// Enters one level of the group.
pub(crate) fn open() {
    DEPTH.set(DEPTH.get() + 1);
}

fn is_open() -> bool {
    DEPTH.get() > 0
}

fn pending<T>(act: impl FnOnce(&mut Pending) -> T) -> Outcome<T> {
    (PENDING.try_with(|pending| act(&mut pending.borrow_mut())))
        .map_err(|_| ApiError::usage("a thread that is ending cannot use groups"))
}

/// Notes the result of a function whose failure fails the group around it.
pub(crate) fn member(code: Code) {
    if is_open() && FIRST_ERROR.get() == SUCCESS {
        FIRST_ERROR.set(code);
    }
}

/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_call(
    comm: Comm,
    call: Call,
    options: CallOptions,
    stream: CUstream,
) -> Outcome {
    if is_open() {
        let call = (call, options, stream, None);
        return pending(|it| it.batches.of(comm).calls.push(call));
    }
    // SAFETY: the caller's promise.
    comm.with(|rank| unsafe { enqueue(rank, &call, options, stream) })
}

/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_norm(comm: Comm, call: Call, norm: RmsNorm, stream: CUstream) -> Outcome {
    if is_open() {
        let call = (call, CallOptions::default(), stream, Some(norm));
        return pending(|it| it.batches.of(comm).calls.push(call));
    }
    // SAFETY: the caller's promise.
    comm.with(|rank| unsafe { rank.enqueue_norm(&call, &norm, stream) })
}

/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_transfer(comm: Comm, transfer: Transfer, stream: CUstream) -> Outcome {
    if is_open() {
        return pending(|pending| pending.batches.add_transfer(comm, transfer, stream));
    }
    // SAFETY: the caller's promise.
    comm.with(|rank| unsafe { rank.enqueue_transfers(&[transfer], stream) })
}

/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_all_to_all_v(comm: Comm, call: AllToAllV, stream: CUstream) -> Outcome {
    if is_open() {
        return pending(|it| it.batches.of(comm).all_to_all_vs.push((call, stream)));
    }
    // SAFETY: the caller's promise.
    comm.with(|rank| unsafe { rank.enqueue_all_to_all_v(&call, stream) })
}

/// Records `event` just ahead of the launch of the next call on `comm`, as NCCL does before CUDA 12.3.
///
/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_event(comm: Comm, event: CUevent, stream: CUstream) -> Outcome {
    match is_open() {
        true => pending(|it| it.batches.events.push((comm, event, stream))),
        // SAFETY: the caller's promise.
        false => unsafe { device::record(comm, event, stream) },
    }
}

pub(crate) fn add_creation(creation: Creation) -> Outcome {
    match is_open() {
        true => pending(|pending| pending.creations.push(creation)),
        false => creation::run_all(vec![creation]),
    }
}

pub(crate) fn add_teardown(teardown: impl FnOnce() -> Outcome + 'static) -> Outcome {
    match is_open() {
        true => pending(|pending| pending.teardowns.push(Box::new(teardown))),
        false => teardown(),
    }
}

/// Leaves one level of the group. The outermost runs the creations, passes the calls to `serve`,
/// and runs the teardowns. After an error in the group it runs only the teardowns.
pub(crate) fn close(serve: impl FnOnce(&Batches) -> Outcome) -> Outcome {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(depth.ok_or_else(|| ApiError::usage("no group is open"))?);
    if is_open() {
        return Ok(());
    }
    // The work is taken out, so that not even a panic can leave work for the next group.
    let mut work = pending(std::mem::take)?;
    let creations = std::mem::take(&mut work.creations);
    let served = match FIRST_ERROR.replace(SUCCESS) {
        SUCCESS => creation::run_all(creations).and_then(|()| serve(&work.batches)),
        code => Err(ApiError::new(
            code,
            "a call in the group has failed, so none was made",
        )),
    };
    let teardowns = work.teardowns.drain(..);
    let outcome = teardowns.fold(served, |outcome, teardown| outcome.and(teardown()));
    work.batches.clear();
    pending(|pending| *pending = work).and(outcome)
}
