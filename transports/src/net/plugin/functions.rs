//! A network plugin's functions, with the same arguments in every version of the ABI.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Mutex;

use super::abi::Function::{self, *};
use super::abi::{
    GPU_MEMORY, Handle, LATER_MAX_REQUESTS, MAX_REQUESTS, Object, Properties, Status, VERSIONS,
};
use super::library::{LoadError, Table, call, text};
use super::logger::logger;
use crate::lock;

const NULL: Object = null_mut();
/// The configuration of a communicator is one number, which leaves the traffic class to the plugin.
const NO_TRAFFIC_CLASS: c_int = -1;
/// Receives match sends by their order alone.
const TAG: c_int = 0;
/// How many buffers a receive has.
const ONE: c_int = 1;

/// A started plugin, as one rank calls it. The thread's current GPU must be the rank's.
pub(super) struct Plugin {
    pub name: String,
    table: Table,
    /// From version 11, what the plugin keeps for this communicator.
    context: Object,
}

// SAFETY: NCCL also calls a plugin from several threads, each with connections of its own.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

#[derive(Clone)]
pub(super) struct Device {
    pub index: c_int,
    pub name: String,
    pub pci_path: PathBuf,
    pub memories: c_int,
    pub megabits: c_int,
    pub needs_nccl_kernels: bool,
}

/// Registered addresses, and their registration.
pub(super) type Buffer = (Range<u64>, Object);

/// Stands for NCCL's profiler, whose arguments it ignores.
extern "C" fn no_profiler() -> Status {
    0
}

/// A pointer that the plugin leaves null means "try later".
fn unless_null(
    make: impl FnOnce(&mut Object) -> Result<(), String>,
) -> Result<Option<Object>, String> {
    let mut object = NULL;
    make(&mut object).map(|()| (!object.is_null()).then_some(object))
}

impl Plugin {
    /// All ranks of a communicator give the same `id`.
    pub fn load(name: &str, id: u64) -> Result<Self, LoadError> {
        /// Before version 11 a plugin is started once in a process, and cannot be stopped.
        static STARTS: Mutex<BTreeMap<usize, Result<(), String>>> = Mutex::new(BTreeMap::new());

        let (table, mut context) = (Table::load("Net", name, VERSIONS)?, NULL);
        let (profiler, config) = (no_profiler as extern "C" fn() -> _, &mut {
            NO_TRAFFIC_CLASS
        });
        // SAFETY: these are each version's arguments, and the callbacks are never gone.
        let mut start = || unsafe {
            match table.version {
                ..=9 => call!(table, init; logger()),
                10 => call!(table, init; logger(), profiler),
                _ => call!(table, init; &mut context, id, &raw mut *config, logger(), profiler),
            }
        };
        let mut starts = lock(&STARTS);
        let outcome = match table.version {
            ..=10 => starts.entry(table.address).or_insert_with(start).clone(),
            _ => start(),
        };
        outcome.map_err(LoadError::Unusable)?;
        Ok(Self {
            name: table.name(),
            table,
            context,
        })
    }

    pub fn max_requests(&self) -> usize {
        match self.table.version {
            6 => MAX_REQUESTS,
            _ => LATER_MAX_REQUESTS,
        }
    }

