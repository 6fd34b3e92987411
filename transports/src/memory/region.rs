//! Finds the GPU memory behind a buffer, in the units that the driver can export.

use std::ffi::c_void;
use std::hash::BuildHasher;
use std::ops::Range;

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};

use super::pieces::DESCRIPTOR;

/// How a [`Region`] was allocated, which decides how it is exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// One allocation of `cuMemAlloc`, exported by a CUDA IPC handle.
    MemAlloc,
    /// Neighbouring *pieces* of `cuMemCreate` memory, each exported by a file descriptor.
    MemCreate,
}

/// The least exportable memory that holds a buffer. Once any of it is freed or mapped anew, the
/// region at its addresses is another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) kind: Kind,
    /// A hash of the driver's buffer ids, which it never uses twice.
    pub(crate) id: u64,
}

impl Region {
    /// The region of `buffer`, if peers could map it. A context must be current.
    pub(crate) fn of(buffer: Range<u64>) -> Option<Self> {
        let mut region = Self::piece_at(buffer.start)?;
        while region.end < buffer.end {
            let next = Self::piece_at(region.end)?;
            if (region.kind, next.kind) != (Kind::MemCreate, Kind::MemCreate) {
                return None;
            }
            region.id = foldhash::quality::FixedState::default().hash_one((region.id, next.id));
            region.end = next.end;
        }
        Some(region)
    }

    /// The allocation or the one piece that holds `address`.
    pub(crate) fn piece_at(address: u64) -> Option<Self> {
        let mut names = [
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            Attribute::CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let mut values = [0u64; 4];
        let mut outputs = values.each_mut().map(|it| (&raw mut *it).cast::<c_void>());
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: no attribute is longer than its output, and the driver checks the address.
        unsafe {
            sys::cuPointerGetAttributes(4, names.as_mut_ptr(), outputs.as_mut_ptr(), address)
                .result()
                .ok()?;
            (sys::cuMemGetAddressRange_v2(&mut start, &mut bytes, address).result()).ok()?;
        }
        let [id, has_ipc_handle, handle_types, pool] = values;
        let kind = match pool {
            0 if has_ipc_handle != 0 => Kind::MemAlloc,
            0 if handle_types & u64::from(DESCRIPTOR.0) != 0 => Kind::MemCreate,
            _ => return None,
        };
        let end = start + bytes as u64;
        (start..end).contains(&address).then_some(Self {
            start,
            end,
            kind,
            id,
        })
    }

    /// Whether the same memory is still at these addresses. A context must be current.
    ///
    /// A driver that has failed or shut down frees nothing, and a peer may yet run a call on the memory.
    pub(crate) fn is_alive(self) -> bool {
        use sys::CUresult::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_FOUND, CUDA_SUCCESS};
        let driver_works = || {
            // SAFETY: the outputs are temporaries, and the driver checks the address.
            let outcome = unsafe { sys::cuMemGetAddressRange_v2(&mut 0, &mut 0, self.start) };
            matches!(
                outcome,
                CUDA_SUCCESS | CUDA_ERROR_NOT_FOUND | CUDA_ERROR_INVALID_VALUE
            )
        };
        Self::of(self.start..self.end) == Some(self) || !driver_works()
    }

    pub(crate) fn bytes(self) -> u64 {
        self.end - self.start
    }
}
