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
use std::sync::{Arc, Mutex, MutexGuard};

use ibverbs_sys as sys;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{ENOMEM, EPERM};

use super::events::{Events, Fault};
use crate::{lock, refused};

/// A call's new object, or its `errno` if the object is null.
fn non_null<T>(pointer: *mut T) -> io::Result<*mut T> {
    match pointer.is_null() {
        true => Err(io::Error::last_os_error()),
        false => Ok(pointer),
    }
}

/// An object of libibverbs, and the function that destroys it. Its owner drops it before its parents.
pub(super) struct Owned<T> {
    pub(super) raw: *mut T,
    destroy: unsafe fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// Takes the result of the call that has just made the object.
    pub(super) fn new(raw: *mut T, destroy: unsafe fn(*mut T) -> c_int) -> io::Result<Self> {
        non_null(raw).map(|raw| Self { raw, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and its children have kept it alive. Work that names it fails.
        unsafe { (self.destroy)(self.raw) };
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
    /// The event channel for completions on any of `queues`.
    channel: Owned<sys::ibv_comp_channel>,
    context: Owned<sys::ibv_context>,
    queues: Mutex<Vec<*mut sys::ibv_cq>>,
    events: Mutex<Events>,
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
            let context = found
                .and_then(|device| Owned::new(sys::ibv_open_device(device), sys::ibv_close_device));
            sys::ibv_free_device_list(list);
            context?
        };
        // SAFETY: the context is open.
        let channel = unsafe { sys::ibv_create_comp_channel(context.raw) };
        let device = Self {
            name: name.to_owned(),
            channel: Owned::new(channel, sys::ibv_destroy_comp_channel)?,
            context,
            queues: Mutex::default(),
            events: Mutex::default(),
        };
        // SAFETY: the context keeps its descriptor open.
        let events = unsafe { BorrowedFd::borrow_raw((*device.context.raw).async_fd) };
        for descriptor in [device.descriptor(), events] {
            fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(device)
    }

    pub(super) fn port(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the call fills the start of the struct.
        check_errno(unsafe {
            sys::ibv_query_port(self.context.raw, number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    /// Gives `None` for an entry that is empty or cannot be read.
    pub(super) fn gid(&self, port: u8, index: u32) -> Option<ibverbs::GidEntry> {
        let mut entry = sys::ibv_gid_entry::default();
        let bytes = size_of_val(&entry);
        // SAFETY: the entry is as long as we say.
        let errno = unsafe {
            sys::_ibv_query_gid_ex(self.context.raw, port.into(), index, &mut entry, 0, bytes)
        };
        (errno == 0).then(|| entry.into())
    }

    /// Gives `None` for an entry that cannot be read.
    pub(super) fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let status = unsafe { sys::ibv_query_pkey(self.context.raw, port, index.into(), &mut key) };
        (status == 0).then_some(u16::from_be(key))
    }

    /// What the device's events have said until now. This makes a system call.
    pub(super) fn events(&self) -> MutexGuard<'_, Events> {
        let mut events = lock(&self.events);
        // SAFETY: the context is open, and `CompletionQueue::new` sets every tag.
        unsafe { events.read(self.context.raw, &self.name) };
        events
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open until we are dropped.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) }
    }

    /// A descriptor that the next completion on this device makes readable.
    pub(super) fn waker(&self) -> BorrowedFd<'_> {
        let queues = lock(&self.queues);
        let (mut queue, mut tag) = (null_mut(), null_mut());
        // SAFETY: the channel does not block, and the lock keeps its queues alive.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw, &mut queue, &mut tag) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
            if let Some(ask_for_event) = (*self.context.raw).ops.req_notify_cq {
                // If this fails, the proxy's sleep still ends within a millisecond.
                for &queue in queues.iter() {
                    ask_for_event(queue, 0);
                }
            }
        }
        self.descriptor()
    }
}

