//! All-to-all-v with the counts on the GPU, which NCCL lacks.

use std::ffi::c_int;

use oxccl::AllToAllV;
use oxccl::cudarc::driver::sys::CUstream;

use crate::abi::error::Outcome;
use crate::exports::operators;
use crate::group;
use crate::state::comm::Comm;

export!(
    #[member]
    unsafe fn ncclOxcclAllToAllv(
        from: usize,
        from_rows: usize,
        send_counts: usize,
        to: usize,
        to_rows: usize,
        recv_counts: usize,
        recv_offsets: usize,
        row_elements: usize,
        kind: c_int,
        comm: Comm,
        stream: CUstream,
    ) -> Outcome {
        comm.check()?;
        let call = AllToAllV {
            input: from as u64,
            input_rows: from_rows,
            send_counts: send_counts as u64,
            output: to as u64,
            output_rows: to_rows,
            recv_counts: recv_counts as u64,
            recv_offsets: recv_offsets as u64,
            row_elements,
            data_type: operators::data_type(kind)?,
        };
        // SAFETY: the crate's contract.
        unsafe { group::add_all_to_all_v(comm, call, stream) }
    }
);