    pub fn devices(&self) -> Result<Vec<Device>, String> {
        let mut count: c_int = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.table, devices; &mut count) }?;
        let device = |index| match self.table.version {
            ..=7 => self.device::<0>(index),
            8 => self.device::<1>(index),
            _ => self.device::<2>(index),
        };
        (0..count).map(device).collect()
    }

    fn device<const SWITCHES: usize>(&self, index: c_int) -> Result<Device, String> {
        // SAFETY: zeros are valid numbers and pointers, the index is that of a device, and the
        // plugin leaves null or C strings behind.
        unsafe {
            let mut found: Properties<SWITCHES> = std::mem::zeroed();
            call!(self.table, getProperties; index, &mut found)?;
            Ok(Device {
                index,
                name: text(found.name),
                pci_path: text(found.pci_path).into(),
                memories: found.memories,
                megabits: found.megabits,
                needs_nccl_kernels: found.offload != 0,
            })
        }
    }

    pub fn listen(&self, device: c_int, handle: &mut Handle) -> Result<Object, String> {
        let (table, mut listener) = (self.table, NULL);
        // SAFETY: these are each version's arguments.
        unsafe {
            match table.version {
                ..=10 => call!(table, listen; device, handle, &mut listener),
                _ => call!(table, listen; self.context, device, handle, &mut listener),
            }
        }?;
        Ok(listener)
    }

    /// # Safety
    ///
    /// The handle must be one of this plugin's, at the same address for each try.
    pub unsafe fn connect(
        &self,
        device: c_int,
        handle: &mut Handle,
    ) -> Result<Option<Object>, String> {
        // A pointer to null asks for no offload.
        let (table, config, offload) = (self.table, &mut { NO_TRAFFIC_CLASS }, &mut { NULL });
        // SAFETY: the caller's promise, and these are each version's arguments.
        unless_null(|made| unsafe {
            match table.version {
                6 => call!(table, connect; device, handle, made),
                7..=9 => call!(table, connect; device, handle, made, offload),
                10 => call!(table, connect; device, config, handle, made, offload),
                _ => call!(table, connect; self.context, device, handle, made, offload),
            }
        })
    }

    /// # Safety
    ///
    /// The listener must be open.
    pub unsafe fn accept(&self, listener: Object) -> Result<Option<Object>, String> {
        // SAFETY: the caller's promise, and these are each version's arguments.
        unless_null(|made| unsafe {
            match self.table.version {
                6 => call!(self.table, accept; listener, made),
                _ => call!(self.table, accept; listener, made, &mut { NULL }),
            }
        })
    }

    /// # Safety
    ///
    /// The connection must be open, and the memory of this `kind` must outlive the registration.
    pub unsafe fn register(
        &self,
        connection: Object,
        (memory, kind): (&Range<u64>, c_int),
        dma_buf: Option<BorrowedFd>,
    ) -> Result<Object, String> {
        let (table, start, mut made) = (self.table, memory.start as Object, NULL);
        let (bytes, file) = (memory.end - memory.start, dma_buf.map(|it| it.as_raw_fd()));
        // SAFETY: the caller's promises, and these are each version's arguments.
        unsafe {
            match (file, table.version, c_int::try_from(bytes)) {
                (Some(file), ..) => {
                    call!(table, regMrDmaBuf; connection, start, bytes, GPU_MEMORY, 0u64, file, &mut made)
                }
                (_, 8.., _) => call!(table, regMr; connection, start, bytes, kind, &mut made),
                (.., Ok(bytes)) => call!(table, regMr; connection, start, bytes, kind, &mut made),
                _ => Err("a link is too long for the plugin; lower NCCL_BUFFSIZE".into()),
            }
        }?;
        Ok(made)
    }

    /// # Safety
    ///
    /// The registration must be the open connection's, and this its last use.
    pub unsafe fn deregister(&self, connection: Object, registration: Object) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.table, deregMr; connection, registration) };
    }

    /// # Safety
    ///
    /// The buffer must be the open connection's, and stay as it is until the request has finished.
    pub unsafe fn send(
        &self,
        connection: Object,
        (range, registration): Buffer,
    ) -> Result<Option<Object>, String> {
        let (table, start, bytes) = (self.table, range.start as Object, range.end - range.start);
        // SAFETY: the caller's promise, and these are each version's arguments.
        unless_null(|made| unsafe {
            match table.version {
                ..=8 => {
                    call!(table, isend; connection, start, bytes as c_int, TAG, registration, made)
                }
                9 => call!(table, isend; connection, start, bytes, TAG, registration, made),
                _ => call!(table, isend; connection, start, bytes, TAG, registration, NULL, made),
            }
        })
    }

    /// # Safety
    ///
    /// The buffer must be the open connection's, and be left alone until the request has finished.
    pub unsafe fn receive(
        &self,
        connection: Object,
        (range, mut registration): Buffer,
    ) -> Result<Option<Object>, String> {
        let (table, mut bytes) = (self.table, range.end - range.start);
        let (start, tag, key) = (
            &mut (range.start as Object),
            &mut { TAG },
            &mut registration,
        );
        // SAFETY: the caller's promise, and these are each version's arguments.
        unless_null(|made| unsafe {
            match table.version {
                ..=8 => {
                    call!(table, irecv; connection, ONE, start, &mut (bytes as c_int), tag, key, made)
                }
                9 => call!(table, irecv; connection, ONE, start, &mut bytes, tag, key, made),
                _ => {
                    call!(table, irecv; connection, ONE, start, &mut bytes, tag, key, &mut { NULL }, made)
                }
            }
        })
    }

    /// Makes the GPU see all that has been received. Gives no request if it does already.
    ///
    /// # Safety
    ///
    /// The buffer must be that of the open connection's latest finished receive into GPU memory.
    pub unsafe fn flush(
        &self,
        connection: Object,
        (range, mut key): Buffer,
    ) -> Result<Option<Object>, String> {
        let (mut start, mut bytes) = (range.start as Object, (range.end - range.start) as c_int);
        // SAFETY: the caller's promise.
        unless_null(|made| unsafe {
            call!(self.table, iflush; connection, ONE, &mut start, &mut bytes, &mut key, made)
        })
    }

    /// The length that the plugin reports, once the request has finished.
    ///
    /// # Safety
    ///
    /// The request must not have finished before.
    pub unsafe fn test(&self, request: Object) -> Result<Option<c_int>, String> {
        // NCCL has room for the lengths of a whole group of receives.
        let (mut is_done, mut lengths): (c_int, [c_int; 8]) = (0, [0; 8]);
        // SAFETY: the caller's promise, and the pointers are to locals.
        unsafe { call!(self.table, test; request, &mut is_done, &mut lengths) }?;
        Ok((is_done != 0).then_some(lengths[0]))
    }

    /// # Safety
    ///
    /// `close` must be the function that ends the object, and this its last use.
    pub unsafe fn close(&self, close: Function, object: Object) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self.table, close; object) };
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        if self.table.version >= 11 {
            // SAFETY: the context is ours, and each listener and connection holds the plugin.
            unsafe { self.close(finalize, self.context) };
        }
    }
}
