//! The collectives, and sends and receives.

use std::ffi::c_int;
use std::ptr::null;
use std::sync::Mutex;

use oxccl::cudarc::driver::sys::CUstream;
use oxccl::tools::{CallOptions, check_rank};
use oxccl::{Call, Collective, Direction, Transfer};
use oxccl_transports::lock;

use crate::abi::call_config::CallConfig;
use crate::abi::error::{ApiError, Outcome, non_negative};
use crate::exports::operators;
use crate::group;
use crate::state::comm::Comm;

/// Exports collectives. Each takes the listed arguments, then a communicator and a stream, and maps
/// them to an input, an output, a count, a type, an operator and a root. A second name takes a
/// config too.
macro_rules! collectives {
    ($($name:ident $arguments:tt $(, $configured:ident)? => $collective:ident $mapped:tt;)*) => {$(
        collectives!(@one $name $arguments [] null(), $collective $mapped);
        $(collectives!(@one $configured $arguments [config] config, $collective $mapped);)?
    )*};
    (
        @one $name:ident($($argument:ident: $type:ty),*) [$($last:ident)?] $config:expr,
        $collective:ident $mapped:tt
    ) => {
        export!(
            #[member]
            unsafe fn $name(
                $($argument: $type,)* comm: Comm, stream: CUstream $(, $last: *const CallConfig)?
            ) -> Outcome {
                // SAFETY: the crate's contract.
                unsafe { collective(Collective::$collective, $mapped, comm, stream, $config) }
            }
        );
    };
}

// Buffers are declared as `usize`, which C passes as it does a pointer.
collectives! {
    ncclAllReduce(from: usize, to: usize, count: usize, kind: c_int, op: c_int),
        ncclAllReduceConfig => AllReduce(from, to, count, kind, op, 0);
    ncclReduceScatter(from: usize, to: usize, count: usize, kind: c_int, op: c_int),
        ncclReduceScatterConfig => ReduceScatter(from, to, count, kind, op, 0);
    ncclReduce(from: usize, to: usize, count: usize, kind: c_int, op: c_int, root: c_int),
        ncclReduceConfig => Reduce(from, to, count, kind, op, root);
    ncclAllGather(from: usize, to: usize, count: usize, kind: c_int),
        ncclAllGatherConfig => AllGather(from, to, count, kind, 0, 0);
    ncclAlltoAll(from: usize, to: usize, count: usize, kind: c_int),
        ncclAlltoAllConfig => AllToAll(from, to, count, kind, 0, 0);
    ncclAllToAll(from: usize, to: usize, count: usize, kind: c_int)
        => AllToAll(from, to, count, kind, 0, 0);
    ncclBroadcast(from: usize, to: usize, count: usize, kind: c_int, root: c_int),
        ncclBroadcastConfig => Broadcast(from, to, count, kind, 0, root);
    ncclBcast(buffer: usize, count: usize, kind: c_int, root: c_int)
        => Broadcast(buffer, buffer, count, kind, 0, root);
    ncclGather(from: usize, to: usize, count: usize, kind: c_int, root: c_int),
        ncclGatherConfig => Gather(from, to, count, kind, 0, root);
    ncclScatter(from: usize, to: usize, count: usize, kind: c_int, root: c_int),
        ncclScatterConfig => Scatter(from, to, count, kind, 0, root);
    // The algorithm index is ignored, as in MSCCL.
    ncclCustomCollective(from: usize, to: usize, count: usize, kind: c_int, op: c_int, _index: c_int)
        => Custom(from, to, count, kind, op, 0);
}

/// Builds the [`Call`], which is enqueued at once or at the end of the open group.
unsafe fn collective(
    collective: Collective,
    (from, to, count, kind, op, root): (usize, usize, usize, c_int, c_int, c_int),
    comm: Comm,
    stream: CUstream,
    config: *const CallConfig,
) -> Outcome {
    comm.check()?;
    let data_type = operators::data_type(kind)?;
    let call = Call {
        collective,
        input: from as u64,
        output: to as u64,
        count,
        data_type,
        op: operators::operator(op, data_type, comm)?,
        root: non_negative("root", root)?,
    };
    // SAFETY: the crate's contract.
    unsafe {
        let mut options = CallOptions::default();
        if !config.is_null() {
            let config = CallConfig::read(config)?;
            options = config.options(collective)?;
            warn_if_unmet(comm, &call, options)?;
            if !config.event.is_null() {
                group::add_event(comm, config.event, stream)?;
            }
        }
        group::add_call(comm, call, options, stream)
    }
}

/// Warns if `options` cannot be followed. Only their first use with each collective is checked.
fn warn_if_unmet(comm: Comm, call: &Call, options: CallOptions) -> Outcome {
    static SEEN: Mutex<Vec<(Collective, CallOptions)>> = Mutex::new(Vec::new());
    if call.count == 0 || lock(&SEEN).contains(&(call.collective, options)) {
        return Ok(());
    }
    let choice = comm.with(|rank| rank.explain_with(call, options))?;
    lock(&SEEN).push((call.collective, options));
    let is_selected =
        !options.has_selection() || options.selects(&choice.algorithm, choice.protocol);
    if !is_selected || Some(choice.blocks) < options.min_blocks {
        log::warn!(target: "oxccl::tuning", "the links, the size or the settings rule out what the config of {} asks for; using {} with {} on {} blocks", call.collective, choice.algorithm, choice.protocol, choice.blocks);
    }
    Ok(())
}

/// Exports a send or a receive.
macro_rules! transfers {
    ($($name:ident => $direction:ident;)*) => {export!($(
        #[member]
        unsafe fn $name(
            buffer: usize, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: CUstream
        ) -> Outcome {
            comm.check()?;
            let bytes = count.checked_mul(operators::data_type(kind)?.size());
            let transfer = Transfer {
                direction: Direction::$direction,
                peer: non_negative("peer", peer)?,
                address: buffer as u64,
                bytes: bytes.ok_or_else(|| ApiError::argument("the count is too large"))?,
            };
            // The peer is checked now, so that a group launches nothing before this error.
            check_rank("peer", peer, comm.with_metadata(|it| it.ranks)? as c_int)?;
            // SAFETY: the crate's contract.
            unsafe { group::add_transfer(comm, transfer, stream) }
        }
    )*);};
}

transfers! {
    ncclSend => Send;
    ncclRecv => Recv;
}
