//! Keeps one rank's calls in order when they come on different streams. They share its links.

use std::time::{Duration, Instant};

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

    /// Waits for the calls so far, as a kernel's load is about to, but outside the driver: there it
    /// could keep other threads from making the very calls that they wait for.
    pub(super) fn drain(&self, context: &CudaContext, rank: usize) -> Result<(), Error> {
        const PAUSE: Duration = Duration::from_micros(100);
        let Some(stream) = self.last_run else {
            return Ok(());
        };
        let _set_up = SetUp::enter(context)?;
        let mut warn_at = Some(Instant::now() + Duration::from_secs(10));
        // SAFETY: `follow`'s caller keeps the stream alive.
        while unsafe {
            capture_of(stream)?.is_none()
                && sys::cuStreamQuery(stream) == sys::CUresult::CUDA_ERROR_NOT_READY
        } {
            if warn_at.take_if(|at| Instant::now() > *at).is_some() {
                log::warn!(
                    target: "oxccl::init",
                    "rank {rank} must load a kernel, and waits for its earlier calls to end. A thread \
                     that drives several ranks must make each call on all of them before the next, \
                     or prepare the calls first"
                );
            }
            std::thread::sleep(PAUSE);
        }
        Ok(())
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
