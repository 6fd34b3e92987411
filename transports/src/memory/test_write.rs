//! Test writes between GPUs.
//!
//! The driver can promise a path that drops or blocks every write, as with PCIe ACS. So a test
//! pattern must get through before a `p2p` link is used.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::cuda::{self, Attempt, DeviceMemory, SetUp, SideStream};
use crate::Error;
use crate::timeouts::{Deadline, TEST_WRITE_LIMIT, TEST_WRITE_PAUSE};

pub(crate) const PATTERN_BYTES: usize = size_of::<u64>();
pub(crate) const ABSENT: &str = "a test write did not arrive";

pub(crate) fn pattern_of(rank: usize) -> u64 {
    0x5a5a_5a5a_0000_0000 | rank as u64
}

/// Copies a pattern within GPU memory, or says why that failed.
///
/// # Safety
///
/// Both addresses must have room for a pattern, and `to` must stay mapped if the copy does not end.
pub(crate) unsafe fn send(to: u64, from: u64) -> Result<(), String> {
    let stream = SideStream::new()
        .to("create a stream")
        .map_err(|error| error.to_string())?;
    let deadline = Deadline::after(TEST_WRITE_LIMIT);
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        let mut outcome = sys::cuMemcpyAsync(to, from, PATTERN_BYTES, stream.handle());
        if outcome == sys::CUresult::CUDA_SUCCESS {
            outcome = sys::cuStreamQuery(stream.handle());
        }
        while outcome == sys::CUresult::CUDA_ERROR_NOT_READY && !deadline.has_passed() {
            std::thread::sleep(TEST_WRITE_PAUSE);
            outcome = sys::cuStreamQuery(stream.handle());
        }
        match outcome {
            sys::CUresult::CUDA_ERROR_NOT_READY => Err(format!(
                "a test write did not end within {TEST_WRITE_LIMIT:?}"
            )),
            outcome => outcome
                .to("write the peer's GPU memory")
                .map_err(|error| error.to_string()),
        }
    }
}

/// Tries the path from one context of this process to another, or says why it fails.
pub(crate) fn try_path(from: &Arc<CudaContext>, to: &Arc<CudaContext>) -> Result<(), String> {
    let (pattern, mut found) = (pattern_of(0), 0u64);
    let words = |error: Error| error.to_string();
    let source = DeviceMemory::holding(from, &pattern.to_ne_bytes()).map_err(words)?;
    let target = DeviceMemory::zeroed(to, PATTERN_BYTES).map_err(words)?;
    let _set_up = SetUp::enter(from).map_err(words)?;
    // Freeing would wait for a copy that is stuck.
    let both = ManuallyDrop::new([source, target]);
    // SAFETY: each range holds a pattern.
    unsafe {
        send(both[1].address(), both[0].address())?;
        let [_, target] = ManuallyDrop::into_inner(both);
        cuda::copy(to, &raw mut found as u64, target.address(), PATTERN_BYTES).map_err(words)?;
    }
    (found == pattern).then_some(()).ok_or(ABSENT.into())
}
