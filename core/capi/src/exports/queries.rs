//! The functions that report versions, errors and a communicator's state.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};

use oxccl::StatusHandle;
use oxccl_transports::lock;

use crate::abi::error::{ApiError, Code, LAST_ERROR, Outcome, SUCCESS, out_param};
use crate::abi::versioned::NCCL_VERSION;
use crate::state::background;
use crate::state::comm::{Comm, Metadata};

#[unsafe(no_mangle)]
extern "C" fn ncclOxcclVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    let texts = [
        c"no error",
        c"unhandled CUDA error",
        c"unhandled system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"a peer has failed, has ended or did not answer",
        c"operation in progress",
        c"timeout",
    ];
    let text = texts.get(code as usize);
    text.unwrap_or(&c"unknown result code").as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *const c_void) -> *const c_char {
    thread_local! {
        static COPY: RefCell<CString> = RefCell::default();
    }
    let copied = COPY.try_with(|copy| {
        copy.replace(CString::new(lock(&LAST_ERROR).as_str()).unwrap_or_default());
        copy.borrow().as_ptr()
    });
    copied.unwrap_or(c"".as_ptr())
}

profiled!(ncclGetErrorString);
profiled!(ncclGetLastError);

/// Writes one `int` of a communicator to `result`.
unsafe fn get(comm: Comm, result: *mut c_int, field: fn(&mut Metadata) -> c_int) -> Outcome {
    // SAFETY: the crate's contract.
    unsafe { out_param(result, comm.with_metadata(field)?) }.map(drop)
}

export!(
    unsafe fn ncclGetVersion(version: *mut c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { out_param(version, NCCL_VERSION) }.map(drop)
    }

    unsafe fn ncclCommCount(comm: Comm, result: *mut c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { get(comm, result, |it| it.ranks as c_int) }
    }

    unsafe fn ncclCommUserRank(comm: Comm, result: *mut c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { get(comm, result, |it| it.rank as c_int) }
    }

    unsafe fn ncclCommCuDevice(comm: Comm, result: *mut c_int) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { get(comm, result, |it| it.device) }
    }

    unsafe fn ncclCommGetAsyncError(comm: Comm, result: *mut Code) -> Outcome {
        // SAFETY: the crate's contract.
        let code = unsafe { out_param(result, SUCCESS) }?;
        if let Some(state) = background::state(comm) {
            *code = state;
            return Ok(());
        }
        let handle = comm.with_metadata(|it| (!it.is_revoked).then(|| it.status.clone()))?;
        let status = handle
            .as_ref()
            .map(StatusHandle::status_ignoring_harmless_losses);
        if let Some(Err(error)) = status {
            let failure = ApiError::from(error);
            *code = failure.code;
            if !comm.with_metadata(|it| std::mem::replace(&mut it.has_reported, true))? {
                failure.report("ncclCommGetAsyncError");
            }
        }
        Ok(())
    }
);
