//! The functions that report versions, errors and a communicator's state.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};

use oxccl::StatusHandle;
use oxccl_transports::lock;

use crate::abi::failure::{Code, Failure, LAST_ERROR, SUCCESS, guard, out_param, write_out};
use crate::abi::versioned::NCCL_VERSION;
use crate::state::background;
use crate::state::comm::{Comm, Metadata};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Code {
    // SAFETY: the crate's contract.
    guard("ncclGetVersion", || unsafe {
        write_out(version, NCCL_VERSION)
    })
}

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
    let text = usize::try_from(code).ok().and_then(|code| texts.get(code));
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

/// Exports functions that return one `int` of a communicator.
macro_rules! getters {
    ($($name:ident: $get:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(comm: Comm, result: *mut c_int) -> Code {
            let get: fn(&mut Metadata) -> c_int = $get;
            // SAFETY: the crate's contract.
            guard(stringify!($name), || unsafe { write_out(result, comm.with_metadata(get)?) })
        }
    )*};
}

getters! {
    ncclCommCount: |metadata| metadata.ranks as c_int;
    ncclCommUserRank: |metadata| metadata.rank as c_int;
    ncclCommCuDevice: |metadata| metadata.device;
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, result: *mut Code) -> Code {
    const NAME: &str = "ncclCommGetAsyncError";
    guard(NAME, || {
        // SAFETY: the crate's contract.
        let code = unsafe { out_param(result) }?.write(SUCCESS);
        if let Some(state) = background::state(comm) {
            *code = state;
            return Ok(());
        }
        let handle =
            comm.with_metadata(|metadata| (!metadata.is_revoked).then(|| metadata.status.clone()))?;
        let status = handle.as_ref().map(StatusHandle::status);
        if let Some(Err(error)) = status {
            let failure = Failure::from(error);
            *code = failure.code;
            if !comm
                .with_metadata(|metadata| std::mem::replace(&mut metadata.has_reported, true))?
            {
                failure.report(NAME);
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommMemStats(comm: Comm, stat: c_int, value: *mut u64) -> Code {
    guard("ncclCommMemStats", || {
        // SAFETY: the crate's contract.
        let value = unsafe { out_param(value) }?;
        value.write(match stat {
            // What can be suspended, and whether it is.
            0 | 1 => comm.with_metadata(|_| 0)?,
            // What cannot, and the total.
            2 | 3 => comm.with(|rank| Ok(rank.memory_bytes() as u64))?,
            _ => return Err(Failure::argument(format!("there is no statistic {stat}"))),
        });
        Ok(())
    })
}
