//! The collectives, and sends and receives.

use std::ffi::c_int;

use oxccl::cudarc::driver::sys::CUstream;
use oxccl::{Call, Collective, Direction, Transfer};

use crate::comm::Comm;
use crate::failure::{Code, Failure, natural};
use crate::{group, operators};

/// Exports collectives. Each takes the listed arguments, then a communicator and a stream, and maps
/// them to an input, an output, a count, a type, an operator and a root.
macro_rules! collectives {
    ($($name:ident($($argument:ident: $type:ty),*) => $collective:ident $mapped:tt;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(
            $($argument: $type,)*
            comm: Comm,
            stream: CUstream,
        ) -> Code {
            // SAFETY: the crate's contract.
            unsafe { collective(stringify!($name), Collective::$collective, $mapped, comm, stream) }
        }
    )*};
}

// Addresses are passed as pointers are.
collectives! {
    ncclAllReduce(from: usize, to: usize, count: usize, kind: c_int, op: c_int)
        => AllReduce(from, to, count, kind, op, 0);
    ncclReduceScatter(from: usize, to: usize, count: usize, kind: c_int, op: c_int)
        => ReduceScatter(from, to, count, kind, op, 0);
    ncclReduce(from: usize, to: usize, count: usize, kind: c_int, op: c_int, root: c_int)
        => Reduce(from, to, count, kind, op, root);
    ncclAllGather(from: usize, to: usize, count: usize, kind: c_int)
        => AllGather(from, to, count, kind, 0, 0);
    ncclAlltoAll(from: usize, to: usize, count: usize, kind: c_int)
        => AllToAll(from, to, count, kind, 0, 0);
    ncclAllToAll(from: usize, to: usize, count: usize, kind: c_int)
        => AllToAll(from, to, count, kind, 0, 0);
    ncclBroadcast(from: usize, to: usize, count: usize, kind: c_int, root: c_int)
        => Broadcast(from, to, count, kind, 0, root);
    ncclBcast(buffer: usize, count: usize, kind: c_int, root: c_int)
        => Broadcast(buffer, buffer, count, kind, 0, root);
    ncclGather(from: usize, to: usize, count: usize, kind: c_int, root: c_int)
        => Gather(from, to, count, kind, 0, root);
    ncclScatter(from: usize, to: usize, count: usize, kind: c_int, root: c_int)
        => Scatter(from, to, count, kind, 0, root);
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
        unsafe { group::add_call(comm, call, stream) }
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
    )*};
}

transfers! {
    ncclSend => Send;
    ncclRecv => Recv;
}
