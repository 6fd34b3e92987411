//! The CUDA driver: finding it, its errors in words, and memory that owns itself.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::memory::host::HostMemory;
use crate::{DeviceStruct, Error, idle};

/// Puts what was being tried into a driver error.
pub trait Attempt<T> {
    /// `action` completes "could not ...".
    fn to(self, action: &'static str) -> Result<T, Error>;
}

impl<T> Attempt<T> for Result<T, DriverError> {
    fn to(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| {
            let words = error.error_string().map(|words| words.to_string_lossy());
            let advice = advice(error.0, action);
            let reason = format!("{} ({:?}){advice}", words.unwrap_or_default(), error.0);
            Error::Cuda { action, reason }
        })
    }
}

/// Names the limit that has run out, if one has.
fn advice(error: sys::CUresult, action: &str) -> &'static str {
    match (error, action.contains("host memory")) {
        (sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY, false) => {
            "; free some GPU memory, or lower NCCL_BUFFSIZE or NCCL_MAX_CTAS"
        }
        (
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY | sys::CUresult::CUDA_ERROR_OPERATING_SYSTEM,
            true,
        ) => "; raise `ulimit -l` or the memory limit, or lower NCCL_BUFFSIZE",
        _ => "",
    }
}

impl Attempt<()> for sys::CUresult {
    fn to(self, action: &'static str) -> Result<(), Error> {
        self.result().to(action)
    }
}

/// Loads and starts the driver, and returns its CUDA version as 1000 x major + 10 x minor.
///
/// cudarc panics on a missing library or symbol, so this must succeed before any other call.
pub fn driver_version() -> Result<i32, Error> {
    static VERSION: OnceLock<Result<i32, Error>> = OnceLock::new();
    let start = || {
        // SAFETY: this only loads NVIDIA's library, whose initialisers are sound.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoDriver);
        }
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&mut version) }.to("read the driver's version")?;
        if version < 12000 {
            return Err(Error::OldDriver(version));
        }
        result::init().to("start the NVIDIA driver")?;
        Ok(version)
    };
    VERSION.get_or_init(start).clone()
}

/// What tells a GPU from all others, whichever of them a process may see.
pub fn uuid(device: sys::CUdevice) -> Result<[u8; 16], Error> {
    let uuid = result::device::get_uuid(device).to("identify a GPU")?;
    Ok(uuid.bytes.map(|byte| byte as u8))
}

/// Makes a context current, and puts the caller's back when dropped.
pub struct Current {
    pushed: bool,
}

