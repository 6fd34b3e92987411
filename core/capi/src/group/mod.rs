//! A thread's group: what it asks for between `ncclGroupStart` and the outermost `ncclGroupEnd`.

mod batches;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use oxccl::cudarc::driver::sys::{CUevent, CUstream};
use oxccl::tools::Wishes;
use oxccl::{Call, Communicator, Transfer};

use self::batches::Batches;
use crate::abi::failure::{Code, Failure, Outcome, SUCCESS, answer};
use crate::abi::versioned::Header;
use crate::exports::create::{self, Creation};
use crate::state::background;
use crate::state::comm::Comm;
use crate::state::device;

const SIM_INFO_MAGIC: u32 = 0x7468_5283;

/// What ends a communicator.
type Ending = Box<dyn FnOnce() -> Outcome>;

#[derive(Default)]
struct Pending {
    creations: Vec<Creation>,
    batches: Batches,
    endings: Vec<Ending>,
}

thread_local! {
    // These two have no destructor, so calls outside a group work while a process exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static FIRST_ERROR: Cell<Code> = const { Cell::new(SUCCESS) };
    static PENDING: RefCell<Pending> = RefCell::default();
}

pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

fn pending<T>(act: impl FnOnce(&mut Pending) -> T) -> Outcome<T> {
    (PENDING.try_with(|pending| act(&mut pending.borrow_mut())))
        .map_err(|_| Failure::usage("a thread that is ending cannot use groups"))
}

/// Runs the body of an exported `function` whose failure fails the group around it.
pub(crate) fn member(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let code = answer(function, body);
    if code != SUCCESS && is_open() && FIRST_ERROR.get() == SUCCESS {
        FIRST_ERROR.set(code);
    }
    background::result(code)
}

/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_call(comm: Comm, call: Call, wishes: Wishes, stream: CUstream) -> Outcome {
    if is_open() {
        return pending(|pending| pending.batches.add_call(comm, call, wishes, stream));
    }
    if call.count == 0 {
        return comm.with(|rank| rank.pass_over(&call));
    }
    // SAFETY: the caller's promise.
    let enqueue = |rank: &mut Communicator| unsafe { rank.enqueue(&call, stream) };
    comm.with(|rank| rank.wishing(&wishes, enqueue))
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

/// Records `event` just ahead of the launch of the next call on `comm`, as NCCL does before CUDA 12.3.
///
/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn add_event(comm: Comm, event: CUevent, stream: CUstream) -> Outcome {
    match is_open() {
        true => pending(|pending| pending.batches.add_event(comm, event, stream)),
        // SAFETY: the caller's promise.
        false => unsafe { device::record(comm, event, stream) },
    }
}

pub(crate) fn add_creation(creation: Creation) -> Outcome {
    match is_open() {
        true => pending(|pending| pending.creations.push(creation)),
        false => create::all(vec![creation]),
    }
}

pub(crate) fn add_ending(ending: impl FnOnce() -> Outcome + 'static) -> Outcome {
    match is_open() {
        true => pending(|pending| pending.endings.push(Box::new(ending))),
        false => ending(),
    }
}

/// Leaves one level. The outermost makes the new communicators, has `serve` deal with the calls,
/// and ends communicators last. After an error in the group it only does the last.
fn close(serve: impl FnOnce(&Batches) -> Outcome) -> Outcome {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(depth.ok_or_else(|| Failure::usage("no group is open"))?);
    if is_open() {
        return Ok(());
    }
    // Taken out, so that not even a panic can leave work for the next group.
    let mut work = pending(std::mem::take)?;
    let creations = std::mem::take(&mut work.creations);
    let served = match FIRST_ERROR.replace(SUCCESS) {
        SUCCESS => create::all(creations).and_then(|()| serve(&work.batches)),
        code => Err(Failure::new(
            code,
            "a call in the group has failed, so none was made",
        )),
    };
    let endings = work.endings.drain(..);
    let outcome = endings.fold(served, |outcome, ending| outcome.and(ending()));
    work.batches.clear();
    pending(|pending| *pending = work).and(outcome)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGroupStart() -> Code {
    DEPTH.set(DEPTH.get() + 1);
    SUCCESS
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclGroupEnd() -> Code {
    background::result(answer("ncclGroupEnd", || {
        // SAFETY: the crate's contract.
        close(|batches| unsafe { batches.launch() })
    }))
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub(crate) struct SimInfo {
    header: Header,
    pub(crate) microseconds: f32,
}

#[cfg(test)]
impl Default for SimInfo {
    fn default() -> Self {
        let (size, magic, version) = (size_of::<Self>(), SIM_INFO_MAGIC, 0);
        Self {
            header: Header {
                size,
                magic,
                version,
            },
            microseconds: -1.0,
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclGroupSimulateEnd(info: *mut SimInfo) -> Code {
    background::result(answer("ncclGroupSimulateEnd", || {
        close(|batches| {
            // SAFETY: the crate's contract.
            let info = unsafe { info.as_mut() }.filter(|info| info.header.magic == SIM_INFO_MAGIC);
            let info = info.ok_or_else(|| {
                Failure::argument("the result was not initialised with NCCL_SIM_INFO_INITIALIZER")
            })?;
            info.microseconds = batches
                .estimate()?
                .div_duration_f32(Duration::from_micros(1));
            Ok(())
        })
    }))
}
