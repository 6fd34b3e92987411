//! Waits briefly, on the program's own thread, for all the work of a context to end.
//!
//! The driver's only way to ask, `cuCtxRecordEvent`, ends every open graph capture with an error, and
//! nothing tells when a capture has closed. So it is asked only until the program first captures.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUcontext, CUevent, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use oxccl_transports::cuda::{Event, SetUp, capture_of};
use oxccl_transports::lock;

use crate::timeouts::{DRAIN_WAIT, IDLE_POLL};

type Record = unsafe extern "C" fn(CUcontext, CUevent) -> CUresult;

struct Attempts {
    /// How many captures this file has made, or none once the driver can no longer be asked.
    own_captures: Option<u64>,
    /// When a context last failed to drain, and how long to leave all alone after that.
    undrained: Option<(Instant, Duration)>,
}

static ATTEMPTS: Mutex<Attempts> = Mutex::new(Attempts {
    own_captures: Some(0),
    undrained: None,
});

/// Whether [`drains`] could say yes now. It is cheap.
pub(super) fn is_worth_trying() -> bool {
    ATTEMPTS.try_lock().is_ok_and(|attempts| {
        let is_paused = |(at, pause): (Instant, Duration)| at.elapsed() < pause;
        attempts.own_captures.is_some() && !attempts.undrained.is_some_and(is_paused)
    })
}

/// Whether all work in `context` is known to have ended. If not, it may be waiting for this thread, so
/// later attempts back off.
pub(super) fn drains(context: &Arc<CudaContext>) -> bool {
    let mut attempts = lock(&ATTEMPTS);
    let (Ok(_set_up), Ok(event)) = (SetUp::enter(context), Event::new(context)) else {
        return false;
    };
    // SAFETY: this is the function's type in all drivers that have it.
    let record = unsafe { sys::culib().get::<Record>("cuCtxRecordEvent") };
    // Captures are numbered in order, so a gap is one of the program's.
    let is_next = |own: &u64| record.is_ok() && next_capture_id() == Ok(Some(*own));
    attempts.own_captures = (attempts.own_captures.map(|own| own + 1)).filter(is_next);
    let (Ok(record), Some(_)) = (record, attempts.own_captures) else {
        log::info!(target: "oxccl::init", "the program captures graphs, or the driver is older than CUDA 12.5, so only captures and OXCCL_KERNELS=specialised load specialised kernels");
        return false;
    };
    // SAFETY: both are alive, and the event is the context's.
    let is_recorded = unsafe { record(context.cu_ctx(), event.handle()) }
        .result()
        .is_ok();
    let start = Instant::now();
    while !is_recorded || event.is_pending() {
        if !is_recorded || start.elapsed() > DRAIN_WAIT {
            let pause = attempts.undrained.map_or(DRAIN_WAIT, |(_, pause)| pause);
            attempts.undrained = Some((Instant::now(), 4 * pause));
            return false;
        }
        std::thread::sleep(IDLE_POLL);
    }
    true
}

/// The id of an empty capture, which this makes.
fn next_capture_id() -> Result<Option<u64>, DriverError> {
    let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
    let (relaxed, mut graph) = (
        sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        null_mut(),
    );
    // SAFETY: the stream and the graph are ours until they are destroyed here.
    unsafe {
        let id = sys::cuStreamBeginCapture_v2(stream, relaxed)
            .result()
            .map(|()| {
                let id = capture_of(stream).unwrap_or(None);
                sys::cuStreamEndCapture(stream, &mut graph);
                sys::cuGraphDestroy(graph);
                id
            });
        result::stream::destroy(stream).and(id)
    }
}