impl Current {
    /// Enters `context`.
    pub fn enter(context: &CudaContext) -> Result<Self, Error> {
        let mut current = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetCurrent(&mut current) }.to("read the current context")?;
        let pushed = current != context.cu_ctx();
        if pushed {
            // SAFETY: the context is alive while borrowed.
            unsafe { sys::cuCtxPushCurrent_v2(context.cu_ctx()) }.to("enter a context")?;
        }
        Ok(Self { pushed })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this undoes our own push.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

/// Enters a context to allocate or load, which is allowed even while a graph is being captured.
pub struct SetUp {
    mode: sys::CUstreamCaptureMode,
    _current: Current,
}

impl SetUp {
    /// Enters `context`.
    pub fn enter(context: &CudaContext) -> Result<Self, Error> {
        let _current = Current::enter(context)?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.to("relax graph capture")?;
        Ok(Self { mode, _current })
    }
}

impl Drop for SetUp {
    fn drop(&mut self) {
        // SAFETY: this restores the mode that `enter` took.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.mode) };
    }
}

/// Runs `enqueue` on a stream of its own and waits for that alone. The legacy stream would also
/// wait for kernels that are themselves waiting for a peer.
fn on_own_stream(enqueue: impl FnOnce(sys::CUstream) -> sys::CUresult) -> Result<(), DriverError> {
    let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
    // SAFETY: the stream is ours until it is destroyed here.
    unsafe {
        let outcome = (enqueue(stream).result()).and_then(|()| result::stream::synchronize(stream));
        outcome.and(result::stream::destroy(stream))
    }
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

/// An event that orders streams, and keeps no time.
pub struct Event {
    context: Arc<CudaContext>,
    handle: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// One that counts as reached.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        Ok(Self {
            handle: result::event::create(flags).to("create an event")?,
            context: context.clone(),
        })
    }

    /// The driver's handle.
    pub fn handle(&self) -> sys::CUevent {
        self.handle
    }

    pub(crate) fn is_pending(&self) -> bool {
        SetUp::enter(&self.context).is_ok_and(|_set_up| {
            // SAFETY: the event is ours.
            unsafe { sys::cuEventQuery(self.handle) == sys::CUresult::CUDA_ERROR_NOT_READY }
        })
    }

    pub(crate) fn wait(&self) -> Result<(), Error> {
        let _set_up = SetUp::enter(&self.context)?;
        // SAFETY: the event is ours.
        unsafe { result::event::synchronize(self.handle) }.to("wait for a stream")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it while it is awaited.
        unsafe { sys::cuEventDestroy_v2(self.handle) };
    }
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
        let _set_up = SetUp::enter(context)?;
        let memory = Self::uninitialised(context, bytes)?;
        // SAFETY: the range is the new allocation.
        on_own_stream(|stream| unsafe { sys::cuMemsetD8Async(memory.address, 0, bytes, stream) })
            .to("clear GPU memory")?;
        Ok(memory)
    }

    /// A copy of `contents`.
    pub fn holding(context: &Arc<CudaContext>, contents: &[u8]) -> Result<Self, Error> {
        let memory = Self::uninitialised(context, contents.len())?;
        // SAFETY: the range is the new allocation.
        unsafe {
            copy(
                context,
                memory.address,
                contents.as_ptr() as u64,
                contents.len(),
            )
        }?;
        Ok(memory)
    }

    /// Overwrites its start, without waiting for kernels, which see each word's old or new value.
    pub fn write(&self, contents: &[u8]) -> Result<(), Error> {
        let bytes = contents.len().min(self.bytes);
        // SAFETY: both ranges are this long.
        unsafe { copy(&self.context, self.address, contents.as_ptr() as u64, bytes) }
    }

    /// A copy of what it holds.
    pub fn read<T: DeviceStruct + Default>(&self) -> Result<Vec<T>, Error> {
        let mut values = vec![T::default(); self.bytes / size_of::<T>()];
        let (to, bytes) = (values.as_mut_ptr() as u64, size_of_val(&values[..]));
        // SAFETY: both ranges are that long, and any bytes make a struct of integers.
        unsafe { copy(&self.context, to, self.address, bytes) }?;
        Ok(values)
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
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

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: the allocation is ours, and by then no call is left to use it.
        free_when_idle(&self.context, move || {
            _ = unsafe { sys::cuMemFree_v2(address) }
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

/// A stretch of host memory that is pinned and mapped for one GPU.
pub(crate) struct PinnedRange {
    context: Arc<CudaContext>,
    start: u64,
    /// Where kernels see it.
    pub(crate) address: u64,
    memory: Arc<HostMemory>,
}

impl PinnedRange {
    /// `range` must be whole pages of `memory` that no other registration covers.
    pub(crate) fn new(
        context: &Arc<CudaContext>,
        memory: &Arc<HostMemory>,
        range: Range<u64>,
    ) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let (start, bytes) = (memory.address + range.start, range.end - range.start);
        memory.prefer_huge_pages(&range);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the mapping outlives the registration, which holds it.
        unsafe { sys::cuMemHostRegister_v2(start as *mut _, bytes as usize, flags) }
            .to("pin shared host memory")?;
        let mut registration = Self {
            context: context.clone(),
            start,
            address: 0,
            memory: memory.clone(),
        };
        // SAFETY: the range has just been registered, and the output is a field of a local.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut registration.address, start as *mut _, 0) }
            .to("map shared host memory for the GPU")?;
        Ok(registration)
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        let (start, memory) = (self.start, self.memory.clone());
        free_when_idle(&self.context, move || {
            // SAFETY: the registration is ours, and by then no call is left to use it.
            unsafe { sys::cuMemHostUnregister(start as *mut _) };
            drop(memory);
        });
    }
}

#[cfg(test)]
mod tests {
    use sys::CUresult::{CUDA_ERROR_OPERATING_SYSTEM, CUDA_ERROR_OUT_OF_MEMORY};

    use super::*;

    #[test]
    fn pinning_that_fails_names_locked_memory_and_gpu_memory_does_not() {
        for error in [CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_OPERATING_SYSTEM] {
            assert!(advice(error, "pin shared host memory").contains("`ulimit -l`"));
            assert!(!advice(error, "allocate GPU memory").contains("ulimit"));
        }
    }
}
