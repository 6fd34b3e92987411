//! Keeps one rank's calls in the order in which they are launched, on any streams and in any graphs.
//! The calls share the rank's links, so they must not overtake each other.
//!
//! One event stands for the rank's latest call. A plain call waits for it and records it. A graph has
//! one node that waits for it, ahead of its first call, and one that records it, behind its last. So
//! nothing comes between a graph's calls, and each can start while the one before it ends.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent, CUgraphNode, CUstream};
use cudarc::driver::{CudaContext, result};
use oxccl_transports::cuda::{
    Attempt, Event, SetUp, capture_of, depend_on, frontier_of, move_behind,
};

use super::graph_holds::GraphHolds;
use crate::Error;

/// How many captures are remembered. The driver does not say when one ends.
pub(super) const OPEN_CAPTURES: usize = 64;
/// `CU_STREAM_PER_THREAD`, which is another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// An address that no other living stream has.
pub(super) fn stream_key(stream: CUstream) -> usize {
    thread_local!(static OF_THREAD: u8 = const { 0 });
    match stream.addr() {
        PER_THREAD_STREAM => OF_THREAD.with(|it| std::ptr::from_ref(it).addr()),
        address => address,
    }
}

/// A rank's latest call in one graph.
struct GraphCall {
    capture: u64,
    stream: CUstream,
    kernel: CUgraphNode,
    /// The node that records the rank's event.
    record: CUgraphNode,
}

/// One rank's launch order. Methods need its context to be current, and their streams to be alive.
pub(super) struct StreamOrder {
    context: Arc<CudaContext>,
    /// The id of the latest plain call's stream. A new stream can get the handle of a destroyed one.
    stream_id: Option<u64>,
    /// Recent captures. Once there is one, a graph may launch calls at any time, unseen.
    captures: VecDeque<GraphCall>,
    /// Present if the graphs are tracked.
    pub(super) graphs: Option<GraphHolds>,
    /// The event that joins the streams of one group.
    scratch: Event,
}

// SAFETY: the driver lets any thread use a stream or a graph.
unsafe impl Send for StreamOrder {}

impl StreamOrder {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        Ok(Self {
            context: context.clone(),
            stream_id: None,
            captures: VecDeque::new(),
            graphs: None,
            scratch: Event::new(context)?,
        })
    }

    /// Puts what `launch` enqueues on `stream` behind the `latest` call, and makes it the latest.
    ///
    /// # Safety
    ///
    /// `capture` must be the stream's, and `latest` the rank's event.
    pub(super) unsafe fn in_order(
        &mut self,
        latest: CUevent,
        (stream, capture): (CUstream, Option<u64>),
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe {
            match capture {
                Some(capture) => self.capture_in_order(latest, stream, capture, launch),
                None => self.run_in_order(latest, stream, launch),
            }
        }
    }

    unsafe fn run_in_order(
        &mut self,
        latest: CUevent,
        stream: CUstream,
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (_set_up, mut id) = (SetUp::enter(&self.context)?, 0);
        // SAFETY: the stream and the event are alive, and the output is a local.
        unsafe {
            sys::cuStreamGetId(stream, &mut id).to("identify a stream")?;
            if self.stream_id.replace(id) != Some(id) || !self.captures.is_empty() {
                sys::cuStreamWaitEvent(stream, latest, 0).to("order two streams")?;
            }
            launch()?;
            Ok(result::event::record(latest, stream).to("record an event")?)
        }
    }

    unsafe fn capture_in_order(
        &mut self,
        latest: CUevent,
        stream: CUstream,
        capture: u64,
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let known = self.captures.iter_mut().find(|it| it.capture == capture);
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        // SAFETY: the stream and the event are alive, and the nodes are of this very capture.
        unsafe {
            match &known {
                None => sys::cuStreamWaitEvent(stream, latest, external)
                    .to("order a graph behind earlier calls")?,
                Some(before) if before.stream != stream || stream.addr() == PER_THREAD_STREAM => {
                    depend_on(stream, before.kernel)?
                }
                Some(_) => {}
            }
            launch()?;
            let (graph, frontier) = frontier_of(stream)?;
            let [kernel] = frontier[..] else {
                return Err(Error::System("the graph's capture has failed".into()));
            };
            if let Some(before) = known {
                move_behind(graph, before.record, [before.kernel, kernel])?;
                (before.stream, before.kernel) = (stream, kernel);
                return Ok(());
            }
            (self.graphs.iter()).try_for_each(|graphs| graphs.add(graph))?;
            let mut record = null_mut();
            sys::cuGraphAddEventRecordNode(&mut record, graph, &kernel, 1, latest)
                .to("order later calls behind a graph")?;
            self.captures.truncate(OPEN_CAPTURES - 1);
            self.captures.push_front(GraphCall {
                capture,
                stream,
                kernel,
                record,
            });
        }
        Ok(())
    }

    /// Makes the work that follows on `to` wait for what is on `from`.
    ///
    /// # Safety
    ///
    /// Both must be alive.
    pub(super) unsafe fn join(&self, from: CUstream, to: CUstream) -> Result<(), Error> {
        // SAFETY: the caller's promise, and the event is ours.
        unsafe {
            if capture_of(from)? != capture_of(to)? {
                return Err(Error::InvalidArgument(
                    "a group's streams must all be in one graph capture, or all in none".into(),
                ));
            }
            result::event::record(self.scratch.handle(), from).to("record an event")?;
            Ok(sys::cuStreamWaitEvent(to, self.scratch.handle(), 0).to("order two streams")?)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{ptr, thread};

    use super::*;

    #[test]
    fn only_the_per_thread_stream_has_another_key_on_another_thread() {
        for (address, is_same) in [(0, true), (PER_THREAD_STREAM, false), (4096, true)] {
            let key = move || stream_key(ptr::without_provenance_mut(address));
            assert_eq!(key() == thread::spawn(key).join().unwrap(), is_same);
        }
    }
}
