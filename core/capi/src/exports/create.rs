//! The functions that make a communicator.

use std::ffi::c_int;
use std::ptr::null;

use oxccl::tools::check_rank;
use oxccl::{Communicator, Error, Settings, UniqueId};

use crate::abi::config::{self, Config};
use crate::abi::error::{ApiError, Outcome, non_negative, out_param};
use crate::group;
use crate::state::comm::Comm;
use crate::state::creation::Creation;
use crate::state::{device, teardown};

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Id(pub(crate) [u8; 128]);

/// Creates a rank. As in NCCL, its handle is written to `result` at once, even in a group.
///
/// `plan` gets the handle, and says how to fill it.
unsafe fn create(
    result: *mut Comm,
    is_wanted: bool,
    plan: impl FnOnce(Comm) -> Outcome<Creation>,
) -> Outcome {
    // SAFETY: the crate's contract.
    let result = unsafe { out_param(result, Comm::NULL) }?;
    let comm = Comm::reserve();
    group::add_creation(plan(comm)?)?;
    if is_wanted {
        *result = comm;
    }
    Ok(())
}

/// Joins the rendezvous of `id`, on the calling thread's GPU.
unsafe fn join(
    result: *mut Comm,
    (ranks, rank): (c_int, c_int),
    id: Option<&Id>,
    config: *const Config,
) -> Outcome {
    let plan = |comm: Comm| {
        check_rank("rank", rank, ranks)?;
        let id = UniqueId::from_bytes(&id.ok_or_else(|| ApiError::argument("there is no id"))?.0)?;
        // SAFETY: the crate's contract.
        let (settings, is_non_blocking) = unsafe { config::read(config) }?
            .map_or_else(|| config::from_env().map(|it| (it, false)), Ok)?;
        let (rank, ranks, context) = (rank as usize, ranks as usize, device::current()?);
        let make = Box::new(move |interrupt| {
            let gpu = Some((&context, u32::MAX));
            let rank = Communicator::join_unless(&id, rank, ranks, gpu, &settings, interrupt)?;
            comm.fill(rank, context.ordinal() as c_int, is_non_blocking);
            Ok(())
        });
        Ok(Creation {
            parent: None,
            in_background: is_non_blocking.then_some(comm),
            make,
        })
    };
    // SAFETY: the crate's contract.
    unsafe { create(result, true, plan) }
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
    let (settings, is_non_blocking) = unsafe { config::read(config) }?.unzip();
    let (device, in_background) =
        parent.with_metadata(|it| (it.device, it.is_non_blocking.then_some(child)))?;
    let is_non_blocking = is_non_blocking.unwrap_or(in_background.is_some());
    // The interrupt is not needed: an abort of the parent ends the waits in `make`.
    let make = Box::new(move |_| {
        let made = parent.with(|parent| {
            let settings = settings.unwrap_or_else(|| parent.settings().clone());
            make(parent, &settings)
        })?;
        if let Some(rank) = made {
            child.fill(rank, device, is_non_blocking);
        }
        Ok(())
    });
    let parent = Some(parent);
    Ok(Creation {
        parent,
        in_background,
        make,
    })
}

export!(
    unsafe fn ncclGetUniqueId(result: *mut Id) -> Outcome {
        // SAFETY: the crate's contract.
        let result = unsafe { out_param(result, Id([0; 128])) }?;
        result.0 = UniqueId::new(&config::from_env()?)?.to_bytes();
        Ok(())
    }

    #[member]
    unsafe fn ncclCommInitRank(result: *mut Comm, ranks: c_int, id: Id, rank: c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { join(result, (ranks, rank), Some(&id), null()) }
    }

    #[member]
    unsafe fn ncclCommInitRankConfig(
        result: *mut Comm,
        ranks: c_int,
        id: Id,
        rank: c_int,
        config: *const Config,
    ) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { join(result, (ranks, rank), Some(&id), config) }
    }

    #[member]
    unsafe fn ncclCommInitRankScalable(
        result: *mut Comm,
        ranks: c_int,
        rank: c_int,
        id_count: c_int,
        ids: *const Id,
        config: *const Config,
    ) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe {
            // Every id has a rendezvous that serves all ranks, so the first is enough.
            let id = if id_count > 0 { ids.as_ref() } else { None };
            join(result, (ranks, rank), id, config)
        }
    }

    #[member]
    unsafe fn ncclCommInitAll(results: *mut Comm, ranks: c_int, gpus: *const c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { out_param(results, Comm::NULL) }?;
        let context = |rank: usize| match gpus.is_null() {
            true => device::primary(rank),
            // SAFETY: the crate's contract.
            false => device::primary(non_negative("GPU", unsafe { gpus.add(rank).read() })?),
        };
        let contexts = (0..non_negative("number of ranks", ranks)?).map(context);
        let contexts = contexts.collect::<Outcome<Vec<_>>>()?;
        let ranks = Communicator::on_gpus(&contexts, &config::from_env()?)?;
        for (rank, context) in ranks.into_iter().zip(contexts) {
            let comm = Comm::reserve();
            // SAFETY: the crate's contract.
            unsafe { results.add(rank.rank()).write(comm) };
            comm.fill(rank, context.ordinal() as c_int, false);
        }
        Ok(())
    }

    #[member]
    unsafe fn ncclCommSplit(
        parent: Comm,
        colour: c_int,
        key: c_int,
        result: *mut Comm,
        config: *const Config,
    ) -> Outcome {
        let colour = (colour != NO_COLOUR).then_some(colour.cast_unsigned());
        // SAFETY: the crate's contract.
        unsafe {
            create(result, colour.is_some(), |child| {
                let split = match parent.with_metadata(|it| it.is_revoked)? {
                    true => Communicator::split_despite_abort,
                    false => Communicator::split_with,
                };
                derive((parent, child), config, move |parent, settings| {
                    split(parent, colour, key, settings)
                })
            })
        }
    }

    #[member]
    unsafe fn ncclCommShrink(
        parent: Comm,
        excluded: *const c_int,
        count: c_int,
        result: *mut Comm,
        config: *const Config,
        flags: c_int,
    ) -> Outcome {
        let plan = |child| {
            if excluded.is_null() || count <= 0 {
                return Err(ApiError::argument("no rank is excluded"));
            }
            if flags & !SHRINK_ABORT != 0 {
                return Err(ApiError::argument(format!("the flags cannot be {flags}")));
            }
            // SAFETY: the crate's contract.
            unsafe {
                let excluded = std::slice::from_raw_parts(excluded, count as usize).iter();
                let excluded = excluded.map(|&rank| non_negative("excluded rank", rank));
                let excluded = excluded.collect::<Outcome<Vec<_>>>()?;
                if flags == SHRINK_ABORT {
                    teardown::revoke(parent)?;
                }
                derive((parent, child), config, move |parent, settings| {
                    parent.shrink(&excluded, settings).map(Some)
                })
            }
        };
        // SAFETY: the crate's contract.
        unsafe { create(result, true, plan) }
    }
);
