//! The ways to make a communicator.

use std::ffi::c_int;
use std::ptr::null;
use std::thread;

use oxccl::{Communicator, Error, Settings, UniqueId};
use oxccl_transports::bootstrap::Interrupt;

use crate::abi::config::{self, Config};
use crate::abi::failure::{
    Code, Failure, INTERNAL_ERROR, Outcome, SYSTEM_ERROR, answer, natural, place, put,
};
use crate::exports::end;
use crate::group;
use crate::state::background;
use crate::state::comm::Comm;
use crate::state::device;

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Id(pub(crate) [u8; 128]);

/// The making of one rank, which waits for its peers.
pub(crate) struct Creation {
    parent: Option<Comm>,
    /// The new rank, if the caller does not wait for it.
    in_background: Option<Comm>,
    make: Box<dyn FnOnce(Interrupt) -> Outcome + Send>,
}

/// Makes ranks that may be each other's peers, so each gets a thread. Those of one parent share
/// theirs, to keep their order.
pub(crate) fn all(creations: Vec<Creation>) -> Outcome {
    let mut queues: Vec<Vec<Creation>> = Vec::new();
    for creation in creations {
        if let Some(comm) = creation.in_background {
            background::start(comm, creation.parent, creation.make)?;
            continue;
        }
        let is_sibling = |queue: &&mut Vec<Creation>| {
            creation.parent.is_some() && queue[0].parent == creation.parent
        };
        match queues.iter_mut().find(is_sibling) {
            Some(queue) => queue.push(creation),
            None => queues.push(vec![creation]),
        }
    }
    let run = |queue: Vec<Creation>| {
        queue
            .into_iter()
            .try_for_each(|creation| (creation.make)(Interrupt::default()))
    };
    let Some(own) = queues.pop() else {
        return Ok(());
    };
    thread::scope(|scope| {
        let start = |queue| thread::Builder::new().spawn_scoped(scope, move || run(queue));
        let threads = queues.into_iter().map(start).collect::<Result<Vec<_>, _>>();
        let threads = threads.map_err(|error| {
            Failure::new(SYSTEM_ERROR, format!("cannot start a thread: {error}"))
        })?;
        threads.into_iter().fold(run(own), |outcome, thread| {
            let panicked = |_| Err(Failure::new(INTERNAL_ERROR, "oxccl has panicked"));
            outcome.and(thread.join().unwrap_or_else(panicked))
        })
    })
}

/// Runs a `function` that gives a handle. As in NCCL that is there at once, even within a group.
///
/// `plan` gets the handle, and says how to fill it.
unsafe fn create(
    function: &str,
    result: *mut Comm,
    is_wanted: bool,
    plan: impl FnOnce(Comm) -> Outcome<Creation>,
) -> Code {
    group::member(function, || {
        // SAFETY: the crate's contract.
        let result = unsafe { place(result) }?.write(Comm::NULL);
        let comm = Comm::reserve();
        group::add_creation(plan(comm)?)?;
        if is_wanted {
            *result = comm;
        }
        Ok(())
    })
}

/// Every id has a rendezvous that serves all ranks, so the first is enough.
unsafe fn join(
    function: &str,
    result: *mut Comm,
    (ranks, rank): (c_int, c_int),
    id: Option<&Id>,
    config: *const Config,
) -> Code {
    let plan = |comm: Comm| {
        if !(0..ranks).contains(&rank) {
            return Err(Failure::argument(format!(
                "rank {rank} is not one of {ranks} ranks"
            )));
        }
        let id = UniqueId::from_bytes(&id.ok_or_else(|| Failure::argument("there is no id"))?.0)?;
        // SAFETY: the crate's contract.
        let settings = unsafe { config::settings(config) }?.map_or_else(config::from_env, Ok)?;
        let (rank, ranks, context) = (rank as usize, ranks as usize, device::current()?);
        // SAFETY: the crate's contract.
        let in_background = unsafe { config::is_non_blocking(config) }.then_some(comm);
        let make = Box::new(move |interrupt| {
            let gpu = Some((&context, u32::MAX));
            let rank = Communicator::join_unless(&id, rank, ranks, gpu, &settings, interrupt)?;
            in_background
                .into_iter()
                .for_each(background::set_non_blocking);
            comm.fill(rank, context.ordinal() as c_int);
            Ok(())
        });
        Ok(Creation {
            parent: None,
            in_background,
            make,
        })
    };
    // SAFETY: the crate's contract.
    unsafe { create(function, result, true, plan) }
}

