//! The collectives, and sends and receives.

use std::ffi::c_int;
use std::ptr::null;

use oxccl::cudarc::driver::sys::CUstream;
use oxccl::tools::Wishes;
use oxccl::{Call, Collective, Direction, Transfer};

use crate::abi::call_config::{CallConfig, warn_if_unmet};
use crate::abi::failure::{Code, Failure, natural};
use crate::exports::operators;
use crate::exports::profiling::profiled;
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
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(
            $($argument: $type,)*
            comm: Comm,
            stream: CUstream,
            $($last: *const CallConfig,)?
        ) -> Code {
            let kind = Collective::$collective;
            // SAFETY: the crate's contract.
            unsafe { collective(stringify!($name), kind, $mapped, comm, stream, $config) }
        }
        profiled!($name);
    };
}

// Addresses are passed as pointers are.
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
    // MSCCL ignores the index too.
    ncclCustomCollective(from: usize, to: usize, count: usize, kind: c_int, op: c_int, _index: c_int)
        => Custom(from, to, count, kind, op, 0);
}

unsafe fn collective(
    function: &str,
    collective: Collective,
    (from, to, count, kind, op, root): (usize, usize, usize, c_int, c_int, c_int),
    comm: Comm,
    stream: CUstream,
    config: *const CallConfig,
) -> Code {
    group::member(function, || {
        comm.check()?;
        let data_type = operators::data_type(kind)?;
        let call = Call {
            collective,
            input: from as u64,
            output: to as u64,
            count,
            data_type,
            op: operators::operator(op, data_type, comm)?,
            root: natural("root", root)?,
        };
        // SAFETY: the crate's contract.
        unsafe {
            let mut wishes = Wishes::default();
            if !config.is_null() {
                let config = CallConfig::read(config)?;
                wishes = config.wishes(collective)?;
                warn_if_unmet(comm, &call, &wishes)?;
                if !config.event.is_null() {
                    group::add_event(comm, config.event, stream)?;
                }
            }
            group::add_call(comm, call, wishes, stream)
        }
    })
}

/// Exports a send or a receive.
macro_rules! transfers {
    ($($name:ident => $direction:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(
            buffer: usize,
            count: usize,
            kind: c_int,
            peer: c_int,
            comm: Comm,
            stream: CUstream,
        ) -> Code {
            group::member(stringify!($name), || {
                comm.check()?;
                let bytes = count.checked_mul(operators::data_type(kind)?.size());
                let transfer = Transfer {
                    direction: Direction::$direction,
                    peer: natural("peer", peer)?,
                    address: buffer as u64,
                    bytes: bytes.ok_or_else(|| Failure::argument("the count is too large"))?,
                };
                // Otherwise the group's other calls would be launched before this one is refused.
                let ranks = comm.with_front(|front| front.ranks)?;
                if transfer.peer >= ranks {
                    return Err(Failure::argument(format!("peer {peer} is not one of {ranks} ranks")));
                }
                // SAFETY: the crate's contract.
                unsafe { group::add_transfer(comm, transfer, stream) }
            })
        }
        profiled!($name);
    )*};
}

transfers! {
    ncclSend => Send;
    ncclRecv => Recv;
}
