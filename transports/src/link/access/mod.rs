//! How CPU threads touch a link. The `loom` feature puts a model checker in its place, and is only
//! for the tests that need one.

#[cfg(feature = "loom")]
mod model;

#[cfg(not(feature = "loom"))]
pub use std::thread::yield_now;

#[cfg(feature = "loom")]
pub use model::{explore, word, yield_now};

/// The counter or flag at `address`.
///
/// # Safety
///
/// It must be aligned, outlive the result, and only ever be accessed atomically.
#[cfg(not(feature = "loom"))]
#[inline]
pub unsafe fn word<'a>(address: u64) -> &'a std::sync::atomic::AtomicU64 {
    // SAFETY: the caller's promise.
    unsafe { std::sync::atomic::AtomicU64::from_ptr(address as *mut u64) }
}

/// Copies plain bytes.
///
/// # Safety
///
/// The ranges must be valid, and some word must have given them to this thread.
#[inline]
pub unsafe fn copy(to: u64, from: u64, bytes: usize) {
    #[cfg(feature = "loom")]
    model::check_copy(to, from, bytes as u64);
    // SAFETY: the caller's promise.
    unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) }
}
