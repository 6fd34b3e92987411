//! The only memory that a plugin sees: one slot for each request of a connection.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::abi::{GPU_MEMORY, HOST_MEMORY, MAX_REQUESTS};
use crate::Error;
use crate::memory::cuda::{Attempt, DeviceMemory, PinnedRange, SetUp};
use crate::memory::host::HostMemory;

/// The longest message.
pub(super) const SLOT_BYTES: usize = 256 << 10;
/// All slots together fill one page of a GPU, which is what plugins can register.
pub(super) const ALL_BYTES: usize = MAX_REQUESTS * SLOT_BYTES;

/// Messages are written and read in host memory. For a plugin that cannot reach that, each slot has
/// a mirror on the GPU.
pub(super) struct Slots {
    host: Arc<HostMemory>,
    mirror: Option<Mirror>,
}

struct Mirror {
    memory: DeviceMemory,
    /// The `CUstream` of the copies.
    stream: usize,
    _pinned: PinnedRange,
}

impl Slots {
    pub fn new(mirrored_on: Option<&Arc<CudaContext>>) -> Result<Self, Error> {
        let host = Arc::new(HostMemory::zeroed(ALL_BYTES)?);
        host.keep_from_children()?;
        let mirror = mirrored_on.map(|context| Mirror::new(context, &host));
        let mirror = mirror.transpose()?;
        Ok(Self { host, mirror })
    }

    /// The kind of memory that the plugin sees.
    pub fn kind(&self) -> c_int {
        self.mirror.as_ref().map_or(HOST_MEMORY, |_| GPU_MEMORY)
    }

    /// Where the plugin sees the slot of the message with this `number`.
    pub fn for_plugin(&self, number: usize) -> *mut u8 {
        let start = (self.mirror.as_ref()).map_or(self.host.address, |it| it.memory.address());
        slot(start, number)
    }

    pub fn for_host(&self, number: usize) -> *mut u8 {
        slot(self.host.address, number)
    }

    /// Copies `bytes` between a slot's host memory and its mirror, if it has one.
    ///
    /// # Safety
    ///
    /// Both must be views of one slot that holds so many bytes, and that the plugin is not using.
    pub unsafe fn update(&self, to: *mut u8, from: *mut u8, bytes: usize) -> Result<(), Error> {
        let Some(mirror) = self.mirror.as_ref().filter(|_| bytes > 0) else {
            return Ok(());
        };
        let _set_up = SetUp::enter(&mirror.memory.context)?;
        let (action, stream) = ("copy a message for the plugin", mirror.stream as _);
        // SAFETY: the caller vouches for the ranges, and the copy ends before we return.
        unsafe {
            sys::cuMemcpyAsync(to as u64, from as u64, bytes, stream).to(action)?;
            sys::cuStreamSynchronize(stream).to(action)
        }
    }
}

fn slot(start: u64, number: usize) -> *mut u8 {
    (start as usize + number % MAX_REQUESTS * SLOT_BYTES) as *mut u8
}

impl Mirror {
    fn new(context: &Arc<CudaContext>, host: &Arc<HostMemory>) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let memory = DeviceMemory::uninitialised(context, ALL_BYTES)?;
        let _pinned = PinnedRange::new(context, host, 0..ALL_BYTES as u64)?;
        // The highest priority keeps copies out of the queue of a kernel that waits for them.
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer is to a local, and the driver clamps the priority.
        unsafe { sys::cuStreamCreateWithPriority(&mut stream, flags as u32, -100) }
            .to("make a stream")?;
        Ok(Self {
            memory,
            stream: stream as usize,
            _pinned,
        })
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        if let Ok(_set_up) = SetUp::enter(&self.memory.context) {
            // SAFETY: the stream is ours, and idle.
            unsafe { sys::cuStreamDestroy_v2(self.stream as _) };
        }
    }
}
