//! Owning types for an open device and what lives on it. Each keeps its parent alive.
//!
//! The `ibverbs` crate lists devices and GIDs (see `ports.rs`), but its types cannot serve here: they
//! hide their raw handles, open a device only while port 1 is up, give a completion queue no event
//! channel, and register only memory that they allocate.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use ibverbs_sys as sys;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{ENOMEM, EPERM};

use crate::{lock, refused};

/// A call's new object, or its `errno` if the object is null.
pub(super) fn non_null<T>(pointer: *mut T) -> io::Result<*mut T> {
    match pointer.is_null() {
        true => Err(io::Error::last_os_error()),
        false => Ok(pointer),
    }
}

/// The outcome of a call that returns an error number.
pub(super) fn check_errno(errno: c_int) -> io::Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}

/// Puts an error of a call that may lock memory into words. `action` completes "could not ...".
pub(super) fn explain(action: String) -> impl FnOnce(io::Error) -> String {
    |error| {
        let advice = match error.raw_os_error() {
            Some(ENOMEM | EPERM) => "; RDMA needs locked memory, so raise `ulimit -l`",
            _ => "",
        };
        format!("{}{advice}", refused(action)(error))
    }
}

pub(super) struct Device {
    pub(super) name: String,
    context: *mut sys::ibv_context,
    /// The event channel for completions on any of `queues`.
    channel: *mut sys::ibv_comp_channel,
    queues: Mutex<Vec<*mut sys::ibv_cq>>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub(super) fn open(name: &str) -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, which stay valid until it is freed or while open.
        let context = unsafe {
            let list = non_null(sys::ibv_get_device_list(&mut count))?;
            let mut all = (0..count as usize).map(|index| *list.add(index));
            let found = all.find(|&device| {
                CStr::from_ptr(sys::ibv_get_device_name(device)).to_bytes() == name.as_bytes()
            });
            let found = found.ok_or(io::ErrorKind::NotFound.into());
            let context = found.and_then(|device| non_null(sys::ibv_open_device(device)));
            sys::ibv_free_device_list(list);
            context?
        };
        let mut device = Self {
            name: name.to_owned(),
            context,
            channel: null_mut(),
            queues: Mutex::default(),
        };
        // SAFETY: the context is open.
        device.channel = non_null(unsafe { sys::ibv_create_comp_channel(context) })?;
        fcntl(device.descriptor(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(device)
    }

    pub(super) fn port(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the call fills the start of the struct.
        check_errno(unsafe { sys::ibv_query_port(self.context, number, (&raw mut port).cast()) })?;
        Ok(port)
    }

    /// Gives `None` for an entry that is empty or cannot be read.
    pub(super) fn gid(&self, port: u8, index: u32) -> Option<ibverbs::GidEntry> {
        let mut entry = sys::ibv_gid_entry::default();
        let bytes = size_of_val(&entry);
        // SAFETY: the entry is as long as we say.
        let errno = unsafe {
            sys::_ibv_query_gid_ex(self.context, port.into(), index, &mut entry, 0, bytes)
        };
        (errno == 0).then(|| entry.into())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open until we are dropped.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    /// A descriptor that the next completion on this device makes readable.
    pub(super) fn waker(&self) -> BorrowedFd<'_> {
        let queues = lock(&self.queues);
        let (mut queue, mut tag) = (null_mut(), null_mut());
        // SAFETY: the channel does not block, and the lock keeps its queues alive.
        unsafe {
            while sys::ibv_get_cq_event(self.channel, &mut queue, &mut tag) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
            if let Some(ask_for_event) = (*self.context).ops.req_notify_cq {
                // If this fails, the proxy's sleep still ends within a millisecond.
                for &queue in queues.iter() {
                    ask_for_event(queue, 0);
                }
            }
        }
        self.descriptor()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that lived on the device is gone.
        unsafe {
            if !self.channel.is_null() {
                sys::ibv_destroy_comp_channel(self.channel);
            }
            sys::ibv_close_device(self.context);
        }
    }
}

/// A domain's memory can be reached only through the domain's queue pairs.
pub(super) struct ProtectionDomain {
    pub(super) raw: *mut sys::ibv_pd,
    pub(super) device: Arc<Device>,
}

impl ProtectionDomain {
    pub(super) fn new(device: &Arc<Device>) -> Result<Rc<Self>, String> {
        // SAFETY: the context is open.
        let raw = non_null(unsafe { sys::ibv_alloc_pd(device.context) }).map_err(explain(
            format!("make a protection domain on {}", device.name),
        ))?;
        let device = device.clone();
        Ok(Rc::new(Self { raw, device }))
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs are gone.
        unsafe { sys::ibv_dealloc_pd(self.raw) };
    }
}

/// Registered memory, which work requests name by its own addresses.
pub(super) struct MemoryRegion {
    raw: *mut sys::ibv_mr,
    pub(super) address: u64,
    _domain: Rc<ProtectionDomain>,
}

impl MemoryRegion {
    /// For GPU memory, `dma_buf` is its dma-buf and the address at which that starts.
    ///
    /// # Safety
    ///
    /// `memory` must outlive the region, and no Rust reference may see the device write it.
    pub(super) unsafe fn new(
        domain: &Rc<ProtectionDomain>,
        memory: *mut [u8],
        dma_buf: Option<(BorrowedFd, u64)>,
        access: sys::ibv_access_flags,
    ) -> Result<Self, String> {
        let (address, bytes) = (memory.cast::<u8>() as u64, memory.len());
        let access = (access | sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).0;
        // SAFETY: the caller's promise.
        let raw = non_null(unsafe {
            match dma_buf {
                None => sys::ibv_reg_mr_iova2(domain.raw, memory.cast(), bytes, address, access),
                Some((file, start)) => {
                    let (offset, file) = (address - start, file.as_raw_fd());
                    sys::ibv_reg_dmabuf_mr(
                        domain.raw,
                        offset,
                        bytes,
                        address,
                        file,
                        access as c_int,
                    )
                }
            }
        });
        let name = &domain.device.name;
        let raw = raw.map_err(|error| match dma_buf {
            None => explain(format!("register {bytes} bytes with {name}"))(error),
            Some(_) => format!("{name} cannot register GPU memory: {error}"),
        })?;
        let _domain = domain.clone();
        Ok(Self {
            raw,
            address,
            _domain,
        })
    }

