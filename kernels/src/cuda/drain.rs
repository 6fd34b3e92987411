//! Waits briefly, on the program's own thread, for all the work of a context to end.
//!
//! The driver's only way to ask, `cuCtxRecordEvent`, ends every open graph capture with an error, and
//! nothing tells when a capture has closed. So it is asked only until the program first captures.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUcontext, CUevent, CUgraph, CUresult};
use oxccl_transports::cuda::{Event, SetUp, SideStream, capture_of};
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
    let Ok(_set_up) = SetUp::enter(context) else {
        return false;
    };
    let (Ok(event), Ok(stream)) = (Event::new(context), SideStream::new()) else {
        return false;
    };
    // SAFETY: this is the function's type in all drivers that have it.
    let record = unsafe { sys::culib().get::<Record>("cuCtxRecordEvent") }.ok();
    // Captures are numbered in order, so a gap is one of the program's. Another thread may begin its
    // first at any time, so no driver call comes between this capture and the recording.
    let (id, graph) = empty_capture(&stream);
    let next = attempts.own_captures.map(|own| own + 1);
    let record = record.filter(|_| id.is_some() && id == next);
    // SAFETY: both are alive, and the event is the context's.
    let outcome = record.map(|record| unsafe { record(context.cu_ctx(), event.handle()) });
    // SAFETY: the graph is ours, or null.
    unsafe { sys::cuGraphDestroy(graph) };
    attempts.own_captures = outcome.and(next);
    let Some(is_recorded) = outcome.map(|outcome| outcome.result().is_ok()) else {
        log::info!(target: "oxccl::init", "the program captures graphs, or the driver is older than CUDA 12.5, so only captures and OXCCL_KERNELS=specialised load specialised kernels");
        return false;
    };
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

/// Makes an empty capture on `stream`, and gives its id and its graph.
fn empty_capture(stream: &SideStream) -> (Option<u64>, CUgraph) {
    let (stream, mut graph) = (stream.handle(), null_mut());
    let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is alive, and the output is a local.
    unsafe {
        sys::cuStreamBeginCapture_v2(stream, relaxed);
        let id = capture_of(stream).unwrap_or(None);
        sys::cuStreamEndCapture(stream, &mut graph);
        (id, graph)
    }
}