/// A domain's memory can be reached only through the domain's queue pairs.
pub(super) struct ProtectionDomain {
    pub(super) pd: Owned<sys::ibv_pd>,
    pub(super) device: Arc<Device>,
}

impl ProtectionDomain {
    pub(super) fn new(device: &Arc<Device>) -> Result<Rc<Self>, String> {
        // SAFETY: the context is open.
        let raw = unsafe { sys::ibv_alloc_pd(device.context.raw) };
        let pd = Owned::new(raw, sys::ibv_dealloc_pd);
        let pd = pd.map_err(explain(format!(
            "make a protection domain on {}",
            device.name
        )))?;
        let device = device.clone();
        Ok(Rc::new(Self { pd, device }))
    }
}

/// Registered memory, which work requests name by its own addresses.
pub(super) struct MemoryRegion {
    mr: Owned<sys::ibv_mr>,
    pub(super) address: u64,
    _domain: Rc<ProtectionDomain>,
}

impl MemoryRegion {
    /// `dma_buf` is the memory's dma-buf and the address at which that starts. GPU memory without
    /// one needs `nvidia-peermem`.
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
        let (pd, access) = (
            domain.pd.raw,
            (access | sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).0,
        );
        // SAFETY: the caller's promise.
        let raw = unsafe {
            match dma_buf {
                None => sys::ibv_reg_mr_iova2(pd, memory.cast(), bytes, address, access),
                Some((file, start)) => {
                    let (offset, file) = (address - start, file.as_raw_fd());
                    sys::ibv_reg_dmabuf_mr(pd, offset, bytes, address, file, access as c_int)
                }
            }
        };
        let name = &domain.device.name;
        let mr = Owned::new(raw, sys::ibv_dereg_mr).map_err(|error| match dma_buf {
            None => explain(format!("register {bytes} bytes with {name}"))(error),
            Some(_) => format!("{name} cannot register a dma-buf: {error}"),
        })?;
        let _domain = domain.clone();
        Ok(Self {
            mr,
            address,
            _domain,
        })
    }

    /// The scatter/gather element of the `bytes` from `offset` on, for our own work requests.
    pub(super) fn sge(&self, offset: u64, bytes: u32) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.address + offset,
            length: bytes,
            // SAFETY: the region is registered.
            lkey: unsafe { (*self.mr.raw).lkey },
        }
    }

    pub(super) fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { (*self.mr.raw).rkey }
    }
}

pub(super) struct CompletionQueue {
    pub(super) raw: *mut sys::ibv_cq,
    fault: Box<Fault>,
    device: Arc<Device>,
}

impl CompletionQueue {
    pub(super) fn new(device: &Arc<Device>, entries: usize) -> Result<Rc<Self>, String> {
        let (entries, fault) = (entries as c_int, Box::<Fault>::default());
        // SAFETY: the context and its channel are open.
        let raw = non_null(unsafe {
            sys::ibv_create_cq(
                device.context.raw,
                entries,
                std::ptr::from_ref(&*fault).cast_mut().cast(),
                device.channel.raw,
                0,
            )
        });
        let raw = raw.map_err(explain(format!(
            "make a completion queue on {}",
            device.name
        )))?;
        lock(&device.queues).push(raw);
        let device = device.clone();
        Ok(Rc::new(Self { raw, fault, device }))
    }

    /// What an event has said of the device, the queue or its queue pairs, if that ends their work.
    pub(super) fn fault(&self) -> Option<&'static str> {
        match self.device.events().has_device_failed {
            true => Some("the device has had a fatal error, of which the kernel's log says more"),
            false => self.fault.get().copied(),
        }
    }

    /// Moves the oldest completions to the start of `room`.
    pub(super) fn poll<'a>(&self, room: &'a mut [sys::ibv_wc]) -> io::Result<&'a [sys::ibv_wc]> {
        // SAFETY: the queue is alive, and `room` is as long as we say.
        let count = unsafe {
            let poll = (*self.device.context.raw).ops.poll_cq;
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
