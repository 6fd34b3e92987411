//! Keeps one rank's calls in order when they come on different streams. They share its links.

use cudarc::driver::{CudaContext, result, sys};
use oxccl_transports::Error;
use oxccl_transports::cuda::{Attempt, Current, SetUp};

/// The streams of the latest call, and of the latest one that was not captured into a graph.
#[derive(Default)]
pub(super) struct StreamOrder {
    last: Option<sys::CUstream>,
    last_run: Option<sys::CUstream>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for StreamOrder {}

/// The capture that a stream is part of.
unsafe fn capture_of(stream: sys::CUstream) -> Result<Option<u64>, Error> {
    let (mut status, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the caller vouches for the stream, and the outputs are locals.
    unsafe { sys::cuStreamIsCapturing(stream, &mut status) }
        .to("ask whether a stream is captured")?;
    if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Ok(None);
    }
    // cudarc binds only the newest version of this call, which older drivers lack.
    type Info = unsafe extern "C" fn(
        sys::CUstream,
        *mut sys::CUstreamCaptureStatus,
        *mut u64,
    ) -> sys::CUresult;
    // SAFETY: that is the symbol's signature in every driver since CUDA 10.1.
    let outcome = unsafe {
        sys::culib()
            .get::<Info>(b"cuStreamGetCaptureInfo")
            .map(|info| info(stream, &mut status, &mut id))
    };
    outcome
        .unwrap_or(sys::CUresult::CUDA_ERROR_NOT_FOUND)
        .to("identify a graph capture")?;
    Ok(Some(id))
}

impl StreamOrder {
    /// Makes `stream` wait for the call before. A graph can only wait for calls in the same graph.
    ///
    /// # Safety
    ///
    /// `stream`, and those given since the last [`Self::finish`], must be alive.
    pub(super) unsafe fn follow(
        &mut self,
        context: &CudaContext,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        if self.last == Some(stream) && self.last_run == Some(stream) {
            return Ok(());
        }
        let _current = Current::enter(context)?;
        // SAFETY: the caller vouches for the streams. The driver keeps the event while it is awaited.
        unsafe {
            let capture = capture_of(stream)?;
            let before = if capture.is_some() {
                self.last
            } else {
                self.last_run
            };
            if let Some(before) = before
                && before != stream
                && capture_of(before)? == capture
            {
                let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
                    .to("create an event")?;
                let outcome = (result::event::record(event, before))
                    .and_then(|()| sys::cuStreamWaitEvent(stream, event, 0).result());
                outcome
                    .and(result::event::destroy(event))
                    .to("order two streams")?;
            }
            self.last = Some(stream);
            self.last_run = if capture.is_some() {
                self.last_run
            } else {
                self.last
            };
        }
        Ok(())
    }

    /// Whether a call has yet to end, as far as one can ask.
    pub(super) fn is_busy(&self, context: &CudaContext) -> Result<bool, Error> {
        let Some(stream) = self.last_run else {
            return Ok(false);
        };
        let _set_up = SetUp::enter(context)?;
        // SAFETY: `follow`'s caller keeps the stream alive.
        Ok(unsafe {
            capture_of(stream)?.is_none()
                && sys::cuStreamQuery(stream) == sys::CUresult::CUDA_ERROR_NOT_READY
        })
    }

    /// Waits for all calls that were not captured, and forgets their streams.
    pub(super) fn finish(&mut self, context: &CudaContext) -> Result<(), Error> {
        let _current = Current::enter(context)?;
        match std::mem::take(self).last_run {
            // SAFETY: `follow`'s caller keeps the stream alive until now.
            Some(stream) => unsafe { result::stream::synchronize(stream) }.to("wait for a stream"),
            None => Ok(()),
        }
    }
}
