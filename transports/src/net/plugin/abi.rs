//! Version 7 of NCCL's network plugin ABI, which Google's TCPXO and AWS's EFA plugins export.

use std::ffi::{c_char, c_int, c_ulong, c_void};

/// The name of a plugin's [`FunctionTable`].
pub(super) const SYMBOL: &str = "ncclNetPlugin_v7";
/// The most that a listener may tell a connector.
pub(super) const HANDLE_BYTES: usize = 128;
/// Every plugin takes this many unfinished requests on a connection.
pub(super) const MAX_REQUESTS: usize = 8;

/// Kinds of memory, which are bits in [`Properties::memories`].
pub(super) const HOST_MEMORY: c_int = 1;
pub(super) const GPU_MEMORY: c_int = 2;

/// A plugin's own object: a listener, a connection, a registration or a request.
pub(super) type Object = *mut c_void;
/// `ncclResult_t`, in which 0 is success.
pub(super) type Status = c_int;
/// Level, subsystems, file, line, and then what `printf` takes.
pub(super) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

#[repr(C)]
pub(super) struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    guid: u64,
    pub memories: c_int,
    pub megabits: c_int,
    port: c_int,
    latency: f32,
    max_connections: c_int,
    max_grouped_receives: c_int,
    /// Anything but 0 needs NCCL's kernels to unpack what arrives.
    pub offload: c_int,
    offload_version: c_int,
}

/// A plugin's functions. Those that are null or `_unused` are never called.
#[repr(C)]
#[derive(Clone, Copy)]
#[expect(non_snake_case, reason = "errors give the ABI's names")]
pub(super) struct FunctionTable {
    pub name: *const c_char,
    pub init: Option<unsafe extern "C" fn(Logger) -> Status>,
    pub devices: Option<unsafe extern "C" fn(*mut c_int) -> Status>,
    pub getProperties: Option<unsafe extern "C" fn(c_int, *mut Properties) -> Status>,
    pub listen: Option<unsafe extern "C" fn(c_int, *mut u8, *mut Object) -> Status>,
    pub connect: Option<unsafe extern "C" fn(c_int, *mut u8, *mut Object, *mut Object) -> Status>,
    pub accept: Option<unsafe extern "C" fn(Object, *mut Object, *mut Object) -> Status>,
    pub regMr: Option<unsafe extern "C" fn(Object, *mut u8, c_int, c_int, *mut Object) -> Status>,
    _unused_register_dma_buf: Object,
    pub deregMr: Option<unsafe extern "C" fn(Object, Object) -> Status>,
    pub isend:
        Option<unsafe extern "C" fn(Object, *mut u8, c_int, c_int, Object, *mut Object) -> Status>,
    pub irecv: Option<Receive>,
    pub iflush: Option<FlushFn>,
    pub test: Option<unsafe extern "C" fn(Object, *mut c_int, *mut c_int) -> Status>,
    pub closeSend: Option<Close>,
    pub closeRecv: Option<Close>,
    pub closeListen: Option<Close>,
    _unused_offload: [Object; 2],
}

/// Connection, count, that many buffers, lengths, tags and registrations, and the request.
type Receive = unsafe extern "C" fn(
    Object,
    c_int,
    *mut *mut u8,
    *mut c_int,
    *mut c_int,
    *mut Object,
    *mut Object,
) -> Status;
/// As [`Receive`], without tags.
type FlushFn = unsafe extern "C" fn(
    Object,
    c_int,
    *mut *mut u8,
    *mut c_int,
    *mut Object,
    *mut Object,
) -> Status;
pub(super) type Close = unsafe extern "C" fn(Object) -> Status;

// SAFETY: a table is constant, and NCCL also calls its functions from several threads.
unsafe impl Send for FunctionTable {}
// SAFETY: as above.
unsafe impl Sync for FunctionTable {}
