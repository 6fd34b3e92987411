//! Keeps one rank's calls in order when they come on different streams. They share its links.
//!
//! While its caller keeps a stream alive, nothing is done until another stream comes. A stream that
//! is *released* leaves an event behind, and is never touched again.

use std::sync::LazyLock;

use cudarc::driver::{CudaContext, result, sys};
use oxccl_transports::Error;
use oxccl_transports::cuda::{Attempt, Current, SetUp};

/// The capture that a stream is part of.
///
/// # Safety
///
/// The stream must be alive, and its context current.
pub(super) unsafe fn capture_of(stream: sys::CUstream) -> Result<Option<u64>, Error> {
    type Info = unsafe extern "C" fn(
        sys::CUstream,
        *mut sys::CUstreamCaptureStatus,
        *mut u64,
    ) -> sys::CUresult;
    // cudarc binds only the newest version of this call, which older drivers lack.
    static INFO: LazyLock<Option<Info>> = LazyLock::new(|| {
        // SAFETY: that is the symbol's signature in every driver since CUDA 10.1.
        let symbol = unsafe { sys::culib().get::<Info>(b"cuStreamGetCaptureInfo") };
        symbol.ok().map(|info| *info)
    });

    let (mut status, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the caller vouches for the stream, and the outputs are locals.
    unsafe { sys::cuStreamIsCapturing(stream, &mut status) }
        .to("ask whether a stream is captured")?;
    if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Ok(None);
    }
    // SAFETY: as above.
    INFO.map(|info| unsafe { info(stream, &mut status, &mut id) })
        .unwrap_or(sys::CUresult::CUDA_ERROR_NOT_FOUND)
        .to("identify a graph capture")?;
    Ok(Some(id))
}

/// Where the latest call of one kind, captured or not, was made.
#[derive(Clone, Copy)]
struct Place {
    stream: sys::CUstream,
    capture: Option<u64>,
    /// Once the stream is released: its [`Self::identity`].
    released: Option<u64>,
}

impl Place {
    /// A new stream can get the handle of a destroyed one, but not its id. The driver refuses to
    /// tell the id during a capture, which no stream can leave anyway.
    ///
    /// # Safety
    ///
    /// The stream must be alive.
    unsafe fn identity(self, context: &CudaContext) -> Result<u64, Error> {
        let mut id = self.stream as u64;
        if self.capture.is_none() {
            let _set_up = SetUp::enter(context)?;
            // SAFETY: the caller vouches for the stream, and the output is a local.
            unsafe { sys::cuStreamGetId(self.stream, &mut id) }.to("identify a stream")?;
        }
        Ok(id)
    }
}

/// The latest call of one kind. Its methods need the context to be current.
#[derive(Default)]
struct Trail {
    latest: Option<Place>,
    /// Null until it is needed.
    event: sys::CUevent,
}

impl Trail {
    /// Makes the event stand for the latest call. A stream that has since entered or left a capture
    /// cannot tell of that call, and is forgotten.
    fn release(&mut self, context: &CudaContext) -> Result<(), Error> {
        let Some(place) = self.latest.take_if(|place| place.released.is_none()) else {
            return Ok(());
        };
        // SAFETY: a stream is alive until it is released, and the event is ours.
        unsafe {
            if capture_of(place.stream)? != place.capture {
                return Ok(());
            }
            if self.event.is_null() {
                let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
                self.event = result::event::create(flags).to("create an event")?;
            }
            result::event::record(self.event, place.stream).to("record an event")?;
            let released = Some(place.identity(context)?);
            self.latest = Some(Place { released, ..place });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `next`'s stream must be alive until it is released.
    unsafe fn follow(&mut self, context: &CudaContext, next: Place) -> Result<(), Error> {
        if let Some(before) = self.latest.filter(|before| before.capture == next.capture) {
            let is_elsewhere = match before.released {
                None => before.stream != next.stream,
                // SAFETY: the caller's promise.
                Some(identity) => identity != unsafe { next.identity(context) }?,
            };
            if is_elsewhere {
                self.release(context)?;
                if self.latest.is_some() {
                    // SAFETY: the caller vouches for the stream, and the event is recorded.
                    unsafe { sys::cuStreamWaitEvent(next.stream, self.event, 0) }
                        .to("order two streams")?;
                }
            }
        }
        self.latest = Some(next);
        Ok(())
    }
}

impl Drop for Trail {
    fn drop(&mut self) {
        if !self.event.is_null() {
            // SAFETY: the event is ours, and the driver keeps it while it is awaited.
            unsafe { sys::cuEventDestroy_v2(self.event) };
        }
    }
}

/// One rank's latest calls. It must be dropped before its context.
#[derive(Default)]
pub(super) struct StreamOrder {
    run: Trail,
    captured: Trail,
    /// Whether graphs may hold its calls, whose runs it cannot see.
    pub(super) has_graphs: bool,
}

// SAFETY: the driver lets any thread use a stream or an event.
unsafe impl Send for StreamOrder {}

impl StreamOrder {
    /// Makes `stream` wait for the call before. A graph can only wait for calls in the same graph.
    ///
    /// # Safety
    ///
    /// `stream` must be alive until the next [`Self::release`] or [`Self::finish`].
    pub(super) unsafe fn follow(
        &mut self,
        context: &CudaContext,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        let _current = Current::enter(context)?;
        // SAFETY: the caller's promise.
        let capture = unsafe { capture_of(stream) }?;
        self.has_graphs |= capture.is_some();
        let trail = match capture {
            Some(_) => &mut self.captured,
            None => &mut self.run,
        };
        let next = Place {
            stream,
            capture,
            released: None,
        };
        // SAFETY: the caller's promise.
        unsafe { trail.follow(context, next) }
    }

    /// Lets the caller destroy its streams.
    pub(super) fn release(&mut self, context: &CudaContext) -> Result<(), Error> {
        let _current = Current::enter(context)?;
        let (run, captured) = (self.run.release(context), self.captured.release(context));
        run.and(captured)
    }

    /// Whether a call has yet to end, as far as one can ask.
    pub(super) fn is_busy(&self, context: &CudaContext) -> bool {
        let (Some(place), Ok(_set_up)) = (self.run.latest, SetUp::enter(context)) else {
            return false;
        };
        // SAFETY: a stream is alive until it is released, and then the event is recorded.
        let state = unsafe {
            match place.released {
                Some(_) => sys::cuEventQuery(self.run.event),
                None if matches!(capture_of(place.stream), Ok(None)) => {
                    sys::cuStreamQuery(place.stream)
                }
                None => return false,
            }
        };
        state == sys::CUresult::CUDA_ERROR_NOT_READY
    }

    /// Waits for all calls that were not captured, and forgets their streams.
    pub(super) fn finish(&mut self, context: &CudaContext) -> Result<(), Error> {
        let _set_up = SetUp::enter(context)?;
        self.captured.latest = None;
        let Some(place) = self.run.latest.take() else {
            return Ok(());
        };
        // SAFETY: as in `is_busy`.
        unsafe {
            match place.released {
                Some(_) => result::event::synchronize(self.run.event),
                None => result::stream::synchronize(place.stream),
            }
        }
        .to("wait for a stream")
    }
}