    /// The `bytes` from `offset` on, for our own work requests.
    pub(super) fn part(&self, offset: u64, bytes: u32) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.address + offset,
            length: bytes,
            // SAFETY: the region is registered.
            lkey: unsafe { (*self.raw).lkey },
        }
    }

    pub(super) fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { (*self.raw).rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is ours. Work that still names it fails.
        unsafe { sys::ibv_dereg_mr(self.raw) };
    }
}

pub(super) struct CompletionQueue {
    pub(super) raw: *mut sys::ibv_cq,
    device: Arc<Device>,
}

impl CompletionQueue {
    pub(super) fn new(device: &Arc<Device>, entries: usize) -> Result<Rc<Self>, String> {
        let entries = entries as c_int;
        // SAFETY: the context and its channel are open.
        let raw = non_null(unsafe {
            sys::ibv_create_cq(device.context, entries, null_mut(), device.channel, 0)
        });
        let raw = raw.map_err(explain(format!(
            "make a completion queue on {}",
            device.name
        )))?;
        lock(&device.queues).push(raw);
        let device = device.clone();
        Ok(Rc::new(Self { raw, device }))
    }

    /// Moves the oldest completions to the start of `room`.
    pub(super) fn poll<'a>(&self, room: &'a mut [sys::ibv_wc]) -> io::Result<&'a [sys::ibv_wc]> {
        // SAFETY: the queue is alive, and `room` is as long as we say.
        let count = unsafe {
            let poll = (*self.device.context).ops.poll_cq;
            poll.map_or(-1, |poll| {
                poll(self.raw, room.len() as c_int, room.as_mut_ptr())
            })
        };
        let filled = usize::try_from(count).ok().and_then(|end| room.get(..end));
        filled.ok_or_else(|| io::Error::other("its completion queue cannot be read"))
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let mut queues = lock(&self.device.queues);
        queues.retain(|&queue| queue != self.raw);
        // SAFETY: its queue pairs are gone, and every event that was read has been acknowledged.
        unsafe { sys::ibv_destroy_cq(self.raw) };
    }
}
