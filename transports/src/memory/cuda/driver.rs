//! The CUDA driver: loading it, its errors in words, contexts, streams and events.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::Error;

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
            let action = action.into();
            Error::System { action, reason }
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

/// A GPU's identity, which does not depend on the GPUs that a process may see.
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

/// A stream for one piece of work. It is not ordered with the program's streams, and dropping it
/// waits for nothing.
pub struct SideStream(sys::CUstream);

impl SideStream {
    /// A stream of the current context.
    pub fn new() -> Result<Self, DriverError> {
        result::stream::create(result::stream::StreamKind::NonBlocking).map(Self)
    }

    /// The driver's handle.
    pub fn handle(&self) -> sys::CUstream {
        self.0
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver keeps it until its work has ended.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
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
    /// An event that counts as reached.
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

    /// Whether the work that it was recorded behind has yet to end.
    pub fn is_pending(&self) -> bool {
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
