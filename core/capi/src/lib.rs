//! oxccl behind NCCL's C interface. `include/nccl.h` describes each function.
//!
//! # Safety
//!
//! One contract holds for all of them. A pointer is null or valid for what the header says of it,
//! and buffers and streams are as [`oxccl::Communicator::enqueue`] needs them until the call, or its
//! group, has returned.

mod abi;
mod exports;
mod group;
mod state;
#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int};

use abi::failure::{Code, answer, put};

/// The release of NCCL whose interface this is, as major x 10000 + minor x 100 + patch.
const NCCL_VERSION: c_int = 23207;

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Code {
    // SAFETY: the crate's contract.
    answer("ncclGetVersion", || unsafe { put(version, NCCL_VERSION) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclOxcclVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
