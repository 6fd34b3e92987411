//! Opens a launch's buffers to the rank's peers, and keeps a graph's buffers open while it exists.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;
use oxccl_kernels::{Buffers, Queues};
use oxccl_transports::cuda::frontier_of;
use oxccl_transports::{Access, GraphBuffers, GraphCheck, Reachability};

use super::graph_holds::tie;
use super::stream_order::OPEN_CAPTURES;
use crate::Error;

/// A graph that holds buffers.
struct Captured {
    capture: u64,
    buffers: Weak<GraphBuffers>,
    has_check: bool,
}

pub(crate) struct PeerAccess {
    pub(crate) reach: Reachability,
    captures: VecDeque<Captured>,
}

impl PeerAccess {
    pub(crate) fn new(reach: Reachability) -> Self {
        Self {
            reach,
            captures: VecDeque::new(),
        }
    }

    /// Begins the look-ups of a launch in `capture`. [`Self::settle`] must follow them.
    pub(super) fn begin(&self, capture: Option<u64>) -> Access {
        let known = self.captures.iter().find(|it| Some(it.capture) == capture);
        let new = || capture.and(self.reach.registry()).map(|_| Arc::default());
        Access::new(known.and_then(|it| it.buffers.upgrade()).or_else(new))
    }

    /// Says how peers reach `buffers`, if they are offered to them.
    pub(crate) fn open_buffers(&self, access: &mut Access, buffers: &mut Buffers) {
        if buffers.views.is_some() {
            let ([input, output], reach) = (buffers.spans(), &self.reach);
            let views = access.views(reach, input).zip(access.views(reach, output));
            (buffers.views, buffers.stale_word) = (views.map(Into::into), access.stale_word());
        }
    }

    /// Gives the direct receives of `rank` their addresses as their senders see them.
    pub(crate) fn open_receives(&self, access: &mut Access, queues: &mut Queues, rank: usize) {
        queues.translate(rank, |peer, buffer| {
            access.seen_by(&self.reach, peer, buffer)
        });
        queues.stale_word = access.stale_word();
    }

    /// Gives a graph its hold on the buffers of `access`. It must launch the result, if any, first.
    ///
    /// # Safety
    ///
    /// The stream must be alive and in `capture`, and its context current.
    pub(super) unsafe fn settle(
        &mut self,
        access: &Access,
        (stream, capture): (CUstream, Option<u64>),
    ) -> Result<Option<GraphCheck>, Error> {
        let (Some(buffers), Some(capture)) = (access.holding_graph(), capture) else {
            return Ok(None);
        };
        // SAFETY: the caller's promise.
        let (graph, _) = unsafe { frontier_of(stream) }?;
        let index = self.captures.iter().position(|it| it.capture == capture);
        if index.is_none() {
            // SAFETY: the graph is being captured, and dropping the buffers makes no CUDA call.
            unsafe { tie(graph, buffers.clone()) }?;
            self.captures.truncate(OPEN_CAPTURES - 1);
            self.captures.push_front(Captured {
                capture,
                buffers: Arc::downgrade(buffers),
                has_check: false,
            });
        }
        let has_check = &mut self.captures[index.unwrap_or(0)].has_check;
        let needs_check = access.stale_word() != 0 && !std::mem::replace(has_check, true);
        let registry = self.reach.registry().filter(|_| needs_check);
        Ok(registry.map(|registry| registry.watch(buffers)))
    }
}
