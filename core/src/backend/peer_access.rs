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

pub(crate) struct PeerAccess {
    pub(crate) reach: Reachability,
    /// The recent captures that hold buffers, by their ids.
    captures: VecDeque<(u64, Weak<GraphBuffers>)>,
}

impl PeerAccess {
    pub(crate) fn new(reach: Reachability) -> Self {
        Self {
            reach,
            captures: VecDeque::new(),
        }
    }

    /// Begins the look-ups of a launch in `capture`. [`Self::end_look_ups`] must follow them.
    pub(super) fn begin_look_ups(&self, capture: Option<u64>) -> Access {
        let known = self.captures.iter().find(|it| Some(it.0) == capture);
        let new = || capture.and(self.reach.registry()).map(|_| Arc::default());
        Access::new(known.and_then(|it| it.1.upgrade()).or_else(new))
    }

    /// Says how peers reach `buffers`, if they are offered to them.
    pub(crate) fn open_buffers(&self, access: &mut Access, buffers: &mut Buffers) {
        if buffers.views.is_some() {
            let ([input, output], reach) = (buffers.spans(), &self.reach);
            let views = match input == output {
                true => access.views(reach, input).map(|views| (views, views)),
                false => access.views(reach, input).zip(access.views(reach, output)),
            };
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
    pub(super) unsafe fn end_look_ups(
        &mut self,
        access: &Access,
        (stream, capture): (CUstream, Option<u64>),
    ) -> Result<Option<GraphCheck>, Error> {
        let (Some(buffers), Some(capture)) = (access.holding_graph(), capture) else {
            return Ok(None);
        };
        if self.captures.iter().any(|it| it.0 == capture) {
            return Ok(None);
        }
        // SAFETY: the caller's promise, and dropping the buffers makes no CUDA call.
        unsafe { tie(frontier_of(stream)?.0, buffers.clone()) }?;
        self.captures.truncate(OPEN_CAPTURES - 1);
        self.captures.push_front((capture, Arc::downgrade(buffers)));
        Ok(self
            .reach
            .registry()
            .map(|registry| registry.watch(buffers)))
    }
}
