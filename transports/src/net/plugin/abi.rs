//! Versions 6 to 12 of NCCL's network plugin ABI.
//!
//! A plugin exports a table for each version: its name, and then functions in one order. Later
//! versions add functions at the end, and arguments to some.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ops::RangeInclusive;

pub(super) const VERSIONS: RangeInclusive<u32> = 6..=12;
/// The most that a listener may tell a connector.
pub(super) const HANDLE_BYTES: usize = 128;
/// Every plugin takes this many unfinished requests on a connection, and from version 7 on the second.
pub(super) const MAX_REQUESTS: usize = 8;
pub(super) const LATER_MAX_REQUESTS: usize = 32;

/// Kinds of memory, which are bits in [`Properties::memories`].
pub(super) const HOST_MEMORY: c_int = 1;
pub(super) const GPU_MEMORY: c_int = 2;
pub(super) const DMA_BUF: c_int = 4;

/// A plugin's own object: a context, a listener, a connection, a registration or a request.
pub(super) type Object = *mut c_void;
/// `ncclResult_t`, in which 0 is success.
pub(super) type Status = c_int;
/// Level, subsystems, file, line, and then what `printf` takes.
pub(super) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// What a listener tells a connector. Plugins cast it to a struct, and keep state in it.
#[repr(C, align(16))]
pub(super) struct Handle(pub [u8; HANDLE_BYTES]);

/// A device. Versions 8 and 9 each add one of the `SWITCHES`.
#[repr(C)]
pub(super) struct Properties<const SWITCHES: usize> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    guid: u64,
    pub memories: c_int,
    switches: [c_int; SWITCHES],
    pub megabits: c_int,
    port: c_int,
    latency: f32,
    max_connections: c_int,
    max_grouped_receives: c_int,
    /// Anything but 0 needs NCCL's kernels to unpack what arrives. Version 6 ends before it.
    pub offload: c_int,
    /// Room for what later versions add.
    rest: [u64; 16],
}

/// The places of functions in the table.
#[derive(Clone, Copy, Debug)]
#[expect(non_camel_case_types, reason = "errors give the ABI's names")]
pub(super) enum Function {
    init = 1,
    devices,
    getProperties,
    listen,
    connect,
    accept,
    regMr,
    regMrDmaBuf,
    deregMr,
    isend,
    irecv,
    iflush,
    test,
    closeSend,
    closeRecv,
    closeListen,
    /// From version 11.
    finalize = 20,
}
