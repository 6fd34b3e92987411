//! The part of libibverbs that oxccl and the `ibverbs` crate use, loaded when it is first called.
//!
//! The workspace patches this in for the published `ibverbs-sys`, which builds all of rdma-core and
//! links to it, so that a program cannot start without the library. Names and types are the same,
//! and code written for one builds with the other. rdma-core's manual pages document the items.
//!
//! If the library or a function is missing, a call fails in its usual way with `ELIBACC` or
//! `EOPNOTSUPP`.

#![allow(missing_docs, non_camel_case_types, clippy::missing_safety_doc)]

mod constants;
mod structs;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

pub use constants::*;
use libloading::Library;
use nix::errno::Errno;
pub use structs::*;

/// # Safety
///
/// `F` must be the type of the function.
unsafe fn find<F: Copy>(name: &str) -> Result<F, Errno> {
    // SAFETY: the library's initialisers only register its own providers.
    static LIBRARY: LazyLock<Option<Library>> =
        LazyLock::new(|| unsafe { Library::new("libibverbs.so.1") }.ok());
    let library = LIBRARY.as_ref().ok_or(Errno::ELIBACC)?;
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| Errno::EOPNOTSUPP)
}

/// After each signature comes what the function returns if it cannot be called.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $failure:expr;)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            static FUNCTION: LazyLock<Result<Function, Errno>> = LazyLock::new(|| {
                // SAFETY: the signature is that in verbs.h.
                unsafe { find(stringify!($name)) }
            });
            match *FUNCTION {
                // SAFETY: the caller keeps the function's contract.
                Ok(function) => unsafe { function($($argument),*) },
                Err(errno) => {
                    errno.set();
                    $failure
                }
            }
        }
    )*};
}

functions! {
    ibv_fork_init() -> c_int = Errno::last_raw();
    ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device = null_mut();
    ibv_free_device_list(list: *mut *mut ibv_device) -> () = ();
    ibv_get_device_name(device: *mut ibv_device) -> *const c_char = null();
    ibv_get_device_guid(device: *mut ibv_device) -> __be64 = 0;
    ibv_get_device_index(device: *mut ibv_device) -> c_int = -1;
    ibv_open_device(device: *mut ibv_device) -> *mut ibv_context = null_mut();
    ibv_close_device(context: *mut ibv_context) -> c_int = -1;
    ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut _compat_ibv_port_attr)
        -> c_int = Errno::last_raw();
    ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut __be16) -> c_int = -1;
    ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int = -1;
    ibv_ack_async_event(event: *mut ibv_async_event) -> () = ();
    _ibv_query_gid_ex(
        context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32, each: usize
    ) -> c_int = Errno::last_raw();
    _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ibv_gid_entry, count: usize, flags: u32, each: usize
    ) -> isize = -Errno::last_raw() as isize;
    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd = null_mut();
    ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int = Errno::last_raw();
    ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, length: usize, access: c_int)
        -> *mut ibv_mr = null_mut();
    ibv_reg_mr_iova2(domain: *mut ibv_pd, start: *mut c_void, length: usize, iova: u64, access: c_uint)
        -> *mut ibv_mr = null_mut();
    ibv_reg_dmabuf_mr(domain: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int)
        -> *mut ibv_mr = null_mut();
    ibv_dereg_mr(region: *mut ibv_mr) -> c_int = Errno::last_raw();
    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel = null_mut();
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int = Errno::last_raw();
    ibv_create_cq(
        context: *mut ibv_context, entries: c_int, tag: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq = null_mut();
    ibv_destroy_cq(queue: *mut ibv_cq) -> c_int = Errno::last_raw();
    ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, tag: *mut *mut c_void)
        -> c_int = -1;
    ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) -> () = ();
    ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp = null_mut();
    ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int = Errno::last_raw();
    ibv_destroy_qp(pair: *mut ibv_qp) -> c_int = Errno::last_raw();
    ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char = c"unknown".as_ptr();
}
