//! GPU memory and pinned host memory, which are freed once no kernel can be using them.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, result, sys};

use super::driver::{Attempt, Event, SetUp, SideStream};
use super::idle;
use crate::Error;
use crate::link::DeviceStruct;
use crate::memory::host::HostMemory;

/// Runs `enqueue` on a stream of its own and waits for that alone. The legacy stream would also
/// wait for kernels that are themselves waiting for a peer.
fn on_own_stream(enqueue: impl FnOnce(sys::CUstream) -> sys::CUresult) -> Result<(), DriverError> {
    let stream = SideStream::new()?;
    enqueue(stream.handle()).result()?;
    // SAFETY: the stream is alive.
    unsafe { result::stream::synchronize(stream.handle()) }
}

/// Makes a driver call that frees or unmaps something, once that cannot deadlock.
pub(crate) fn free_when_idle(context: &Arc<CudaContext>, free: impl FnOnce() + Send + 'static) {
    let context = context.clone();
    idle::when_idle(move || {
        if let Ok(_set_up) = SetUp::enter(&context) {
            free();
        }
    });
}

/// GPU memory from `cuMemAlloc`. Unlike memory from a pool, peer access covers it.
pub struct DeviceMemory {
    pub(crate) context: Arc<CudaContext>,
    address: u64,
    bytes: usize,
}

impl DeviceMemory {
    /// Memory that a kernel will fill.
    pub fn uninitialised(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        // SAFETY: only the address is handed out, and reading through it is unsafe in itself.
        let address = unsafe { result::malloc_sync(bytes) }.to("allocate GPU memory")?;
        Ok(Self {
            context: context.clone(),
            address,
            bytes,
        })
    }

    /// Memory full of zeros.
    pub fn zeroed(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let memory = Self::uninitialised(context, bytes)?;
        // SAFETY: the range is the new allocation.
        unsafe { clear(context, memory.address, bytes) }?;
        Ok(memory)
    }

    /// A copy of `contents`.
    pub fn holding(context: &Arc<CudaContext>, contents: &[u8]) -> Result<Self, Error> {
        let memory = Self::uninitialised(context, contents.len())?;
        memory.write(contents)?;
        Ok(memory)
    }

    /// Overwrites the memory's start, without waiting for kernels, which see each word's old or new value.
    pub fn write(&self, contents: &[u8]) -> Result<(), Error> {
        let bytes = contents.len().min(self.bytes);
        // SAFETY: both ranges are this long.
        unsafe { copy(&self.context, self.address, contents.as_ptr() as u64, bytes) }
    }

    /// A copy of the memory's contents.
    pub fn read<T: DeviceStruct + Default>(&self) -> Result<Vec<T>, Error> {
        let mut values = vec![T::default(); self.bytes / size_of::<T>()];
        let (to, bytes) = (values.as_mut_ptr() as u64, size_of_val(&values[..]));
        // SAFETY: both ranges are that long, and any bytes make a struct of integers.
        unsafe { copy(&self.context, to, self.address, bytes) }?;
        Ok(values)
    }

    /// The memory's start.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The memory's length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Fills GPU memory with zeros, and waits for that alone.
///
/// # Safety
///
/// The range must be valid, and no kernel may be using it.
pub(crate) unsafe fn clear(context: &CudaContext, start: u64, bytes: usize) -> Result<(), Error> {
    let _set_up = SetUp::enter(context)?;
    // SAFETY: the caller vouches for the range.
    on_own_stream(|stream| unsafe { sys::cuMemsetD8Async(start, 0, bytes, stream) })
        .to("clear GPU memory")
}

/// Copies between host and GPU memory, and waits for the copy alone.
///
/// # Safety
///
/// Both ranges must be valid, and no kernel may be using the destination.
pub(crate) unsafe fn copy(
    context: &CudaContext,
    to: u64,
    from: u64,
    bytes: usize,
) -> Result<(), Error> {
    let _set_up = SetUp::enter(context)?;
    // SAFETY: the caller vouches for the ranges, and the copy ends before we return.
    on_own_stream(|stream| unsafe { sys::cuMemcpyAsync(to, from, bytes, stream) })
        .to("copy to or from the GPU")
}

/// Begins a copy to the GPU, and gives the event of its end. Its stream may share a hardware queue with
/// work that waits for the caller.
///
/// # Safety
///
/// The destination must be valid until then, and no kernel may be using it.
pub(crate) unsafe fn begin_upload(
    context: &Arc<CudaContext>,
    to: u64,
    words: &[u64],
) -> Result<Event, Error> {
    const ACTION: &str = "copy to the GPU";
    let (_set_up, event) = (SetUp::enter(context)?, Event::new(context)?);
    let stream = SideStream::new().to(ACTION)?;
    // SAFETY: the caller vouches for the destination, the driver reads pageable memory before it
    // returns, and the stream is ours.
    unsafe {
        result::memcpy_htod_async(to, words, stream.handle()).to(ACTION)?;
        result::event::record(event.handle(), stream.handle()).to(ACTION)?;
    }
    Ok(event)
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let address = self.address;
        free_when_idle(&self.context, move || {
            // SAFETY: the allocation is ours, and by then no call is left to use it.
            unsafe { sys::cuMemFree_v2(address) };
        });
    }
}

/// Zeroed host memory that every GPU sees at the same address.
pub(crate) struct PinnedMemory {
    context: Arc<CudaContext>,
    pub(crate) address: u64,
}

impl PinnedMemory {
    pub(crate) fn zeroed(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the memory is cleared at once, over the length just allocated.
        let start = unsafe {
            let start = result::malloc_host(bytes, flags).to("allocate pinned host memory")?;
            start.cast::<u8>().write_bytes(0, bytes);
            start
        };
        Ok(Self {
            context: context.clone(),
            address: start as u64,
        })
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let address = self.address;
        free_when_idle(&self.context, move || {
            // SAFETY: the allocation is ours, and by then no call is left to use it.
            unsafe { sys::cuMemFreeHost(address as *mut _) };
        });
    }
}

/// A range of host memory that is pinned and mapped for one GPU.
pub(crate) struct PinnedRange {
    context: Arc<CudaContext>,
    start: u64,
    /// Where kernels see the range.
    pub(crate) address: u64,
    memory: Arc<HostMemory>,
}

impl PinnedRange {
    /// `range` must be whole pages of `memory` that no other pinned range covers.
    pub(crate) fn new(
        context: &Arc<CudaContext>,
        memory: &Arc<HostMemory>,
        range: Range<u64>,
    ) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let (start, bytes) = (memory.address + range.start, range.end - range.start);
        memory.prefer_huge_pages(&range);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the mapping outlives the pinned range, which holds it.
        unsafe { sys::cuMemHostRegister_v2(start as *mut _, bytes as usize, flags) }
            .to("pin shared host memory")?;
        let mut pinned = Self {
            context: context.clone(),
            start,
            address: 0,
            memory: memory.clone(),
        };
        // SAFETY: the range has just been pinned, and the output is a field of a local.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut pinned.address, start as *mut _, 0) }
            .to("map shared host memory for the GPU")?;
        Ok(pinned)
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        let (start, memory) = (self.start, self.memory.clone());
        free_when_idle(&self.context, move || {
            // SAFETY: the pinned range is ours, and by then no call is left to use it.
            unsafe { sys::cuMemHostUnregister(start as *mut _) };
            drop(memory);
        });
    }
}
