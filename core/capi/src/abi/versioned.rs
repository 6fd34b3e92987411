//! NCCL's structs that grow at their end from one release to the next.

use crate::abi::error::{ApiError, Outcome};

/// The release of NCCL whose interface this is, as major x 10000 + minor x 100 + patch.
pub(crate) const NCCL_VERSION: std::ffi::c_int = 23207;
/// The magic number of every such struct but `ncclSimInfo_t`.
pub(crate) const MAGIC: u32 = 0xcafe_beef;
/// An `int` field that the caller has not set.
pub(crate) const UNSET: std::ffi::c_int = std::ffi::c_int::MIN;

/// The first fields of every such struct.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) size: usize,
    pub(crate) magic: u32,
    pub(crate) version: u32,
}

impl Header {
    /// The header that NCCL's initialiser macro gives a `T`.
    pub(crate) const fn of<T>() -> Self {
        Self {
            size: size_of::<T>(),
            magic: MAGIC,
            version: NCCL_VERSION as u32,
        }
    }
}

/// How many bytes the caller's struct and a `T` have in common.
///
/// # Safety
///
/// `given` must be null or begin with a [`Header`].
unsafe fn common_bytes<T>(given: *const T, initialiser: &str) -> Outcome<usize> {
    // SAFETY: the caller's promise.
    match unsafe { given.cast::<Header>().as_ref() } {
        None => Err(ApiError::argument("the pointer to the struct is null")),
        Some(header) if header.magic == MAGIC => Ok(header.size.min(size_of::<T>())),
        Some(_) => Err(ApiError::argument(format!(
            "the struct was not initialised with {initialiser}"
        ))),
    }
}

/// Copies the caller's struct. Fields that its release lacks are those of `unset`.
///
/// # Safety
///
/// `given` must be null or as long as its [`Header`] says, and any bytes must make a `T`.
pub(crate) unsafe fn read<T>(given: *const T, mut unset: T, initialiser: &str) -> Outcome<T> {
    // SAFETY: the caller's promises.
    unsafe {
        let bytes = common_bytes(given, initialiser)?;
        (&raw mut unset).cast::<u8>().copy_from(given.cast(), bytes);
    }
    Ok(unset)
}

/// Gives the caller's struct those fields of `value` that its release has, and leaves its header.
///
/// # Safety
///
/// `given` must be null or as long as its [`Header`] says.
pub(crate) unsafe fn write<T>(given: *mut T, value: &T, initialiser: &str) -> Outcome {
    let start = size_of::<Header>();
    // SAFETY: the caller's promise.
    unsafe {
        let bytes = common_bytes(given, initialiser)?.saturating_sub(start);
        let fields = std::ptr::from_ref(value).cast::<u8>().add(start);
        given.cast::<u8>().add(start).copy_from(fields, bytes);
    }
    Ok(())
}