/// Plans a `child` that `make` derives from `parent`, with the parent's settings unless there is a
/// `config`.
unsafe fn derive(
    (parent, child): (Comm, Comm),
    config: *const Config,
    make: impl FnOnce(&mut Communicator, &Settings) -> Result<Option<Communicator>, Error>
    + Send
    + 'static,
) -> Outcome<Creation> {
    // SAFETY: the crate's contract.
    let settings = unsafe { config::settings(config) }?;
    let device = parent.with_front(|front| front.device)?;
    let in_background = background::is_non_blocking(parent).then_some(child);
    // SAFETY: the crate's contract.
    let is_non_blocking =
        unsafe { config::is_non_blocking(config) } || (config.is_null() && in_background.is_some());
    // An abort of the parent ends these waits.
    let make = Box::new(move |_| {
        let made = parent.with(|parent| {
            let settings = settings.unwrap_or_else(|| parent.settings().clone());
            make(parent, &settings)
        })?;
        if is_non_blocking && made.is_some() {
            background::set_non_blocking(child);
        }
        made.into_iter().for_each(|rank| child.fill(rank, device));
        Ok(())
    });
    let parent = Some(parent);
    Ok(Creation {
        parent,
        in_background,
        make,
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclGetUniqueId(result: *mut Id) -> Code {
    answer("ncclGetUniqueId", || {
        // SAFETY: the crate's contract.
        let result = unsafe { place(result) }?;
        result.write(Id(UniqueId::new(&config::from_env()?)?.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommInitRank(
    result: *mut Comm,
    ranks: c_int,
    id: Id,
    rank: c_int,
) -> Code {
    // SAFETY: the crate's contract.
    unsafe { join("ncclCommInitRank", result, (ranks, rank), Some(&id), null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    result: *mut Comm,
    ranks: c_int,
    id: Id,
    rank: c_int,
    config: *const Config,
) -> Code {
    // SAFETY: the crate's contract.
    unsafe {
        join(
            "ncclCommInitRankConfig",
            result,
            (ranks, rank),
            Some(&id),
            config,
        )
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommInitRankScalable(
    result: *mut Comm,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const Id,
    config: *const Config,
) -> Code {
    // SAFETY: the crate's contract.
    unsafe {
        let id = if id_count > 0 { ids.as_ref() } else { None };
        join(
            "ncclCommInitRankScalable",
            result,
            (ranks, rank),
            id,
            config,
        )
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommInitAll(
    results: *mut Comm,
    ranks: c_int,
    gpus: *const c_int,
) -> Code {
    group::member("ncclCommInitAll", || {
        // SAFETY: the crate's contract.
        unsafe { put(results, Comm::NULL) }?;
        let context = |rank: usize| match gpus.is_null() {
            true => device::primary(rank),
            // SAFETY: the crate's contract.
            false => device::primary(natural("GPU", unsafe { gpus.add(rank).read() })?),
        };
        let contexts = (0..natural("number of ranks", ranks)?).map(context);
        let contexts = contexts.collect::<Outcome<Vec<_>>>()?;
        let ranks = Communicator::on_gpus(&contexts, &config::from_env()?)?;
        for (rank, context) in ranks.into_iter().zip(contexts) {
            let comm = Comm::reserve();
            // SAFETY: the crate's contract.
            unsafe { results.add(rank.rank()).write(comm) };
            comm.fill(rank, context.ordinal() as c_int);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommSplit(
    parent: Comm,
    colour: c_int,
    key: c_int,
    result: *mut Comm,
    config: *const Config,
) -> Code {
    let is_wanted = colour != NO_COLOUR;
    // SAFETY: the crate's contract.
    unsafe {
        create("ncclCommSplit", result, is_wanted, |child| {
            let split = match parent.with_front(|front| front.is_revoked)? {
                true => Communicator::split_despite_abort,
                false => Communicator::split_with,
            };
            derive((parent, child), config, move |parent, settings| {
                split(
                    parent,
                    is_wanted.then_some(colour.cast_unsigned()),
                    key,
                    settings,
                )
            })
        })
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommShrink(
    parent: Comm,
    excluded: *const c_int,
    count: c_int,
    result: *mut Comm,
    config: *const Config,
    flags: c_int,
) -> Code {
    let plan = |child| {
        if excluded.is_null() || count <= 0 {
            return Err(Failure::argument("no rank is excluded"));
        }
        if flags & !SHRINK_ABORT != 0 {
            return Err(Failure::argument(format!("the flags cannot be {flags}")));
        }
        // SAFETY: the crate's contract.
        unsafe {
            let excluded = std::slice::from_raw_parts(excluded, count as usize).iter();
            let excluded = excluded.map(|&rank| natural("excluded rank", rank));
            let excluded = excluded.collect::<Outcome<Vec<_>>>()?;
            if flags == SHRINK_ABORT {
                end::revoke(parent)?;
            }
            derive((parent, child), config, move |parent, settings| {
                parent.shrink(&excluded, settings).map(Some)
            })
        }
    };
    // SAFETY: the crate's contract.
    unsafe { create("ncclCommShrink", result, true, plan) }
}
